"""A run's own records in its output, which is the truth about it."""
