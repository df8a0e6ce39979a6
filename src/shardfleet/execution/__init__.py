"""Holds only the name by which rented machines are started."""
