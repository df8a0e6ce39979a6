"""Inputs as rows: reading each format, and cutting it into shards."""
