"""A remote file to seek in."""

import io
from bisect import bisect_right
from collections.abc import Callable, Iterable

Span = tuple[int, int]  # a start and an end
MOST_HELD = 64 * 1024**2
_WIDEST_GAP = 256 * 1024  # fetching so much costs less than another request does


def merged(spans: Iterable[Span], most: int) -> list[Span]:
    """Few ranges, of at most so many bytes in all, that cover as many of the spans as fit."""
    chosen = []
    for start, end in sorted(spans, key=lambda span: span[1] - span[0]):
        if end - start > most:
            break
        most -= end - start
        chosen.append((start, end))
    ranges: list[Span] = []
    for start, end in sorted(chosen):
        if ranges and (gap := start - ranges[-1][1]) <= min(_WIDEST_GAP, most):
            most -= max(gap, 0)
            ranges[-1] = (ranges[-1][0], max(end, ranges[-1][1]))
        else:
            ranges.append((start, end))
    return ranges


class Ranges(io.RawIOBase):
    """A read is one request, for exactly those bytes, unless they were expected."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0
        self._expected: list[Span] = []
        self._held: dict[Span, bytes] = {}

    def expect(self, spans: Iterable[Span]) -> None:
        """These will be read next, so neighbours can share a request. What was expected before is dropped."""
        self._expected, self._held = merged(spans, MOST_HELD), {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._position + size, self._size)
        if end <= self._position:
            return b""
        data, self._position = self._bytes(self._position, end), end
        return data

    def _bytes(self, start: int, end: int) -> bytes:
        after = bisect_right(self._expected, start, key=lambda span: span[0])
        if not after or end > (span := self._expected[after - 1])[1]:
            return self._fetch(start, end)
        if span not in self._held:
            self._held[span] = self._fetch(span[0], min(span[1], self._size))
        return self._held[span][start - span[0] : end - span[0]]
