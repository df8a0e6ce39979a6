"""Redis: heartbeats, leases, attempts and totals."""
