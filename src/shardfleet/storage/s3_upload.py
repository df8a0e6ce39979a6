"""Uploading an object straight from its file, either replacing what is there or only if the name is free."""

import base64
import hashlib
import io
import json
import math
import os
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from shardfleet.spec.errors import StoreError
from shardfleet.storage.parallel import ordered_map
from shardfleet.storage.retries import retry
from shardfleet.storage.s3_client import Answered, Bucket, Reply

PART_BYTES = 16 * 1024 * 1024
RECENT_SECONDS = 300
SENDER = "shardfleet-sender"
_MOST_PARTS = 10_000
_THREADS = 8
_MOST_SENDS = 5
_ANONYMOUS_SECONDS = 24 * 3600
_TAKEN = "PreconditionFailed"
_SEND_AGAIN = ("ConditionalRequestConflict", "OperationAborted", "409", "NoSuchUpload", "InvalidPart")


class _ConflictError(Exception):
    """The store refused an upload that is worth sending again."""


def metadata_of(head: Reply) -> dict[str, str]:
    return {name.lower(): value for name, value in head.get("Metadata", {}).items()}


def part_size(size: int) -> int:
    """Return the size of an object's parts. R2 insists that all but the last are equal."""
    return max(PART_BYTES, math.ceil(size / _MOST_PARTS))


class _FilePart(io.RawIOBase):
    """Part of a file as a file of its own, so that no part is ever held in memory."""

    def __init__(self, path: Path, start: int, size: int) -> None:
        self._descriptor = -1  # `close` is called even if the next line raises
        self._descriptor = os.open(path, os.O_RDONLY)
        self._start = start
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = max(0, min(len(buffer), self._size - self._position))
        chunk = os.pread(self._descriptor, wanted, self._start + self._position)
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)

    def close(self) -> None:
        if not self.closed and self._descriptor >= 0:
            os.close(self._descriptor)
        super().close()


@dataclass
class Upload:
    bucket: Bucket
    key: str
    content: bytes | Path
    notes: str  # the prefix under which unfinished multipart uploads are noted
    multipart: bool = False
    writer: str | None = None
    sender: str = field(default_factory=lambda: secrets.token_hex(16))  # tells our object from a rival's
    metadata: Mapping[str, str] = field(default_factory=dict)

    def replace(self) -> None:
        self._send_until_settled({})

    def create(self) -> bool:
        """Upload unless the name is taken. Return whether it holds our object, perhaps from an earlier try."""
        return self._send_until_settled({"IfNoneMatch": "*"})

    def is_ours(self) -> bool | None:
        """Return whether the name holds our object, or None while it is free."""
        head = self.bucket.head(self.key)
        return None if head is None else metadata_of(head).get(SENDER) == self.sender

    def _send_until_settled(self, condition: dict[str, str]) -> bool:
        try:
            return retry(
                lambda: self._send_once(condition),
                on=_ConflictError,
                attempts=_MOST_SENDS,
                first_wait=0.05,
                jitter=0.05,
            )
        except _ConflictError:
            raise StoreError(
                f"Cannot write {self.bucket.url(self.key)}: the store reported a conflict {_MOST_SENDS} times.",
                "Check that nothing else writes there or aborts its uploads.",
            ) from None

    def _send_once(self, condition: dict[str, str]) -> bool:
        """Return whether the name now holds our object. Raises _ConflictError if that is not settled yet."""
        send = self._send_parts if self.multipart else self._send_whole
        with suppress(Answered):
            send(condition)
            return True
        is_ours = self.is_ours()
        if is_ours:
            return True
        if condition and is_ours is not None:
            return False
        raise _ConflictError

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size

    def _send(self, operation: str, start: int, size: int, **arguments: Any) -> Reply:
        body: IO[bytes] | _FilePart
        if isinstance(self.content, bytes):
            body = io.BytesIO(self.content[start : start + size])
        else:
            body = _FilePart(self.content, start, size)
        with body:
            md5 = hashlib.md5(usedforsecurity=False)
            while chunk := body.read(256 * 1024):
                md5.update(chunk)
            body.seek(0)
            arguments |= {"ContentLength": size, "ContentMD5": base64.b64encode(md5.digest()).decode()}
            return self.bucket.call(operation, (_TAKEN, *_SEND_AGAIN), Key=self.key, Body=body, **arguments)

    def _send_whole(self, condition: dict[str, str]) -> None:
        self._send("put_object", 0, self.size, Metadata={**self.metadata, SENDER: self.sender}, **condition)

    def _send_parts(self, condition: dict[str, str]) -> None:
        size = self.size
        step = part_size(size)
        metadata = {**self.metadata, SENDER: self.sender}
        upload_id = self.bucket.call("create_multipart_upload", Key=self.key, Metadata=metadata)["UploadId"]

        def send_part(start: int) -> dict[str, Any]:
            number = start // step + 1
            length = min(step, size - start)
            reply = self._send("upload_part", start, length, UploadId=upload_id, PartNumber=number)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        # A store's own list of uploads names no writer, and MinIO's cannot be asked by prefix.
        note_key = self.notes + secrets.token_hex(12)
        note = {"key": self.key, "upload": upload_id, "writer": self.writer, "begun": time.time()}
        try:
            Upload(self.bucket, note_key, json.dumps(note).encode(), self.notes).replace()
            parts = list(ordered_map(send_part, range(0, max(size, 1), step), _THREADS))
            self.bucket.call(
                "complete_multipart_upload",
                (_TAKEN, *_SEND_AGAIN),
                Key=self.key,
                UploadId=upload_id,
                MultipartUpload={"Parts": parts},
                **condition,
            )
        except BaseException:
            with suppress(StoreError):  # the note stays, for `tidy`
                abort(self.bucket, note_key, note)
            raise
        with suppress(StoreError):
            self.bucket.call("delete_object", Key=note_key)


def abort(bucket: Bucket, note_key: str, note: Mapping[str, Any]) -> None:
    with suppress(Answered):
        bucket.call("abort_multipart_upload", ("NoSuchUpload",), Key=note["key"], UploadId=note["upload"])
    bucket.call("delete_object", Key=note_key)


def abandoned_uploads(
    notes: Mapping[str, Mapping[str, Any]],
    abandoned: Callable[[str], bool],
    busy_keys: Collection[str],
    now: float,
) -> Iterable[str]:
    """Yield the keys of the notes whose uploads should be aborted."""
    gone = {note["writer"]: abandoned(note["writer"]) for note in notes.values() if note["writer"]}
    for note_key, note in notes.items():
        age = now - note["begun"]
        if note["writer"]:
            over = gone[note["writer"]] and (age > RECENT_SECONDS or all(gone.values()))
        else:
            over = age > _ANONYMOUS_SECONDS
        if over and note["key"] not in busy_keys:
            yield note_key
