"""One AMQP connection on its own thread. It never reconnects, so a channel and its tags die together."""

import logging
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import pika
from pika.adapters.select_connection import IOLoop
from pika.adapters.utils.selector_ioloop_adapter import SelectorIOServicesAdapter

from shardfleet.queue.base import MissingQueueError
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import BrokerError, RefusedError, ShardfleetError, UsageError
from shardfleet.text.passwords import without_passwords

logging.getLogger("pika").propagate = False  # we report faults ourselves, without tracebacks

CALL_TIMEOUT = 15.0
_FIX = "Check that RabbitMQ is running and that SHARDFLEET_AMQP_URL names it."
_NOT_FOUND = 404

Reply = Callable[[Any], None]


class _PikaServices(SelectorIOServicesAdapter):  # type: ignore[misc]
    """pika's I/O services, keeping the transport that they make so that we can write to it and abort it."""

    transport: Any = None

    def create_streaming_connection(
        self, protocol_factory: Any, sock: Any, on_done: Reply, **tls: Any
    ) -> Any:
        def keep(result: Any) -> None:
            if not isinstance(result, BaseException):
                self.transport, _ = result
            on_done(result)

        return super().create_streaming_connection(protocol_factory, sock, keep, **tls)


class Connection:
    def __init__(self, url: str, ca_pem: str | None, heartbeat: int, place: str | None = None) -> None:
        self.address = place or without_passwords(url)
        self.changed = threading.Condition()
        self.error: ShardfleetError | None = None
        self.blocked: str | None = None  # the broker's reason, during a memory or disk alarm
        self._open = False
        parameters = _parameters(url, ca_pem, heartbeat)
        self._services = _PikaServices(IOLoop())
        self._pika = pika.SelectConnection(
            parameters, self._on_open, self._on_end, self._on_end, custom_ioloop=self._services
        )
        self._thread = threading.Thread(target=self._serve, name="amqp", daemon=True)
        self._thread.start()
        self.wait_until(lambda: self._open, CALL_TIMEOUT)

    @property
    def version(self) -> str:
        return str(self._pika.server_properties.get("version", "of an unknown version"))

    def _serve(self) -> None:
        try:
            self._pika.ioloop.start()
        except Exception as error:
            self._on_end(None, error)
        finally:
            self._pika.ioloop.close()

    def _on_open(self, connection: Any) -> None:
        connection.add_on_connection_blocked_callback(lambda _, frame: self._set_blocked(frame.method.reason))
        connection.add_on_connection_unblocked_callback(lambda _, frame: self._set_blocked(None))
        with self.changed:
            self._open = True
            self.changed.notify_all()

    def _set_blocked(self, reason: str | None) -> None:
        with self.changed:
            self.blocked = reason
            self.changed.notify_all()

    def _on_end(self, _: Any, reason: BaseException) -> None:
        self._record(self._explain(reason))
        self._pika.ioloop.stop()

    def _record(self, error: ShardfleetError) -> None:
        with self.changed:
            self.error = self.error or error
            self.changed.notify_all()

    def _explain(self, reason: BaseException) -> ShardfleetError:
        text = repr(reason)
        if not self._open and ("ACCESS_REFUSED" in text or "NOT_ALLOWED" in text):
            return RefusedError(
                f"RabbitMQ at {self.address} refused the user, password or virtual host.",
                "Correct SHARDFLEET_AMQP_URL.",
            )
        if "CERTIFICATE_VERIFY_FAILED" in text:
            return RefusedError(
                f"The TLS certificate of RabbitMQ at {self.address} is not trusted.",
                "Set SHARDFLEET_CA to the CA that signed it, and use a host name that it lists.",
            )
        if getattr(reason, "reply_code", None) == _NOT_FOUND:
            return MissingQueueError("The run's queue is not on the broker.", "Publish the run.")
        if not self._open:
            return BrokerError(f"Cannot connect to RabbitMQ at {self.address}.", _FIX)
        return BrokerError(f"Lost RabbitMQ at {self.address}: {without_passwords(text)[:200]}.", _FIX)

    def post(self, action: Callable[[], object]) -> None:
        """Run `action` on the connection's thread, unless the connection has ended."""

        def guarded() -> None:
            if self.error is None:
                try:
                    action()
                except pika.exceptions.AMQPError as error:
                    self.abandon(self._explain(error))

        if self.error is None:
            with suppress(OSError, AttributeError, AssertionError):  # its loop has just been closed
                self._pika.ioloop.add_callback_threadsafe(guarded)

    @property
    def frame_max(self) -> int:
        return int(self._pika.params.frame_max)

    def write(self, frames: bytes) -> None:
        """Send frames that are already encoded. Call it on the connection's thread."""
        if self._pika.is_open:
            self._services.transport.write(frames)

    def soon(self, action: Callable[[], object]) -> None:
        """Run `action` after the frames that are already read. Call it on the connection's thread."""
        self._pika.ioloop.call_later(0, action)

    def wait_until(self, ready: Callable[[], object], timeout: float) -> None:
        with self.changed:
            if not self.changed.wait_for(lambda: ready() or self.error, timeout):
                self.abandon(self._timed_out(timeout))
            if not ready() and self.error is not None:
                raise self.error

    def _timed_out(self, timeout: float) -> BrokerError:
        if self.blocked:
            return BrokerError(
                f"RabbitMQ at {self.address} is refusing messages because of an alarm ({self.blocked}).",
                "Free disk space or memory on the broker's host.",
            )
        return BrokerError(f"RabbitMQ at {self.address} did not answer for {timeout:g}s.", _FIX)

    def call(self, request: Callable[[Reply], object]) -> Any:
        """Make a request on the connection's thread, and wait for its reply."""
        replies: list[Any] = []

        def reply(value: Any) -> None:
            with self.changed:
                replies.append(value)
                self.changed.notify_all()

        self.post(lambda: request(reply))
        self.wait_until(lambda: replies, CALL_TIMEOUT)
        return replies[0]

    def channel(self) -> Any:
        """Open a channel. If the broker closes it, the connection ends too."""

        def request(reply: Reply) -> None:
            channel = self._pika.channel(on_open_callback=reply)
            channel.add_on_close_callback(self._on_channel_end)

        return self.call(request)

    def _on_channel_end(self, _: Any, reason: BaseException) -> None:
        if not isinstance(reason, pika.exceptions.ChannelClosedByClient):
            self.abandon(self._explain(reason))

    def ask(self, request: Callable[[Any, Reply], object]) -> Any:
        """Make one request on a channel of its own. None if it names a queue that is not there."""

        def on_channel(reply: Reply) -> None:
            def answered(frame: Any) -> None:
                reply(frame)
                channel.close()

            channel = self._pika.channel(on_open_callback=lambda opened: request(opened, answered))
            channel.add_on_close_callback(lambda _, reason: reply(reason))

        answer = self.call(on_channel)
        if not isinstance(answer, BaseException):
            return answer.method
        error = self._explain(answer)
        if isinstance(error, MissingQueueError):
            return None
        raise error

    def abandon(self, error: ShardfleetError) -> None:
        """Drop the socket without the closing handshake, which a blocked or silent broker would not answer."""
        self._record(error)

        def drop() -> None:
            # pika must expect the end. This only buffers its goodbye, which the abort then discards.
            with suppress(pika.exceptions.ConnectionWrongStateError):
                self._pika.close()
            if self._open and not self._pika.is_closed:
                self._services.transport.abort()

        with suppress(OSError, AttributeError, AssertionError):
            self._pika.ioloop.add_callback_threadsafe(drop)

    def close(self) -> None:
        """Close in good order, so that acks already posted reach the broker."""
        self.post(self._pika.close)
        self._thread.join(2)
        self.abandon(BrokerError("The connection to RabbitMQ was closed."))


def _parameters(url: str, ca_pem: str | None, heartbeat: int) -> Any:
    try:
        parameters = pika.URLParameters(url)
    except (ValueError, TypeError, IndexError):
        raise UsageError(
            "SHARDFLEET_AMQP_URL is not a valid AMQP URL.",
            "It looks like amqp://user:password@host:5672/%2F.",
        ) from None
    parameters.heartbeat = heartbeat
    parameters.socket_timeout = 5
    parameters.stack_timeout = 10
    if urlsplit(url).scheme == "amqps" and "ssl_options" not in url:
        parameters.ssl_options = pika.SSLOptions(ssl.create_default_context(cadata=ca_pem), parameters.host)
    return parameters


class Dialer:
    """Connects to whichever node of a cluster answers, starting after the one that it used last."""

    def __init__(self, urls: ServerUrls, heartbeat: int) -> None:
        self._nodes = [node.strip() for node in urls.amqp.split(",") if node.strip()]
        self._ca_pem = urls.ca_pem
        self._place = urls.place
        self._heartbeat = heartbeat

    def dial(self) -> Connection:
        untried = len(self._nodes)
        while True:
            node = self._nodes.pop(0)
            self._nodes.append(node)
            try:
                return Connection(node, self._ca_pem, self._heartbeat, self._place)
            except BrokerError:
                untried -= 1
                if not untried:
                    raise
