"""RabbitMQ, which holds the shards that wait, and Redis, which tracks them.

broker   RabbitMQ: queues, messages, publishing and consuming
ledger   Redis: leases, heartbeats and counts
urls     the addresses of both servers
"""
