"""The queues, which hold the shards that wait, and the ledger, which tracks them.

base          what both kinds of queue do
in_redis      the queues in Redis, for a run on one machine
ledger        Redis: leases, heartbeats and counts
message       encodes and validates a shard's message
opening       picks the kind of queue for a pair of URLs
queues        the names and arguments of a run's queues
rabbit        the queues in RabbitMQ
run_brokers   the broker of each run, for those who watch them all
urls          the addresses of both servers
"""
