"""Waiting on an event instead of sleeping."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Seconds after which a wait counts as a hang. On two crowded cores, a run can take a minute to start.
PATIENCE = 180


def wait_for(condition: Callable[[], T | None], what: str, timeout: float = PATIENCE) -> T:
    """Poll until `condition` gives a truthy value, and return it."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        if waited > timeout:
            raise AssertionError(f"Waited {timeout:g} s for {what}")
        time.sleep(min(0.03 + waited / 50, 0.2))  # a long wait leaves the cores to what it waits for
    return value
