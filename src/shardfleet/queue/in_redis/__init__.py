"""The queues in Redis, which spare a run on one machine a broker. They need not be durable: a reconcile refills them.

client         declares queues, counts their messages and publishes
subscription   consumes from the work queue
"""
