"""Reading from a server: with retries, resuming where a connection broke, and never mixing two versions."""

import errno
import io
import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, cast

from shardfleet.spec.errors import DeadUrlError, StoreError
from shardfleet.spec.row_keys import FetchKeys
from shardfleet.storage.base import Entry, Reader
from shardfleet.storage.ranges import Ranges
from shardfleet.storage.retries import retry
from shardfleet.text import locations
from shardfleet.text.display import one_line
from shardfleet.text.units import show_size

T = TypeVar("T")
Chunks = Generator[bytes, None, None]
NO_VERSION = "-"  # of a file that is known only by its size
_SLOWEST = 1024  # bytes a second, on average, once `timeout` has passed
# A read gives up on a connection that keeps breaking, even if each break comes after some progress.
_FREE_BREAKS = 100
_BYTES_PER_FURTHER_BREAK = 64 * 1024


class Interrupted(Exception):
    """A request failed in a way that is worth another try. The text completes "Cannot fetch the file: it ..."."""


class _ReplacedError(StoreError):
    pass


class Answer(NamedTuple):
    """A server's response to a request for part of a file."""

    size: int | None  # of the whole file
    version: str  # empty if there was nothing to send
    start: int  # of the chunks, which may be earlier than was asked
    chunks: Iterator[bytes]


class VersionPin:
    """The size and version that a file had when it was first seen. Every later answer must match them."""

    def __init__(self, size: int | None = None, version: str = "") -> None:
        self.size = size
        self.version = version

    def accepts(self, answer: Answer) -> bool:
        if self.size is None:
            self.size = answer.size
        if not self.version:
            self.version = answer.version
        return answer.version in ("", self.version) and answer.size in (None, self.size)


class RetryingReader(Reader):
    """The base of every remote reader. A subclass makes single requests, and this class retries and resumes them."""

    remote = True
    _advice = "Check the URL and the network. For a slow server, raise `timeout` or `retries` in [fetch]."

    def __init__(self, location: str, settings: FetchKeys) -> None:
        self.location = location
        self._settings = settings

    @abstractmethod
    def _url(self, name: str) -> str: ...

    @abstractmethod
    def _stat(self, name: str) -> Entry | None:
        """Make one attempt to look up a file. The entry's version is empty if its size is not known."""

    @abstractmethod
    def _request(self, name: str, start: int, end: int | None) -> AbstractContextManager[Answer]:
        """Make one request for the bytes from `start` up to `end`, or to the end of the file."""

    def shown(self, name: str) -> str:
        return one_line(locations.shown(self._url(name))[:300])

    def _cannot(self, name: str, why: object) -> str:
        return f"Cannot fetch {self.shown(name)}: it {why}."

    def _no_such_file(self, name: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "No such file", self.shown(name))

    def _ends_too_soon(self, name: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "The file now ends before this piece", self.shown(name))

    def _retrying(self, name: str, action: Callable[[], T]) -> T:
        try:
            return retry(
                action, on=Interrupted, attempts=self._settings.retries + 1, first_wait=0.2, jitter=0.1
            )
        except Interrupted as error:
            raise StoreError(self._cannot(name, error), self._advice) from None

    def stat(self, name: str) -> Entry | None:
        return self._retrying(name, lambda: self._stat(name))

    def _read_once(self, name: str, start: int, end: int | None, pin: VersionPin) -> Chunks:
        """Yield the bytes of one request. Raises Interrupted if they stop short."""
        position = start
        with self._request(name, start, end) as answer:
            if not pin.accepts(answer):
                raise _ReplacedError(self._cannot(name, "was replaced meanwhile"), "Try again.")
            for chunk in _between(answer, start, end, self._settings.timeout):
                position += len(chunk)
                yield chunk
        if answer.size is None:
            return
        expected_end = answer.size if end is None else min(end, answer.size)
        if position < expected_end:
            raise Interrupted("ends before its stated length")

    def _begin_read(self, name: str, start: int, end: int | None, pin: VersionPin) -> tuple[bytes, Chunks]:
        """Return a request's first chunk and the rest, so that a request which brings nothing counts as failed."""
        chunks = self._read_once(name, start, end, pin)
        return next(chunks, b""), chunks

    def _chunks(self, name: str, start: int, end: int | None, pin: VersionPin) -> Chunks:
        """Yield the bytes from `start` to `end`, resuming after each break. There is always a first chunk."""
        position = start
        breaks = 0
        while True:
            first, rest = self._retrying(name, partial(self._begin_read, name, position, end, pin))
            try:
                with closing(rest):
                    for chunk in chain([first], rest):
                        position += len(chunk)
                        yield chunk
                return
            except Interrupted as error:
                breaks += 1
                most_breaks = _FREE_BREAKS + (position - start) / _BYTES_PER_FURTHER_BREAK
                if not self._settings.retries or breaks > most_breaks:
                    raise StoreError(self._cannot(name, error), self._advice) from None

    def _chunks_to_the_end(self, name: str, start: int) -> Chunks:
        return self._chunks(name, start, None, VersionPin())

    @contextmanager
    def open(self, name: str, start: int = 0) -> Iterator[IO[bytes]]:
        with started(self._chunks_to_the_end(name, start)) as chunks:
            yield io.BufferedReader(_ChunkStream(chunks), 64 * 1024)

    def open_ranges(self, name: str) -> AbstractContextManager[IO[bytes]]:
        found = self.stat(name)
        if found is None:
            raise self._no_such_file(name)
        if not found.version:
            raise DeadUrlError(self._cannot(name, "does not say its length"), "Download it first.")
        pin = VersionPin(found.size, found.version)
        ranges = Ranges(found.size, lambda start, end: b"".join(self._chunks(name, start, end, pin)))
        return cast(IO[bytes], ranges)

    def download(self, name: str, target: Path, span: tuple[int, int] | None = None) -> Entry:
        for _ in range(self._settings.retries):
            with suppress(_ReplacedError):  # unlike a stream, it can begin again
                return self._download(name, target, span)
        return self._download(name, target, span)

    def _download(self, name: str, target: Path, span: tuple[int, int] | None) -> Entry:
        start, wanted = span or (0, 0)
        end = start + wanted if span else None
        max_size = self._settings.max_size
        pin = VersionPin()
        written = 0
        with (
            started(self._chunks(name, start, end, pin)) as chunks,
            writing_to(target),
            target.open("wb") as file,
        ):
            for chunk in chunks:
                written += file.write(chunk)
                if not span and max(written, pin.size or 0) > max_size:
                    why = f"is over `max_size` in [fetch] ({show_size(max_size)})"
                    raise DeadUrlError(self._cannot(name, why))
        if written < wanted:
            raise self._ends_too_soon(name)
        return Entry(name, written if pin.size is None else pin.size, pin.version)


@contextmanager
def started(chunks: Chunks) -> Iterator[Iterator[bytes]]:
    """Fetch the first chunk on entry, so that an absent file raises there, and close the connection on exit."""
    with closing(chunks):
        first = next(chunks)
        yield chain([first], chunks)


@contextmanager
def writing_to(target: Path) -> Iterator[None]:
    """Turn a fault of the local disk during a download into a StoreError."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOENT and target.exists():  # it is the source that has gone
            raise
        raise StoreError(
            f"Cannot write {target}: {error.strerror or error}.",
            "Make room there, or set SHARDFLEET_SCRATCH to a larger disk.",
        ) from error


def _between(answer: Answer, start: int, end: int | None, timeout: float) -> Iterator[bytes]:
    """Yield the part of an answer that lies from `start` to `end`. Raises Interrupted if it only trickles in."""
    position = answer.start
    waited = 0.0
    asked_at = time.monotonic()
    for chunk in answer.chunks:
        waited += time.monotonic() - asked_at
        skip = max(start - position, 0)
        stop = None if end is None else max(end - position, 0)
        if wanted := chunk[skip:stop]:
            yield wanted
        position += len(chunk)
        if end is not None and position > end:
            return
        if waited > timeout + (position - answer.start) / _SLOWEST:
            raise Interrupted("comes too slowly")
        asked_at = time.monotonic()


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size

    def readall(self) -> bytes:
        # The inherited method would copy 8 KiB at a time.
        unread = self._unread
        self._unread = memoryview(b"")
        return b"".join([unread, *self._chunks])
