"""Consuming from a queue, through any number of reconnections."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from shardfleet.queue.base import Channel, Delivery, MissingQueueError, Receive, Subscription
from shardfleet.queue.rabbit.connection import Connection, Dialer
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.backoff import delays
from shardfleet.spec.errors import ShardfleetError


class _RabbitChannel(Channel):
    """Apart from what a Channel has, everything here runs on the connection's thread."""

    def __init__(self, connection: Connection, queue: str, receive: Receive):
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

    @property
    def is_open(self) -> bool:
        return self.connection.error is None

    def ack(self, tags: set[int]) -> None:
        self.connection.post(partial(self._ack, tags))

    def give_back(self, tags: set[int]) -> None:
        self.connection.post(partial(self._give_back, tags))

    def _ack(self, tags: set[int]) -> None:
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

    def _give_back(self, tags: set[int]) -> None:
        for tag in sorted(tags & self.unsettled.keys()):
            del self.unsettled[tag]
            self._channel.basic_nack(tag, requeue=True)


class RabbitSubscription(Subscription):
    """It connects at once, to be ready."""

    def __init__(self, urls: ServerUrls, queue: str, heartbeat: int, receive: Receive) -> None:
        self._dialer = Dialer(urls, heartbeat)
        self._queue = queue
        self._receive = receive
        self._window = self._requests = 0
        self._channel: _RabbitChannel | None = None
        self._try_now = threading.Event()
        self._closed = threading.Event()
        threading.Thread(target=self._maintain, name="subscription", daemon=True).start()

    @property
    def holding(self) -> int:
        channel = self._channel
        return len(channel.unsettled) if channel and channel.connection.error is None else 0

    def set_window(self, window: int) -> None:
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
        self._channel = channel = _RabbitChannel(connection, self._queue, self._receive)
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
