"""The fence on a disk."""

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from shardfleet.output.fence import HOLDER, STAGING, Fence
from shardfleet.storage.disk import DiskStore


class DiskFence(Fence, DiskStore):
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
