"""The fence in a bucket. A file is written by copying a draft, which fails once the draft has been taken away."""

import os
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardfleet.output.fence import HOLDER, STAGING, Fence, LockLostError
from shardfleet.spec.errors import LedgerError, StoreError
from shardfleet.spec.shard_spec import PRIVATE, SUCCESS
from shardfleet.storage.base import Staged
from shardfleet.storage.parallel import ordered_map
from shardfleet.storage.s3 import MOST_IN_ONE_REQUEST, S3Store

_THREADS = 16


class S3Fence(Fence, S3Store):
    def evict(self) -> None:
        self.delete(
            [entry.name for entry in self.list(STAGING) if entry.name.startswith(f"{STAGING}/{HOLDER}")]
        )

    def write(self, name: str, content: bytes | Path) -> None:
        if isinstance(content, Path) and os.path.getsize(content) > MOST_IN_ONE_REQUEST:
            self._require_lock()
            super().write(name, content)
            return
        with self._draft_for(name) as draft:
            super().write(draft, content)

    def replace(self, staged: Staged) -> None:
        with self._draft_for(staged.receipt["output"], staged.receipt["bytes"]) as draft:
            self._replace_at(draft, staged)

    @contextmanager
    def _draft_for(self, name: str, size: int = 0) -> Iterator[str]:
        """What is written to the draft inside is then copied to `name`."""
        draft = f"{self._folder}/{secrets.token_hex(8)}"  # R2 takes one write a second to a key
        try:
            yield draft
            self._require_lock()
            if not self.copy(draft, name, size):
                raise LockLostError
        finally:
            with suppress(StoreError):  # the next holder removes it
                super().delete([draft])

    def delete(self, names: Iterable[str]) -> None:
        for _ in ordered_map(self._delete_one, names, _THREADS):
            pass

    def _delete_one(self, name: str) -> None:
        """Not every store has a conditional delete, so the lock is checked on both sides of it."""
        if not self.stat(name):
            return
        self._require_lock()
        self._bucket.call("delete_object", Key=self._prefix + name)
        try:
            self._require_lock()
        except LedgerError:
            if not name.startswith(f"{PRIVATE}/"):  # it may have been the output of a later, complete run
                super().delete([SUCCESS])
            raise

    def tidy(self, abandoned: Callable[[str], bool], busy_outputs: Collection[str] = ()) -> None:
        def still_abandoned(writer: str) -> bool:
            self._require_lock()  # asked after the listing, so a later holder's uploads are not in it
            return abandoned(writer)

        super().tidy(still_abandoned, busy_outputs)
