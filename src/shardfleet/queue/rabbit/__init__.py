"""The queues in RabbitMQ.

client         declares queues, counts their messages and publishes
connection     one AMQP connection on its own thread
frames         turns messages into AMQP frames
subscription   consumes from a queue, and reconnects
"""
