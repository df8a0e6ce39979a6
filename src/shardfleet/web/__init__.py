"""The page: served live, or saved as one file."""
