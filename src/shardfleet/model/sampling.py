"""A few of many."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def spread(items: Iterable[T], least: int = 16) -> list[T]:
    """From `least` to twice as many, evenly spaced and ending with the last, of a stream of any length."""
    sample: list[T] = []
    stride, tail = 1, []
    for position, item in enumerate(items):
        tail = [item] if position % stride else []
        if not tail:
            sample.append(item)
        if len(sample) > 2 * least:
            sample, stride = sample[::2], stride * 2
    return sample + tail
