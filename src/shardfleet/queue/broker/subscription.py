"""Consuming from a queue, through any number of reconnections."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from shardfleet.queue.broker.connection import Connection, Dialer, MissingQueueError
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.backoff import delays
from shardfleet.spec.errors import ShardfleetError


class Delivery(NamedTuple):
    """A received message. It carries its channel, since a tag is valid only on the channel that issued it."""

    origin: "_Channel"
    tag: int
    body: bytes

    @property
    def live(self) -> bool:
        """False once its channel has gone; the broker then delivers the message again."""
        return self.origin.connection.error is None


def ack(deliveries: Iterable[Delivery]) -> None:
    for origin, tags in _by_origin(deliveries):
        origin.connection.post(partial(origin.ack, tags))


def give_back(deliveries: Iterable[Delivery]) -> None:
    for origin, tags in _by_origin(deliveries):
        origin.connection.post(partial(origin.give_back, tags))


def _by_origin(deliveries: Iterable[Delivery]) -> Iterable[tuple["_Channel", set[int]]]:
    tags: dict[_Channel, set[int]] = defaultdict(set)
    for delivery in deliveries:
        tags[delivery.origin].add(delivery.tag)
    return tags.items()


class _Channel:
    """Apart from its construction, everything here runs on the connection's thread."""

    def __init__(self, connection: Connection, queue: str, receive: Callable[[Sequence[Delivery]], None]):
        self.connection = connection
        self.unsettled: dict[int, None] = {}  # tags, oldest first
        self._queue = queue
        self._receive = receive
        self._arrived: list[Delivery] = []
        self._consumer_tag: str | None = None
        self._channel = connection.channel()
        connection.post(lambda: self._channel.add_on_cancel_callback(self._on_cancel))

    def set_window(self, window: int, reply: Callable[[Any], None]) -> None:
        # The prefetch of a live consumer cannot change, so subscribe afresh; tags already held stay good.
        if self._consumer_tag is not None:
            self._channel.basic_cancel(self._consumer_tag, callback=lambda _: None)
            self._consumer_tag = None
        if not window:
            reply(None)
            return
        self._channel.basic_qos(prefetch_count=window)
        self._consumer_tag = self._channel.basic_consume(self._queue, self._on_message, callback=reply)

    def _on_cancel(self, _: Any) -> None:
        self.connection.abandon(MissingQueueError("The run's queue was deleted.", "Publish the run again."))

    def _on_message(self, _: Any, method: Any, __: Any, body: bytes) -> None:
        self.unsettled[method.delivery_tag] = None
        if not self._arrived:
            self.connection.soon(self._hand_over)
        self._arrived.append(Delivery(self, method.delivery_tag, body))

    def _hand_over(self) -> None:
        arrived, self._arrived = self._arrived, []
        self._receive(arrived)

    def ack(self, tags: set[int]) -> None:
        """Acknowledge the oldest unsettled tags in one frame, and the others one by one."""
        leading = []
        for tag in self.unsettled:
            if tag not in tags:
                break
            leading.append(tag)
        if leading:
            self._channel.basic_ack(leading[-1], multiple=len(leading) > 1)
            for tag in leading:
                del self.unsettled[tag]
        for tag in tags & self.unsettled.keys():
            del self.unsettled[tag]
            self._channel.basic_ack(tag)

    def give_back(self, tags: set[int]) -> None:
        for tag in sorted(tags & self.unsettled.keys()):
            del self.unsettled[tag]
            self._channel.basic_nack(tag, requeue=True)


class Subscription:
    """Holds up to `window` deliveries; none until a window is set. It connects at once, to be ready."""

    def __init__(
        self, urls: ServerUrls, queue: str, heartbeat: int, receive: Callable[[Sequence[Delivery]], None]
    ) -> None:
        self.error: ShardfleetError | None = None  # why it is not subscribed, while it wants to be
        self._dialer = Dialer(urls, heartbeat)
        self._queue = queue
        self._receive = receive
        self._window = self._requests = 0
        self._channel: _Channel | None = None
        self._try_now = threading.Event()
        self._closed = threading.Event()
        threading.Thread(target=self._maintain, name="subscription", daemon=True).start()

    @property
    def holding(self) -> int:
        channel = self._channel
        return len(channel.unsettled) if channel and channel.connection.error is None else 0

    def set_window(self, window: int) -> None:
        """Each call subscribes afresh, so `window` is counted on top of any deliveries held now."""
        self._window = window
        self._requests += 1
        if window:
            self._try_now.set()
        else:
            self.error = None
        if channel := self._channel:
            with channel.connection.changed:
                channel.connection.changed.notify_all()

    def close(self) -> None:
        self._closed.set()
        self._try_now.set()
        if self._channel is not None:
            self._channel.connection.close()

    def _maintain(self) -> None:
        waits = delays()
        while not self._closed.is_set():
            self._try_now.clear()
            channel = self._channel
            try:
                self._follow_window()
            except ShardfleetError as error:
                if self._channel is not channel and not isinstance(error, MissingQueueError):
                    waits = delays()  # it had connected, so this is a new outage
                self.error = error if self._window else None
                if not self._closed.is_set():
                    self._try_now.wait(next(waits))

    def _follow_window(self) -> None:
        connection = self._dialer.dial()
        self._channel = channel = _Channel(connection, self._queue, self._receive)
        applied = 0
        while not self._closed.is_set():
            with connection.changed:
                while self._requests == applied and connection.error is None:
                    connection.changed.wait()
            if connection.error is not None:
                raise connection.error
            applied = self._requests
            connection.call(partial(channel.set_window, self._window))
            self.error = None
        connection.close()
