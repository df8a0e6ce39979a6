"""The Redis side of the queue: leases, heartbeats and counts, changed atomically by the Lua in `scripts`.

client            the ledger as a whole: its runs, scripts and locks
connection        the connection to Redis, and its errors
consumer_ledger   the calls that a consumer makes
evidence          the facts that decide who is at fault for a failure
pool_ledger       the pools' hosts and tickets
raw_status        turns the ledger's raw answer into a RunStatus
run_ledger        the calls that producers, monitors and commands make
"""
