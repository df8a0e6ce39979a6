"""Reading from servers that are other people's: with retries, from where a break left off, and of one version."""

import errno
import io
import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, cast

from shardfleet.spec.backoff import delays
from shardfleet.spec.errors import DeadUrlError, StoreError
from shardfleet.spec.row_keys import FetchKeys
from shardfleet.storage.base import Entry, Reader
from shardfleet.storage.ranges import Ranges
from shardfleet.text import locations
from shardfleet.text.display import one_line
from shardfleet.text.units import show_size

T = TypeVar("T")
NO_VERSION = "-"  # of a file that is known only by its size
_CHECK = "Check the URL and the network. For a slow server, raise `timeout` or `retries` in [fetch]."
_SLOWEST = 1024  # bytes a second, on average, once `timeout` has passed
_BYTES_PER_BREAK = 64 * 1024  # on average, beyond the first hundred breaks


class Interrupted(Exception):
    """Worth another try. Its text follows "it"."""


class _ReplacedError(StoreError):
    pass


class Answer(NamedTuple):
    size: int | None  # of the whole file
    version: str  # empty if there was nothing to send
    start: int  # of the chunks, which may be earlier than was asked
    chunks: Iterator[bytes]


class RetryingReader(Reader):
    remote = True

    def __init__(self, location: str, settings: FetchKeys) -> None:
        self.location, self._settings = location, settings

    @abstractmethod
    def _url(self, name: str) -> str: ...

    @abstractmethod
    def _stat(self, name: str) -> Entry | None:
        """One try. The version is empty if the size is not known."""

    @abstractmethod
    def _request(self, name: str, start: int, end: int | None) -> AbstractContextManager[Answer]:
        """One try."""

    def shown(self, name: str) -> str:
        return one_line(locations.shown(self._url(name))[:300])

    def _cannot(self, name: str, why: object) -> str:
        return f"Cannot fetch {self.shown(name)}: it {why}."

    def _retrying(self, name: str, action: Callable[[], T]) -> T:
        tries, waits = 0, delays(0.25, 30)
        while True:
            try:
                return action()
            except Interrupted as error:
                if (tries := tries + 1) > self._settings.retries:
                    raise StoreError(self._cannot(name, error), _CHECK) from None
            time.sleep(next(waits))

    def stat(self, name: str) -> Entry | None:
        return self._retrying(name, lambda: self._stat(name))

    def _chunks(self, name: str, start: int, end: int | None, pin: "_Pin") -> Generator[bytes, None, None]:
        """The first is empty, and comes once the server has answered."""
        position, breaks, fruitless, waits = start, 0, 0, delays(0.25, 30)
        while True:
            before = position
            try:
                with self._request(name, position, end) as answer:
                    if not pin.holds(answer):
                        raise _ReplacedError(self._cannot(name, "was replaced meanwhile"), "Try again.")
                    yield b""
                    for piece in _between(answer, position, end, self._settings.timeout):
                        position += len(piece)
                        yield piece
                if answer.size is None or position >= min(answer.size, answer.size if end is None else end):
                    return
                raise Interrupted("ends before its stated length")
            except Interrupted as error:
                breaks, fruitless = breaks + 1, fruitless + 1
                if position > before and self._settings.retries:
                    fruitless, waits = 0, delays(0.05, 30)
                if fruitless > self._settings.retries or breaks > 100 + (position - start) / _BYTES_PER_BREAK:
                    raise StoreError(self._cannot(name, error), _CHECK) from None
            time.sleep(next(waits))

    @contextmanager
    def open(self, name: str, start: int = 0) -> Iterator[IO[bytes]]:
        with closing(self._chunks(name, start, None, _Pin())) as chunks:
            next(chunks)
            yield io.BufferedReader(_Stream(chunks), 64 * 1024)

    def open_ranges(self, name: str) -> AbstractContextManager[IO[bytes]]:
        if (found := self.stat(name)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.shown(name))
        if not found.version:
            raise DeadUrlError(self._cannot(name, "does not say its length"), "Download it first.")
        pin = _Pin(found.size, found.version)
        ranges = Ranges(found.size, lambda start, end: b"".join(self._chunks(name, start, end, pin)))
        return cast(IO[bytes], ranges)

    def download(self, name: str, target: Path, span: tuple[int, int] | None = None) -> Entry:
        for _ in range(self._settings.retries):
            with suppress(_ReplacedError):  # unlike a stream, it can begin again
                return self._download(name, target, span)
        return self._download(name, target, span)

    def _download(self, name: str, target: Path, span: tuple[int, int] | None) -> Entry:
        start, end = (span[0], sum(span)) if span else (0, None)
        size, pin, most = 0, _Pin(), self._settings.max_size
        with closing(self._chunks(name, start, end, pin)) as chunks:
            next(chunks)
            try:
                with target.open("wb") as file:
                    for chunk in chunks:
                        size += file.write(chunk)
                        if not span and max(size, pin.size or 0) > most:
                            why = f"is over `max_size` in [fetch] ({show_size(most)})"
                            raise DeadUrlError(self._cannot(name, why))
            except OSError as error:
                if error.errno == errno.ENOENT and target.exists():  # it is the source that has gone
                    raise
                raise StoreError(
                    f"Cannot write {target}: {error.strerror or error}.",
                    "Make room there, or set SHARDFLEET_SCRATCH to a larger disk.",
                ) from error
        if span and size < span[1]:
            raise FileNotFoundError(errno.ENOENT, "The file now ends before this piece", self.shown(name))
        return Entry(name, size if pin.size is None else pin.size, pin.version)


class _Pin:
    """The version that was first seen."""

    def __init__(self, size: int | None = None, version: str = "") -> None:
        self.size, self.version = size, version

    def holds(self, answer: Answer) -> bool:
        self.size = answer.size if self.size is None else self.size
        self.version = self.version or answer.version
        return answer.version in ("", self.version) and answer.size in (None, self.size)


def _between(answer: Answer, start: int, end: int | None, timeout: float) -> Iterator[bytes]:
    at, waited, asked = answer.start, 0.0, time.monotonic()
    for chunk in answer.chunks:
        waited += time.monotonic() - asked
        if piece := chunk[max(start - at, 0) : None if end is None else max(end - at, 0)]:
            yield piece
        at += len(chunk)
        if end is not None and at > end:
            return
        if waited > timeout + (at - answer.start) / _SLOWEST:
            raise Interrupted("comes too slowly")
        asked = time.monotonic()


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
