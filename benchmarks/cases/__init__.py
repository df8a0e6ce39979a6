"""One module for each case, or for a few that share a set-up."""
