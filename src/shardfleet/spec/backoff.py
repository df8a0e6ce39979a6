"""Waiting between tries."""

import itertools
import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from shardfleet.spec.errors import UnreachableError

log = logging.getLogger(__name__)

T = TypeVar("T")


def delay(tries: int, first: float, most: float) -> float:
    """The wait after so many earlier waits: it begins at `first`, and doubles up to `most`."""
    return min(first * 2.0 ** min(tries, 64), most)


def jittered(seconds: float) -> float:
    """Up to half less, so that a fleet does not come back in step."""
    return seconds * random.uniform(0.5, 1)


def delays(first: float = 0.1, most: float = 2.0) -> Iterator[float]:
    """One jittered wait after another."""
    return (jittered(delay(tries, first, most)) for tries in itertools.count())


def patiently(
    action: Callable[[], T],
    patience: float,
    on_wait: Callable[[UnreachableError], object] = lambda error: None,
    wait: Callable[[float], object] = time.sleep,
) -> T:
    """Repeat `action` through an outage. Raises the last error after `patience`, or if `wait` returns true."""
    deadline = time.monotonic() + patience
    waits = delays(most=1.0)
    while True:
        try:
            return action()
        except UnreachableError as error:
            if time.monotonic() >= deadline:
                raise
            on_wait(error)
            if wait(next(waits)):
                raise


class WaitNotice:
    """Logs each reason for a wait once."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, error: UnreachableError) -> None:
        if error.cause not in self._said:
            self._said.add(error.cause)
            log.warning("%s Waiting.", error.cause)
