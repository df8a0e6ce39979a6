"""The addresses of RabbitMQ and Redis."""

from dataclasses import dataclass, field, replace

from shardfleet.text.passwords import without_passwords


@dataclass(frozen=True)
class ServerUrls:
    amqp: str = field(repr=False)  # commas between a cluster's nodes. Redis's own URL, if the queue is there
    redis: str = field(repr=False)
    ca_pem: str | None = field(default=None, repr=False)  # trusted for TLS in place of the system's CAs
    connect_timeout: float = 30.0  # how long a one-off command waits for either server
    by_record: bool = False  # found through the run's host record, which may come to name others
    place: str | None = None  # where they are, when the URLs are only a relay's

    @property
    def queue_in_redis(self) -> bool:
        return self.amqp == self.redis

    def with_the_queue_in_redis(self) -> "ServerUrls":
        return replace(self, amqp=self.redis)

    def __str__(self) -> str:
        if self.queue_in_redis:
            return without_passwords(self.redis)
        return self.place or f"{without_passwords(self.amqp)} and {without_passwords(self.redis)}"
