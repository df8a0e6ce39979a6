"""Reading an object. Every request after the first is pinned to its ETag, so two versions never mix."""

import errno
import io
from pathlib import Path
from typing import Any

from botocore.exceptions import BotoCoreError

from shardfleet.spec.errors import StoreError
from shardfleet.storage.parallel import ordered_map
from shardfleet.storage.ranges import Ranges
from shardfleet.storage.s3_client import Answered, Bucket

RANGE_BYTES = 16 * 1024 * 1024
_THREADS = 8
_CHUNK = 1024 * 1024
_PEEK_BYTES = 64 * 1024
_MOST_BREAKS_IN_A_ROW = 3


class ObjectStream(io.RawIOBase):
    """Bytes `start` to `end` of an object. A broken or idle connection is picked up where it stopped."""

    def __init__(self, bucket: Bucket, key: str, start: int, end: int | None = None, etag: str = "") -> None:
        self._bucket, self._key, self._position, self._end = bucket, key, start, end
        self._body: Any = None
        self._left = 0  # in the open body
        self.etag = etag
        self.object_size = 0
        # Whoever starts in the middle usually wants only the next line end.
        self._request(start + _PEEK_BYTES if start and end is None else end)

    def _request(self, end: int | None) -> None:
        arguments = {"IfMatch": self.etag} if self.etag else {}
        if self._position or end is not None:
            arguments["Range"] = f"bytes={self._position}-{'' if end is None else end - 1}"
        expect = ("NoSuchKey", "InvalidRange", "PreconditionFailed")
        try:
            reply = self._bucket.call("get_object", expect, Key=self._key, **arguments)
        except Answered as answer:
            if self.etag:
                raise self._fault("it was replaced or deleted meanwhile") from None
            if answer.code == "NoSuchKey":
                raise FileNotFoundError(errno.ENOENT, "No such file", self._bucket.url(self._key)) from None
            return  # the start is past the end
        self._body, self._left, self.etag = reply["Body"], reply["ContentLength"], reply["ETag"]
        if self._position and "ContentRange" not in reply:
            raise self._fault("the store ignores ranges")
        self.object_size = int(reply.get("ContentRange", f"/{self._left}").rpartition("/")[2])

    def _fault(self, cause: str) -> StoreError:
        return StoreError(f"Cannot read {self._bucket.url(self._key)}: {cause}.", "Try again.")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        end = self.object_size if self._end is None else min(self._end, self.object_size)
        wanted = min(len(buffer), end - self._position)
        if wanted <= 0:
            return 0
        for _ in range(_MOST_BREAKS_IN_A_ROW):
            if not self._left:
                self._request(end)
            try:
                chunk = self._body.read(min(wanted, self._left))
            except BotoCoreError:
                chunk = b""
            if chunk:
                buffer[: len(chunk)] = chunk
                self._position += len(chunk)
                self._left -= len(chunk)
                return len(chunk)
            self._drop_body()
        raise self._fault("the connection keeps breaking")

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_CHUNK), b""))

    def _drop_body(self) -> None:
        if self._left:  # a body that was read to its end has given its connection back
            self._body.close()
            self._left = 0

    def close(self) -> None:
        self._drop_body()
        super().close()


def ranges_of(bucket: Bucket, key: str) -> Ranges:
    if (head := bucket.head(key)) is None:
        raise FileNotFoundError(errno.ENOENT, "No such file", bucket.url(key))

    def fetch(start: int, end: int) -> bytes:
        with ObjectStream(bucket, key, start, end, head["ETag"]) as stream:
            return stream.readall()

    return Ranges(head["ContentLength"], fetch)


def download(bucket: Bucket, key: str, target: Path, span: tuple[int, int] | None) -> tuple[int, str]:
    """Returns the size and the ETag of the whole object."""
    start, size = span or (0, RANGE_BYTES)
    first_end = start + max(1, min(size, RANGE_BYTES))
    with ObjectStream(bucket, key, start, first_end) as first:
        end = start + size if span else first.object_size
        if end > max(start, first.object_size):
            raise FileNotFoundError(errno.ENOENT, "The file now ends before this piece", bucket.url(key))

        def copy_range(offset: int) -> None:
            range_end = min(offset + RANGE_BYTES, end)
            stream = first if offset == start else ObjectStream(bucket, key, offset, range_end, first.etag)
            with stream, target.open("r+b") as file:
                file.seek(offset - start)
                while chunk := stream.read(_CHUNK):
                    file.write(chunk)

        offsets = range(start, end, RANGE_BYTES)
        try:
            target.write_bytes(b"")
            for _ in ordered_map(copy_range, offsets, min(_THREADS, len(offsets))):
                pass
        except OSError as error:
            raise StoreError(
                f"Cannot write {target}: {error.strerror or error}.",
                "Make room there, or set SHARDFLEET_SCRATCH to a larger disk.",
            ) from error
    return first.object_size, first.etag.strip('"')
