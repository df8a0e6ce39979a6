"""Waits that a server has asked for. Whoever reports on this process listens, so that a wait has its reason."""

import logging
import random
import time
from collections.abc import Callable

from shardfleet.text.units import show_duration

log = logging.getLogger(__name__)

Listener = Callable[[str, float], object]  # the reason, and the seconds
_MOST_JITTER = 5.0
_listener: Listener = lambda reason, _: log.warning("%s", reason)  # noqa: E731


def tell(listener: Listener) -> None:
    """In place of the log."""
    global _listener
    _listener = listener


class Pause:
    """Of all requests to one server."""

    def __init__(self) -> None:
        self._until = 0.0

    def extend(self, seconds: float, why: str) -> None:
        until = time.monotonic() + seconds
        is_news, self._until = until > self._until + 1, max(self._until, until)
        if is_news:
            _listener(f"{why}, so downloads wait for {show_duration(seconds)}.", seconds)

    def wait(self) -> None:
        while (left := self._until - time.monotonic()) > 0:
            time.sleep(
                left + random.uniform(0, min(left / 4, _MOST_JITTER))
            )  # a fleet must not return in step
