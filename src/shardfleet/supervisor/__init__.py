"""Keeping one machine's consumers alive."""
