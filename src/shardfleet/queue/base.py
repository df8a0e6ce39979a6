"""What a run needs of its queues, wherever they are kept."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from typing_extensions import Self

from shardfleet.queue.queues import Queues
from shardfleet.spec.errors import BrokerError, ShardfleetError

_SLICE_MESSAGES = 250
_SLICE_BYTES = 1024 * 1024


class MissingQueueError(BrokerError):
    pass


class Outgoing(NamedTuple):
    queue: str
    body: bytes
    shard: str = ""
    urgent: bool = False  # overtakes shards that have not been tried yet
    headers: Mapping[str, Any] | None = None


class Broker(ABC):
    """Connects on first use, and again after a fault. Each call makes one try and may raise BrokerError."""

    product: str  # for messages

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def ping(self) -> None: ...

    @abstractmethod
    def declare(self, queues: Queues, names: Iterable[str]) -> None: ...

    @abstractmethod
    def depth(self, queue: str) -> int | None:
        """Messages that wait for a consumer; None if there is no such queue."""

    @abstractmethod
    def delete(self, queue: str) -> None: ...

    @abstractmethod
    def purge(self, queue: str) -> None:
        """Drop the messages that wait. Those that consumers hold stay."""

    @abstractmethod
    def publish(self, messages: Iterable[Outgoing]) -> Iterator[Sequence[Outgoing]]:
        """Yield the messages as the broker confirms them. Raises MissingQueueError for a queue that is not there.

        One thread at a time may publish. Messages that were not yielded before an error may still arrive.
        """

    def missing(self, queues: Queues) -> list[str]:
        return [name for name in queues.arguments if self.depth(name) is None]

    def depths(self, queues: Queues) -> dict[str, int]:
        """Waiting messages under "work", "delayed" and "dead"."""
        return {
            "work": self.depth(queues.work) or 0,
            "delayed": sum(self.depth(name) or 0 for name in queues.delayed.values()),
            "dead": self.depth(queues.dead) or 0,
        }


def slices_of(messages: Iterable[Outgoing]) -> Iterator[list[Outgoing]]:
    """As many as are worth sending at once."""
    piece: list[Outgoing] = []
    size = 0
    for message in messages:
        piece.append(message)
        size += len(message.body)
        if len(piece) == _SLICE_MESSAGES or size > _SLICE_BYTES:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


class Channel(ABC):
    """One link of a subscription. When it closes, the messages that it held are delivered again. No call waits."""

    @property
    @abstractmethod
    def is_open(self) -> bool: ...

    @abstractmethod
    def ack(self, tags: set[int]) -> None: ...

    @abstractmethod
    def give_back(self, tags: set[int]) -> None: ...


class Delivery(NamedTuple):
    """A received message. It carries its channel, since a tag is valid only on the channel that issued it."""

    origin: Channel
    tag: int
    body: bytes

    @property
    def live(self) -> bool:
        return self.origin.is_open


Receive = Callable[[Sequence[Delivery]], None]


def ack(deliveries: Iterable[Delivery]) -> None:
    for origin, tags in _by_origin(deliveries):
        origin.ack(tags)


def give_back(deliveries: Iterable[Delivery]) -> None:
    for origin, tags in _by_origin(deliveries):
        origin.give_back(tags)


def _by_origin(deliveries: Iterable[Delivery]) -> Iterable[tuple[Channel, set[int]]]:
    tags: dict[Channel, set[int]] = defaultdict(set)
    for delivery in deliveries:
        tags[delivery.origin].add(delivery.tag)
    return tags.items()


class Subscription(ABC):
    """Holds up to `window` deliveries; none until a window is set. It outlasts any number of faults."""

    error: ShardfleetError | None = None  # why it is not subscribed, while it wants to be

    @property
    @abstractmethod
    def holding(self) -> int: ...

    @abstractmethod
    def set_window(self, window: int) -> None:
        """Each call subscribes afresh, so `window` is counted on top of any deliveries held now."""

    @abstractmethod
    def close(self) -> None: ...
