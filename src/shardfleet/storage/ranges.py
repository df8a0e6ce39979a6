"""A remote file to seek in."""

import io
from bisect import bisect_right
from collections.abc import Callable, Iterable

Span = tuple[int, int]  # a start and an end
MOST_HELD = 64 * 1024**2
_WIDEST_GAP = 256 * 1024  # fetching so much costs less than another request does


def merged(spans: Iterable[Span], most: int) -> list[Span]:
    """Cover as many spans as fit in `most` bytes, shortest first, joining neighbours into one range."""
    budget = most
    chosen = []
    for start, end in sorted(spans, key=_length):
        if end - start > budget:
            break
        budget -= end - start
        chosen.append((start, end))
    ranges: list[Span] = []
    for start, end in sorted(chosen):
        if ranges:
            last_start, last_end = ranges[-1]
            gap = start - last_end
            if gap <= min(_WIDEST_GAP, budget):
                budget -= max(gap, 0)
                ranges[-1] = (last_start, max(end, last_end))
                continue
        ranges.append((start, end))
    return ranges


def _length(span: Span) -> int:
    start, end = span
    return end - start


class Ranges(io.RawIOBase):
    """A file in which each read is one request for exactly those bytes, unless `expect` has announced them."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size = size
        self._fetch = fetch
        self._position = 0
        self._expected: list[Span] = []
        self._held: dict[Span, bytes] = {}

    def expect(self, spans: Iterable[Span]) -> None:
        """Announce the spans that will be read next, so that neighbours share a request. Earlier ones are dropped."""
        self._expected = merged(spans, MOST_HELD)
        self._held = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._position + size, self._size)
        if end <= self._position:
            return b""
        data = self._bytes(self._position, end)
        self._position = end
        return data

    def _bytes(self, start: int, end: int) -> bytes:
        after = bisect_right(self._expected, start, key=lambda span: span[0])
        if not after:
            return self._fetch(start, end)
        span = self._expected[after - 1]
        span_start, span_end = span
        if end > span_end:
            return self._fetch(start, end)
        if span not in self._held:
            self._held[span] = self._fetch(span_start, min(span_end, self._size))
        return self._held[span][start - span_start : end - span_start]
