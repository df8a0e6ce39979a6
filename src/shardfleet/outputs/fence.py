"""The output as the holder of a run's lock sees it: once the lock has passed on, its changes fail.

A check of the lock is not enough, since a process can freeze just after it. So each change goes by way of the
holder's own folder, which is made before the check, and a new holder starts by taking all other such folders away.
"""

import os
import shutil
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from shardfleet.model.errors import LedgerError
from shardfleet.model.job import PRIVATE
from shardfleet.storage.base import Store
from shardfleet.storage.disk import DiskStore

STAGING = f"{PRIVATE}/tmp"
HOLDER = "@"  # begins the name of a holder's folder, and of no consumer's


class LockLostError(LedgerError):
    def __init__(self) -> None:
        super().__init__(
            "This process lost the run's lock: it was suspended or cut off, or Redis lost its data.",
            "Repeat the command.",
        )


class Fence(Store):
    """`require_lock` raises LockLostError unless the lock is still held."""

    def __init__(self, location: str, token: str, require_lock: Callable[[], None]) -> None:
        super().__init__(location)  # type: ignore[call-arg]  # of the store that this is mixed into
        self._folder = f"{STAGING}/{HOLDER}{token}"
        self._require_lock = require_lock

    @abstractmethod
    def evict(self) -> None:
        """Make whatever earlier holders were about to do fail."""


_held: ContextVar[Fence | None] = ContextVar("fence", default=None)


@contextmanager
def fencing(store: Store, token: str, require_lock: Callable[[], None]) -> Iterator[None]:
    """Inside, this thread's changes to the run's records need the lock. Other threads' do not."""
    if store.remote:
        from shardfleet.outputs.fence_s3 import S3Fence  # boto3 is optional

        fence: Fence = S3Fence(store.location, token, require_lock)
    else:
        fence = _DiskFence(store.location, token, require_lock)
    fence.evict()
    outer = _held.set(fence)
    try:
        yield
    finally:
        _held.reset(outer)


def fenced(store: Store) -> Store:
    """`store`, behind its fence if this thread holds its run's lock."""
    fence = _held.get()
    return fence if fence is not None and fence.location == store.location else store


class _DiskFence(Fence, DiskStore):
    """Files are renamed out of the folder to write them, and into it to delete them."""

    def evict(self) -> None:
        with self._faults("write to"):
            self._remove([entry.path for entry in self._staging_folders() if entry.name.startswith(HOLDER)])

    def _put_in_place(self, draft: str, name: str) -> None:
        with self._own_folder() as folder:
            os.replace(draft, f"{folder}/draft")
            os.replace(f"{folder}/draft", self._path(name))

    def delete(self, names: Iterable[str]) -> None:
        with self._faults("delete"):
            files = [name for name in names if self.stat(name) or os.path.islink(self._path(name))]
            self._remove([self._path(name) for name in files])

    def tidy(self, abandoned: Callable[[str], bool], busy_outputs: Collection[str] = ()) -> None:
        with suppress(OSError):
            for entry in self._staging_folders():
                if abandoned(entry.name):
                    with suppress(OSError):  # leftovers never fail a run
                        self._remove([entry.path])

    def _staging_folders(self) -> Sequence[os.DirEntry[str]]:
        try:
            return [entry for entry in os.scandir(self._path(STAGING)) if entry.is_dir()]
        except FileNotFoundError:
            return []

    @contextmanager
    def _own_folder(self) -> Iterator[str]:
        folder = self._path(self._folder)
        try:
            self._make_folders(f"{self._folder}/")
            self._require_lock()
            yield folder
        except FileNotFoundError:
            self._require_lock()
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)
