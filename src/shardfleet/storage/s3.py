"""A store under an s3:// prefix, on AWS, R2 or MinIO."""

import base64
import hashlib
import json
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from shardfleet.spec.errors import NeedsUserError, StoreError, UsageError
from shardfleet.spec.receipt import Receipt
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.storage import s3_upload
from shardfleet.storage.base import Staged, Store
from shardfleet.storage.parallel import ordered_map
from shardfleet.storage.s3_client import Answered
from shardfleet.storage.s3_reader import S3Reader
from shardfleet.storage.s3_upload import SENDER, Upload, metadata_of

_THREADS = 16
_COMMIT_THREADS = 6
MOST_IN_ONE_REQUEST = 4 * 1024**3
_UPLOADS = f"{PRIVATE}/uploads"
_LONG_RECEIPTS = f"{PRIVATE}/long-receipts"
_RECEIPT = "shardfleet-receipt"
_MOST_RECEIPT_CHARACTERS = 1800  # all of an object's metadata must fit in 2 KB


class S3Store(S3Reader, Store):
    def _upload(self, name: str, content: bytes | Path) -> Upload:
        return Upload(self._bucket, self._prefix + name, content, f"{self._prefix}{_UPLOADS}/")

    def write(self, name: str, content: bytes | Path) -> None:
        upload = self._upload(name, content)
        with _local_faults():
            # No writer is named here, so `tidy` could not judge the leftovers of a multipart upload.
            upload.multipart = upload.size > MOST_IN_ONE_REQUEST
            upload.replace()

    def create(self, name: str, content: bytes) -> bool:
        return self._upload(name, content).create()

    def put(self, name: str, content: bytes | Path, writer: str, metadata: Mapping[str, str]) -> None:
        """Like `write`, for what may be large. It names its writer, so that `tidy` can tell whose leftovers are."""
        upload = self._upload(name, content)
        with _local_faults():
            upload.writer = writer
            upload.metadata = metadata
            upload.multipart = upload.size > s3_upload.PART_BYTES
            upload.replace()

    def copy(self, source: str, target: str, size: int = 0) -> bool:
        """Copy an object inside the store, with its metadata. Return False if `source` is absent."""
        operation = "copy_object"
        arguments: dict[str, Any] = {
            "CopySource": {"Bucket": self._bucket.name, "Key": self._prefix + source},
            "Key": self._prefix + target,
        }
        if size > MOST_IN_ONE_REQUEST:
            operation = "copy"  # boto's copy in parts, which does not carry the metadata over by itself
            arguments["ExtraArgs"] = {"Metadata": self.metadata(source)}
        try:
            self._bucket.call(operation, ("NoSuchKey", "404"), **arguments)
        except Answered:
            return False
        return True

    def copy_all(self, files: Sequence[tuple[str, str, int]]) -> None:
        for _ in ordered_map(lambda file: self.copy(*file), files, _THREADS):
            pass

    def metadata(self, name: str) -> dict[str, str]:
        return metadata_of(self._bucket.head(self._prefix + name) or {})

    def delete(self, names: Iterable[str]) -> None:
        # One by one, since stores disagree about the checksum that a bulk delete must carry.
        keys = (self._prefix + name for name in names)
        for _ in ordered_map(lambda key: self._bucket.call("delete_object", Key=key), keys, _THREADS):
            pass

    def prepare(self) -> None:
        try:
            next(self.list(_UPLOADS), None)
            whole_is_safe, multipart_is_safe = ordered_map(self._first_wins, (False, True), 2)
        except NeedsUserError as error:
            raise UsageError(error.cause, error.fix) from None
        if not (whole_is_safe and multipart_is_safe):
            path = "multipart uploads" if whole_is_safe else "uploads"
            raise UsageError(
                f"{self.location} ignores If-None-Match on {path}: a second writer can replace a file, "
                "so outputs would not be safe there.",
                "Use AWS S3, R2, a recent MinIO or a folder, with no proxy that drops the header.",
            )

    def _first_wins(self, multipart: bool) -> bool:
        name = f"{PRIVATE}/tmp/probe-{secrets.token_hex(8)}"
        first = self._upload(name, b"first")
        second = self._upload(name, b"second")
        first.multipart = second.multipart = multipart
        try:
            return first.create() and not second.create() and self.read(name) == b"first"
        finally:
            self.delete([name])

    def staging(self, writer: str, scratch: Path) -> Path:
        folder = scratch / "staged"
        with _local_faults():
            folder.mkdir(parents=True, exist_ok=True)
        return folder

    def commit(self, writer: str, batch: Sequence[Staged]) -> Sequence[bool]:
        with _local_faults():
            return [*ordered_map(partial(self._commit_one, writer), batch, min(_COMMIT_THREADS, len(batch)))]

    def _upload_with_receipt(self, writer: str, staged: Staged, name: str) -> tuple[Upload, str | None]:
        """Return the upload, and the name of the receipt's own object if it is too long for metadata."""
        receipt = json.dumps(staged.receipt, separators=(",", ":")).encode()
        upload = self._upload(name, Path(staged.path))
        upload.writer = writer
        # The same on a repeated call, and different for every other attempt.
        upload.sender = hashlib.sha256(ascii((writer, staged.path, receipt)).encode()).hexdigest()[:32]
        upload.multipart = upload.size > s3_upload.PART_BYTES
        header = base64.b64encode(receipt).decode()
        if len(header) <= _MOST_RECEIPT_CHARACTERS:
            upload.metadata = {_RECEIPT: header}
            return upload, None
        long_receipt = f"{_LONG_RECEIPTS}/{upload.sender}.json"
        self.write(long_receipt, receipt)
        return upload, long_receipt

    def _commit_one(self, writer: str, staged: Staged) -> bool:
        upload, long_receipt = self._upload_with_receipt(writer, staged, staged.receipt["output"])
        won = upload.is_ours() if upload.multipart else None  # spares sending gigabytes only to be refused
        if won is None:
            won = upload.create()
        if long_receipt and not won:
            with suppress(StoreError):
                self.delete([long_receipt])
        return won

    def replace(self, staged: Staged) -> None:
        self._replace_at(staged.receipt["output"], staged)

    def _replace_at(self, name: str, staged: Staged) -> None:
        with _local_faults():
            upload, _ = self._upload_with_receipt(staged.receipt["consumer"] or "", staged, name)
            upload.replace()

    def receipts(self, outputs: set[str]) -> Iterator[Receipt]:
        for receipt in ordered_map(self._receipt_of, sorted(outputs), _THREADS):
            if receipt is not None:
                outputs.discard(receipt["output"])
                yield receipt

    def _receipt_of(self, name: str) -> Receipt | None:
        metadata = self.metadata(name)
        if not metadata.get(SENDER, "").isalnum():
            return None
        try:
            text: bytes | None = base64.b64decode(metadata.get(_RECEIPT, ""))
            if not text:
                text = self.read(f"{_LONG_RECEIPTS}/{metadata[SENDER]}.json")
            receipt: Receipt = json.loads(text or "")

        except ValueError:
            return None
        # A copy made under another name carries the metadata of its original.
        return receipt if isinstance(receipt, dict) and receipt.get("output") == name else None

    def tidy(self, abandoned: Callable[[str], bool], busy_outputs: Collection[str] = ()) -> None:
        with suppress(StoreError):  # as on disk, leftovers never fail a run
            notes = {}
            for entry in self.list(_UPLOADS):
                with suppress(ValueError):
                    notes[self._prefix + entry.name] = json.loads(self.read(entry.name) or "")
            busy_keys = {self._prefix + name for name in busy_outputs}
            for note_key in s3_upload.abandoned_uploads(notes, abandoned, busy_keys, time.time()):
                s3_upload.abort(self._bucket, note_key, notes[note_key])


@contextmanager
def _local_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"Cannot use {error.filename or 'a local file'}: {error.strerror or error}.",
            "Check the disk that SHARDFLEET_SCRATCH is on.",
        ) from error
