"""The monitor: recovery of stale consumers, and metrics."""
