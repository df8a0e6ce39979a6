"""The supervisor, the consumer and the handler process."""
