"""The sources of machines."""
