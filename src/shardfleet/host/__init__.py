"""This machine: its GPUs, its limits and its process trees."""
