"""Rented and containerised consumers."""
