"""Declaring, counting and publishing. Consuming has a connection of its own, which alarms do not block."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pika

from shardfleet.queue.base import Broker, MissingQueueError, Outgoing, slices_of
from shardfleet.queue.queues import Queues
from shardfleet.queue.rabbit.connection import Connection, Dialer
from shardfleet.queue.rabbit.frames import frames
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import BrokerError

CONFIRM_WINDOW = 2000


class RabbitBroker(Broker):
    product = "RabbitMQ"

    def __init__(self, urls: ServerUrls) -> None:
        self._dialer = Dialer(urls, heartbeat=30)
        self._confirm_timeout = urls.connect_timeout
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._confirms: _Confirms | None = None

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def connect(self) -> Connection:
        with self._lock:
            if self._connection is None or self._connection.error:
                self._connection = self._dialer.dial()
            return self._connection

    def ping(self) -> None:
        # A connection may be open to a frozen broker. Of the round trips, this one leaves nothing in its log.
        self.connect().ask(lambda channel, reply: channel.basic_qos(callback=reply))

    def declare(self, queues: Queues, names: Iterable[str]) -> None:
        for name in names:
            self.connect().ask(partial(_declare, name, queues.arguments[name]))

    def depth(self, queue: str) -> int | None:
        found = self.connect().ask(
            lambda channel, reply: channel.queue_declare(queue, passive=True, callback=reply)
        )
        return None if found is None else int(found.message_count)

    def alarm(self) -> str | None:
        """Return the broker's reason for refusing messages, if any. It tells only publishers, so this publishes."""
        connection = self.connect()
        channel = connection.channel()
        connection.post(lambda: channel.basic_publish("", "shardfleet.nowhere", b""))
        with connection.changed:
            return connection.changed.wait_for(lambda: connection.blocked, 0.5)

    def delete(self, queue: str) -> None:
        self.connect().ask(lambda channel, reply: channel.queue_delete(queue, callback=reply))

    def purge(self, queue: str) -> None:
        self.connect().ask(lambda channel, reply: channel.queue_purge(queue, callback=reply))

    def publish(self, messages: Iterable[Outgoing]) -> Iterator[Sequence[Outgoing]]:
        """They are persistent, and many are in flight at once."""
        confirms: _Confirms | None = None
        for piece in slices_of(messages):
            if confirms is None:
                confirms = self._confirming_channel()
            confirms.send(piece)
            yield from confirms.collect(CONFIRM_WINDOW, self._confirm_timeout)
        if confirms is not None:
            yield from confirms.collect(0, self._confirm_timeout)

    def _confirming_channel(self) -> "_Confirms":
        connection = self.connect()
        if self._confirms is None or self._confirms.connection is not connection or self._confirms.in_flight:
            self._confirms = _Confirms(connection)
        return self._confirms


def _declare(name: str, arguments: Mapping[str, Any], channel: Any, reply: Any) -> None:
    channel.queue_declare(name, durable=True, arguments=arguments, callback=reply)


class _Confirms:
    """A channel in confirm mode, and the messages that it has not confirmed yet."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.in_flight: deque[Outgoing] = deque()
        self._collected = 0
        self._confirmed = 0  # every tag up to this one
        self._early: set[int] = set()
        self._channel = channel = connection.channel()
        connection.post(lambda: channel.add_on_return_callback(self._on_return))
        connection.call(lambda reply: channel.confirm_delivery(self._on_confirm, reply))

    def send(self, piece: Sequence[Outgoing]) -> None:
        self.in_flight.extend(piece)
        self.connection.post(partial(self._write, piece))

    def _write(self, piece: Sequence[Outgoing]) -> None:
        self.connection.write(frames(self._channel.channel_number, self.connection.frame_max, piece))

    def _on_return(self, *_: object) -> None:
        self.connection.abandon(
            MissingQueueError("A queue of the run was deleted.", "Publish the run again.")
        )

    def _on_confirm(self, frame: Any) -> None:
        if self.connection.error:  # a returned message is confirmed too, and must not count
            return
        if isinstance(frame.method, pika.spec.Basic.Nack):
            self.connection.abandon(
                BrokerError("RabbitMQ could not store a message.", "See the broker's log.")
            )
            return
        with self.connection.changed:
            if frame.method.multiple:
                self._confirmed = max(self._confirmed, frame.method.delivery_tag)
            else:
                self._early.add(frame.method.delivery_tag)
            while self._confirmed + 1 in self._early:
                self._confirmed += 1
                self._early.remove(self._confirmed)
            self.connection.changed.notify_all()

    def collect(self, leave: int, timeout: float) -> Iterator[list[Outgoing]]:
        """Yield messages as they are confirmed, until no more than `leave` are in flight."""
        while len(self.in_flight) > leave:
            self.connection.wait_until(lambda: self._confirmed > self._collected, timeout)
            fresh = self._confirmed - self._collected
            self._collected += fresh
            yield [self.in_flight.popleft() for _ in range(fresh)]
