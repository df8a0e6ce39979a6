"""Messages as AMQP frames. pika encodes them; what repeats from one message to the next is encoded once."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from pika import frame, spec

from shardfleet.queue.base import Outgoing

_PERSISTENT = 2
_URGENT = 5
_FRAME_OVERHEAD = 8


def _opening(channel: int, queue: str, size: int, urgent: bool, headers: Mapping[str, Any] | None) -> bytes:
    method = spec.Basic.Publish(exchange="", routing_key=queue, mandatory=True)
    properties = spec.BasicProperties(
        delivery_mode=_PERSISTENT, priority=_URGENT if urgent else None, headers=headers
    )
    return bytes(frame.Method(channel, method).marshal() + frame.Header(channel, size, properties).marshal())


_plain_opening = lru_cache(maxsize=1024)(_opening)


def frames(channel: int, frame_max: int, messages: Iterable[Outgoing]) -> bytes:
    parts = []
    room = frame_max - _FRAME_OVERHEAD
    for queue, body, _, urgent, headers in messages:
        if headers is None:
            parts.append(_plain_opening(channel, queue, len(body), urgent, None))
        else:
            parts.append(_opening(channel, queue, len(body), urgent, headers))
        for start in range(0, len(body), room):
            parts.append(frame.Body(channel, body[start : start + room]).marshal())
    return b"".join(parts)
