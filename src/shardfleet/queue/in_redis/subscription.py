"""Consuming from the work queue, through any number of reconnections."""

import json
import secrets
import threading
from concurrent.futures import Future
from contextlib import closing

from shardfleet.queue.base import Channel, Delivery, MissingQueueError, Receive, Subscription
from shardfleet.queue.in_redis.client import RedisBroker, key_of_queue
from shardfleet.queue.queues import Queues
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.backoff import delays
from shardfleet.spec.errors import BrokerError

_LOOK_EVERY = 0.25  # seconds, for the messages of holders that have died
_MOST_AT_ONCE = 2000
_HEARTBEATS_MISSED = 3


class _RedisChannel(Channel):
    """Settled tags wait here for the subscription's next exchange."""

    def __init__(self, wake: threading.Event) -> None:
        self.holder = secrets.token_hex(8)
        self.is_closed = False
        self.unsettled: set[int] = set()
        self.next_tag = 1
        self.first_tag_of_window = 1
        self._wake = wake
        self._lock = threading.Lock()
        self._acks: list[int] = []
        self._returns: list[int] = []

    @property
    def is_open(self) -> bool:
        return not self.is_closed

    def ack(self, tags: set[int]) -> None:
        with self._lock:
            self._acks += tags & self.unsettled
            self.unsettled -= tags
        self._wake.set()

    def give_back(self, tags: set[int]) -> None:
        with self._lock:
            self._returns += tags & self.unsettled
            self.unsettled -= tags
        self._wake.set()

    def take_settled(self) -> tuple[list[int], list[int], int]:
        """The acks, the returns, and how many deliveries still count against the window."""
        with self._lock:
            held = sum(tag >= self.first_tag_of_window for tag in self.unsettled)
            settled = self._acks, self._returns, held
            self._acks, self._returns = [], []
        return settled

    def deliveries_of(self, bodies: list[bytes]) -> list[Delivery]:
        deliveries = [Delivery(self, tag, body) for tag, body in enumerate(bodies, self.next_tag)]
        with self._lock:
            self.unsettled.update(delivery.tag for delivery in deliveries)
            self.next_tag += len(bodies)
        return deliveries


class RedisSubscription(Subscription):
    def __init__(self, urls: ServerUrls, queues: Queues, heartbeat: int, receive: Receive) -> None:
        self._broker = RedisBroker(urls)
        self._queues = queues
        self._life_ms = 1000 * _HEARTBEATS_MISSED * heartbeat
        self._receive = receive
        self._window = 0
        self._wake = threading.Event()
        self._is_closing = False
        self._channel = _RedisChannel(self._wake)
        self._thread = threading.Thread(target=self._maintain, name="subscription", daemon=True)
        self._thread.start()

    @property
    def holding(self) -> int:
        return len(self._channel.unsettled) if self._channel.is_open else 0

    def set_window(self, window: int) -> None:
        channel = self._channel
        channel.first_tag_of_window = channel.next_tag
        self._window = window
        if not window:
            self.error = None
        self._wake.set()

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        self._thread.join(2)

    def _maintain(self) -> None:
        waits = delays(first=0.02)
        with closing(self._broker):
            while not self._is_closing:
                self._wake.clear()
                if not self._window:
                    self._wake.wait(_LOOK_EVERY)
                    continue
                try:
                    self._serve(self._channel)
                except BrokerError as error:
                    self.error = error if self._window else None
                    self._wake.wait(next(waits))
                else:
                    waits = delays(first=0.02)
                self._channel = _RedisChannel(self._wake)

    def _serve(self, channel: _RedisChannel) -> None:
        """Returns when the channel has been closed, here or by Redis."""
        is_listening: Future[None] = Future()
        threading.Thread(target=self._listen, args=[channel, is_listening], name="news", daemon=True).start()
        try:
            is_listening.result()
            wait = self._exchange(channel, is_new=True)
            self.error = None
            while wait is not None:
                self._wake.wait(wait)
                wait = self._exchange(channel, is_new=False)
        finally:
            channel.is_closed = True

    def _listen(self, channel: _RedisChannel, is_listening: Future[None]) -> None:
        """Wake the other thread when messages come. Redis also takes this link for the channel's sign of life."""
        queue = key_of_queue(self._queues.work)
        try:
            with self._broker.explaining_faults(), closing(self._broker.redis.pubsub()) as news:
                news.subscribe(queue, f"{queue}:held:{channel.holder}")
                news.get_message(timeout=5)  # which says that it is subscribed
                is_listening.set_result(None)
                while channel.is_open:
                    if news.get_message(timeout=_LOOK_EVERY):
                        self._wake.set()
        except Exception as error:  # closing a client under its reader raises errors of several kinds
            if not is_listening.done():
                is_listening.set_exception(error)

    def _exchange(self, channel: _RedisChannel, *, is_new: bool) -> float | None:
        """Returns how long to wait for the next, or None if the channel has ended."""
        self._wake.clear()
        is_leaving = self._is_closing
        acks, returns, held = channel.take_settled()
        room = min(max(self._window - held, 0), _MOST_AT_ONCE)
        request = {
            "holder": channel.holder,
            "is_new": is_new,
            "is_leaving": is_leaving,
            "life_ms": self._life_ms,
            "acks": list(map(str, acks)),
            "returns": list(map(str, returns)),
            "room": room,
            "next_tag": channel.next_tag,
            "delayed": list(self._queues.delayed.values()),
        }
        answer = self._broker.act("exchange", self._queues.work, json.dumps(request))
        if answer is None:
            raise MissingQueueError("The run's queue is not in Redis.", "Publish the run.")
        if not answer:
            return None
        due_in_ms, bodies = answer
        if bodies:
            self._receive(channel.deliveries_of(bodies))
        if len(bodies) == _MOST_AT_ONCE:
            return 0
        return _LOOK_EVERY if due_in_ms < 0 else float(min(due_in_ms / 1000, _LOOK_EVERY))
