"""Declaring, counting and publishing."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from itertools import groupby
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from shardfleet.queue.base import Broker, MissingQueueError, Outgoing, slices_of
from shardfleet.queue.queues import Queues
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import BrokerError
from shardfleet.text.passwords import without_passwords


def key_of_queue(queue: str) -> str:
    """It is also the channel on which the queue's news is published."""
    return f"shardfleet:queue:{queue}"


class RedisBroker(Broker):
    product = "Redis"

    def __init__(self, urls: ServerUrls) -> None:
        self._address = without_passwords(urls.redis)
        self.redis: Any = redis.Redis.from_url(
            urls.redis, protocol=2, socket_timeout=5, socket_connect_timeout=5, retry=Retry(NoBackoff(), 0)
        )
        self._script = self.redis.register_script(
            (files("shardfleet.queue.in_redis") / "queue.lua").read_text()
        )

    @contextmanager
    def explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            raise BrokerError(
                f"Cannot use the queue in Redis at {self._address}: {str(error)[:200].rstrip('.')}.",
                "Check that Redis is running.",
            ) from None

    def act(self, action: str, queue: str, *arguments: str | bytes | int) -> Any:
        """Run an action of queue.lua. None if there is no such queue."""
        with self.explaining_faults():
            return self._script(args=[action, queue, *arguments])

    def close(self) -> None:
        self.redis.close()

    def ping(self) -> None:
        with self.explaining_faults():
            self.redis.ping()

    def declare(self, queues: Queues, names: Iterable[str]) -> None:
        delays = {name: delay for delay, name in queues.delayed.items()}
        for name in names:
            self.act("declare", name, round(1000 * delays.get(name, 0)), queues.work)

    def depth(self, queue: str) -> int | None:
        depth: int | None = self.act("depth", queue)
        return depth

    def delete(self, queue: str) -> None:
        self.act("delete", queue)

    def purge(self, queue: str) -> None:
        self.act("purge", queue)

    def publish(self, messages: Iterable[Outgoing]) -> Iterator[Sequence[Outgoing]]:
        """Headers are not kept. Only dead letters have any, and the output has their reasons too."""
        for piece in slices_of(messages):
            for (queue, urgent), group in groupby(piece, lambda message: (message.queue, message.urgent)):
                alike = list(group)
                if self.act("publish", queue, int(urgent), *(message.body for message in alike)) is None:
                    raise MissingQueueError("A queue of the run was deleted.", "Publish the run again.")
                yield alike
