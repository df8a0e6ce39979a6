"""Waits that a server has asked for. Each is reported, so that the user can tell it from a hang."""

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
    """Report waits to `listener` instead of the log."""
    global _listener
    _listener = listener


class Pause:
    """A wait that holds up all requests to one server."""

    def __init__(self) -> None:
        self._until = 0.0

    def extend(self, seconds: float, why: str) -> None:
        until = time.monotonic() + seconds
        is_news = until > self._until + 1
        self._until = max(self._until, until)
        if is_news:
            _listener(f"{why}, so downloads wait for {show_duration(seconds)}.", seconds)

    def wait(self) -> None:
        while True:
            left = self._until - time.monotonic()
            if left <= 0:
                return
            jitter = random.uniform(0, min(left / 4, _MOST_JITTER))  # a fleet must not return in step
            time.sleep(left + jitter)
