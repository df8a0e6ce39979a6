"""Retrying a request after a fault that may pass."""

import math
from collections.abc import Callable
from typing import TypeVar

import tenacity  # not stamina, whose hooks and switches are shared with the user's code

T = TypeVar("T")


def retry(
    action: Callable[[], T],
    *,
    on: type[Exception] | Callable[[BaseException], bool],
    attempts: int,
    first_wait: float,
    jitter: float,
    growth: float = 2,
    longest_wait: float = 30,
    timeout: float = math.inf,
) -> T:
    """Call `action` until it stops raising what `on` matches. The last attempt's error is raised as it is."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(on)
        if isinstance(on, type)
        else tenacity.retry_if_exception(on),
        stop=tenacity.stop_after_attempt(attempts) | tenacity.stop_after_delay(timeout),
        wait=tenacity.wait_exponential(first_wait, longest_wait, growth) + tenacity.wait_random(0, jitter),
        reraise=True,
    )
    return retrying(action)
