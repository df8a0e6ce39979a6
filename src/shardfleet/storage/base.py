"""The interfaces: a Reader is any place that inputs come from, and a Store can also hold an output."""

import errno
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, NamedTuple

from shardfleet.spec.receipt import Content, FolderFile, Receipt, folder_content
from shardfleet.storage.parallel import ordered_map

OnName = Callable[[str], None]


class Entry(NamedTuple):
    name: str  # below the store's location, with forward slashes
    size: int
    version: str  # the modification time or the ETag


class Staged(NamedTuple):
    """A finished local file or folder, on its way to the name in its receipt."""

    path: str
    receipt: Receipt
    found: os.stat_result | None = None  # if it has been looked at already


class Reader(ABC):
    """A place to read files from. Every method is safe to call from several threads.

    A fault that may pass raises StoreError, and one that needs the user (wrong credentials, no such bucket) raises
    NeedsUserError.
    """

    location: str
    remote: bool

    @abstractmethod
    def list(
        self, folder: str = "", enter: Callable[[str], bool] | None = None, dangling: OnName | None = None
    ) -> Iterator[Entry]:
        """Stream the files below `folder`, in a repeatable order.

        Folders that `enter` refuses are skipped, and `dangling` is told of each link that leads nowhere.
        """

    @abstractmethod
    def stat(self, name: str) -> Entry | None:
        """Return a file's size and version, or None if no file has this name."""

    @abstractmethod
    def open(self, name: str, start: int = 0) -> AbstractContextManager[IO[bytes]]:
        """Stream a file from byte `start`. Raises FileNotFoundError if it is absent."""

    @abstractmethod
    def open_ranges(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file for seeking, fetching only what is read. Raises FileNotFoundError if it is absent."""

    @abstractmethod
    def download(self, name: str, target: Path, span: tuple[int, int] | None = None) -> Entry:
        """Copy a file, or its `(start, size)` span, to `target`, and say which version that was.

        Raises FileNotFoundError if it is absent.
        """

    def read(self, name: str) -> bytes | None:
        try:
            with self.open(name) as stream:
                return stream.read()
        except FileNotFoundError:
            return None

    def folder_content(self, folder: str) -> Content:
        """Hash every file below `folder`. Raises FileNotFoundError if there is none."""

        def read(entry: Entry) -> FolderFile:
            size, sha256 = self.digest(entry.name)
            return FolderFile(name=entry.name[len(folder) + 1 :], bytes=size, sha256=sha256)

        threads = 8 if self.remote else 1
        files = [*ordered_map(read, self.list(folder), threads)]
        if not files:
            raise FileNotFoundError(errno.ENOENT, "No such folder", f"{self.location}/{folder}")
        return folder_content(files)

    def digest(self, name: str) -> tuple[int, str]:
        """A file's size and SHA-256."""
        with self.open(name) as stream:
            return digest_of(stream)


class Store(Reader):
    """A folder or a bucket that can hold an output. `prepare` raises UsageError for a fault that needs the user."""

    @abstractmethod
    def write(self, name: str, content: bytes | Path) -> None:
        """Create or replace a file, whole and durably."""

    @abstractmethod
    def create(self, name: str, content: bytes) -> bool:
        """Like `write`, but False if the name is taken."""

    @abstractmethod
    def copy_all(self, files: Sequence[tuple[str, str, int]]) -> None:
        """Durably copy files inside the store, given each one's name, new name and size. Absent ones are fine."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Durably remove files; absent ones are fine."""

    @abstractmethod
    def prepare(self) -> None:
        """Make the location ready for a run, and prove that it is writable and that first commits win."""

    @abstractmethod
    def staging(self, writer: str, scratch: Path) -> Path:
        """The local folder, made if need be, in which `writer` builds outputs. `scratch` is its own to use."""

    @abstractmethod
    def commit(self, writer: str, batch: Sequence[Staged]) -> Sequence[bool]:
        """Durably give each file its final name and receipt, unless the name is taken: True where it won.

        The staged files stay, and after an error the same call can be made again with the same answer.
        """

    @abstractmethod
    def replace(self, staged: Staged) -> None:
        """Put a file and its receipt in the place of an output. At any moment the name has one whole pair."""

    @abstractmethod
    def receipts(self, outputs: set[str]) -> Iterator[Receipt]:
        """Stream the receipts of what these outputs now hold, taking each one found out of the set."""

    def past_receipts(self, outputs: Collection[str]) -> Iterator[Receipt]:
        """Stream the receipts ever written for these names that the store still has, whatever the names hold now."""
        return iter(())

    def remember_receipts(self) -> None:
        """Record the receipts that were found by hashing outputs, so that later commands need not hash them."""

    @abstractmethod
    def tidy(self, abandoned: Callable[[str], bool], busy_outputs: Collection[str] = ()) -> None:
        """Remove what `abandoned` writers left half done. Uploads to `busy_outputs` are never touched."""

    def prune(self, names: Iterable[str]) -> None:
        """Remove the folders that deleting these files has left empty."""

    def make_durable(self, names: Iterable[str]) -> None:
        """Make sure that names which another writer has just made would outlast a power cut."""


def digest_of(stream: IO[bytes]) -> tuple[int, str]:
    size = 0
    hasher = hashlib.sha256()

    while chunk := stream.read(256 * 1024):
        size += len(chunk)
        hasher.update(chunk)
    return size, hasher.hexdigest()
