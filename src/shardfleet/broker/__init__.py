"""RabbitMQ: who gets which shard next."""
