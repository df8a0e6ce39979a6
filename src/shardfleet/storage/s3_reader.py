"""Listing and reading the objects under an s3:// prefix."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from botocore.exceptions import BotoCoreError

from shardfleet.spec.errors import StoreError
from shardfleet.spec.row_keys import FetchKeys
from shardfleet.storage.base import Entry, OnName
from shardfleet.storage.downloads import (
    Answer,
    Chunks,
    Interrupted,
    RetryingReader,
    VersionPin,
    started,
    writing_to,
)
from shardfleet.storage.parallel import ordered_map
from shardfleet.storage.s3_client import Answered, Bucket, Reply
from shardfleet.text.locations import S3

PAGE_KEYS = 1000
RANGE_BYTES = 16 * 1024 * 1024
_DOWNLOAD_THREADS = 8
_FIRST_CHUNK = 64 * 1024
_LARGEST_CHUNK = 1024 * 1024
_AFTER_EVERY_NAME = "\U0010ffff"
_SETTINGS = FetchKeys()  # outputs are read this way too, so a run's [fetch] does not apply


class S3Reader(RetryingReader):
    _advice = "Try again."

    def __init__(self, location: str, *, is_input: bool = False) -> None:
        super().__init__(location, _SETTINGS)
        name, _, prefix = location.removeprefix(S3).rstrip("/").partition("/")
        self._bucket = Bucket(name, is_input=is_input)
        self._prefix = f"{prefix}/" if prefix else ""

    def _url(self, name: str) -> str:
        return self._bucket.url(self._prefix + name)

    def shown(self, name: str) -> str:
        return self._url(name)  # a `?` in a key begins no signature, so nothing needs hiding

    def list(
        self, folder: str = "", enter: Callable[[str], bool] | None = None, dangling: OnName | None = None
    ) -> Iterator[Entry]:
        """List every key in one flat listing, which jumps over the rest of a folder that `enter` refuses."""
        top = folder.rstrip("/")

        @lru_cache(maxsize=1024)
        def outermost_refused(path: str) -> str | None:
            if enter is None or path == top or not path:
                return None
            if refused := outermost_refused(path.rpartition("/")[0]):
                return refused
            return None if enter(path) else path

        prefix = self._prefix + (f"{top}/" if top else "")
        position: dict[str, str] = {}
        while True:
            page = self._bucket.call("list_objects_v2", Prefix=prefix, MaxKeys=PAGE_KEYS, **position)
            refused = None
            key = ""
            for found in page.get("Contents", ()):
                key = found["Key"]
                name = key[len(self._prefix) :]
                refused = outermost_refused(name.rpartition("/")[0])
                if _is_file_name(name) and not refused:
                    yield Entry(name, found["Size"], _version(found))
            if not page.get("IsTruncated"):
                return
            past_refused = f"{self._prefix}{refused}/{_AFTER_EVERY_NAME}"
            if refused and past_refused > key:
                position = {"StartAfter": past_refused}
            else:
                position = {"ContinuationToken": page["NextContinuationToken"]}

    def folders_in(self, folder: str) -> Iterator[str]:
        """Yield the folders directly inside `folder`, without listing their files."""
        position: dict[str, str] = {}
        prefix = self._prefix + (f"{folder}/" if folder else "")
        while True:
            page = self._bucket.call(
                "list_objects_v2", Prefix=prefix, Delimiter="/", MaxKeys=PAGE_KEYS, **position
            )
            for found in page.get("CommonPrefixes", ()):
                yield found["Prefix"][len(self._prefix) : -1]
            if not page.get("IsTruncated"):
                return
            position = {"ContinuationToken": page["NextContinuationToken"]}

    def _stat(self, name: str) -> Entry | None:
        if not _is_file_name(name):
            return None
        head = self._bucket.head(self._prefix + name)
        return None if head is None else Entry(name, head["ContentLength"], _version(head))

    def _get(self, name: str, start: int, end: int | None) -> Reply | None:
        """Request a range of an object. Return None if it starts past the object's end."""
        arguments = {"Key": self._prefix + name}
        if end is not None:
            arguments["Range"] = f"bytes={start}-{max(end - 1, start)}"
        elif start:
            arguments["Range"] = f"bytes={start}-"
        try:
            return self._bucket.call("get_object", ("NoSuchKey", "InvalidRange"), **arguments)
        except Answered as answer:
            if answer.code == "NoSuchKey":
                raise self._no_such_file(name) from None
            return None

    @contextmanager
    def _request(self, name: str, start: int, end: int | None) -> Iterator[Answer]:
        reply = self._get(name, start, end)
        if reply is None:
            # The refusal names no version, and a shorter object may have replaced the one being read.
            found = self._stat(name)
            if found is None:
                raise self._no_such_file(name)
            yield Answer(found.size, found.version, start, iter(()))
            return
        with closing(reply["Body"]) as body:
            if "ContentRange" in reply:
                size = int(reply["ContentRange"].rpartition("/")[2])
            elif start:
                raise StoreError(self._cannot(name, "is in a store that ignores ranges"), self._advice)
            else:
                size = reply["ContentLength"]
            yield Answer(size, _version(reply), start, _chunks_of(body))

    def _chunks_to_the_end(self, name: str, start: int) -> Chunks:
        pin = VersionPin()
        if start:
            # Whoever starts in the middle usually wants only the next line end.
            yield from self._chunks(name, start, start + _FIRST_CHUNK, pin)
            start += _FIRST_CHUNK
        if pin.size is None or start < pin.size:
            yield from self._chunks(name, start, None, pin)

    def download(self, name: str, target: Path, span: tuple[int, int] | None = None) -> Entry:
        """Copy an object, or its `(start, size)` span, by several ranges at once."""
        start, size = span or (0, RANGE_BYTES)
        pin = VersionPin()

        def write_at(offset: int, chunks: Iterable[bytes]) -> None:
            with target.open("r+b") as file:
                file.seek(offset - start)
                file.writelines(chunks)

        # The first range's answer gives the size, and the version that the others must match.
        with started(self._chunks(name, start, start + min(size, RANGE_BYTES), pin)) as first_range:
            object_size = pin.size or 0
            end = start + size if span else object_size
            if end > max(start, object_size):
                raise self._ends_too_soon(name)

            def copy_range(offset: int) -> None:
                if offset == start:
                    write_at(offset, first_range)
                    return
                with closing(self._chunks(name, offset, min(offset + RANGE_BYTES, end), pin)) as chunks:
                    write_at(offset, chunks)

            offsets = range(start, end, RANGE_BYTES)
            with writing_to(target):
                target.write_bytes(b"")
                for _ in ordered_map(copy_range, offsets, min(_DOWNLOAD_THREADS, len(offsets))):
                    pass
        return Entry(name, object_size, pin.version)


def _is_file_name(name: str) -> bool:
    """Consoles mark a folder with an empty object whose name ends in a slash, and that is no file."""
    return bool(name) and not name.endswith("/")


def _version(reply: Reply) -> str:
    etag: str = reply["ETag"]
    return etag.strip('"')


def _chunks_of(body: Any) -> Iterator[bytes]:
    """Read a response in growing chunks, since many readers want only a file's head."""
    size = _FIRST_CHUNK
    try:
        while chunk := body.read(size):
            yield chunk
            size = min(2 * size, _LARGEST_CHUNK)
    except BotoCoreError as error:
        raise Interrupted(f"gave no whole answer ({type(error).__name__})") from None
