"""The RabbitMQ side of the queue.

client         declares queues, counts their messages and publishes
connection     one AMQP connection on its own thread
message        encodes and validates a shard's message
outgoing       turns messages into AMQP frames
queues         the names and arguments of a run's queues
subscription   consumes from a queue, and reconnects
"""
