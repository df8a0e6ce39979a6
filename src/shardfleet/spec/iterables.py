"""Taking a sample of a long stream, or going through it in batches."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def spread(items: Iterable[T], least: int = 16) -> list[T]:
    """An evenly spaced sample of `least` to twice as many items, which ends with the last one."""
    sample: list[T] = []
    last: list[T] = []  # the latest item, unless the sample has it
    stride = 1
    for position, item in enumerate(items):
        if position % stride == 0:
            sample.append(item)
            last = []
        else:
            last = [item]
        if len(sample) > 2 * least:
            sample = sample[::2]
            stride *= 2
    return sample + last


def batched(items: Iterable[T], size: int = 1000) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
