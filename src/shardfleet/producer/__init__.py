"""Inputs become shards, and the servers are made to agree with the store."""
