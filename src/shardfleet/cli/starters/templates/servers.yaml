  # Your own RabbitMQ and Redis. Those who publish need these two and the secret above.
  SHARDFLEET_AMQP_URL: "amqp://user:password@rabbitmq:5672/%2F"
  SHARDFLEET_REDIS_URL: "redis://user:password@redis:6379/0"
