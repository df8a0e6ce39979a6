"""Retrying a request after a fault that may pass."""

from collections.abc import Callable
from typing import TypeVar

import stamina

T = TypeVar("T")
_LONGEST_WAIT = 30.0

# By default stamina reports each retry on stdout, which holds only results.
stamina.instrumentation.set_on_retry_hooks(())


def retry(
    action: Callable[[], T],
    *,
    on: type[Exception] | Callable[[BaseException], bool],
    attempts: int,
    first_wait: float,
    jitter: float,
    growth: float = 2,
) -> T:
    """Call `action` until it stops raising what `on` matches. The last attempt's error is raised as it is."""
    for attempt in stamina.retry_context(
        on=on,
        attempts=attempts,
        timeout=None,  # one attempt may upload gigabytes
        wait_initial=first_wait,
        wait_jitter=jitter,
        wait_exp_base=growth,
        wait_max=_LONGEST_WAIT,
    ):
        with attempt:
            result = action()
    return result
