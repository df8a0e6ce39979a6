"""A run's inputs: listing them, reading manifests, and fetching a shard's files."""
