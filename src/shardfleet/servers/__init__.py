"""Where RabbitMQ and Redis are, and the local ones that start on demand."""
