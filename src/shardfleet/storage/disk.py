"""A store in a local or NFS folder."""

import errno
import os
import secrets
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path, PurePath
from typing import IO

from shardfleet.host.stamps import stamp_of
from shardfleet.spec.errors import StoreError, UsageError
from shardfleet.spec.receipt import Receipt
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.storage import journal
from shardfleet.storage.base import Entry, OnName, Staged, Store
from shardfleet.storage.durable import NoAtomicCommitError, link_once, rename_once, sync, sync_all

_STAGING = f"{PRIVATE}/tmp"
_JOURNALS = f"{PRIVATE}/journals"
_ABSENT = (FileNotFoundError, NotADirectoryError)


class DiskStore(Store):
    remote = False

    def __init__(self, location: str) -> None:
        self.location = location
        self._journal_lock = threading.Lock()
        self._hashed: list[journal.Row] = []

    def _path(self, name: str) -> str:
        return f"{self.location}/{name}"

    @contextmanager
    def _faults(self, doing: str, absent_ok: bool = False) -> Iterator[None]:
        """Turn an OSError into a StoreError, or with `absent_ok`, an absent path into FileNotFoundError."""
        try:
            yield
        except OSError as error:
            if absent_ok and isinstance(error, _ABSENT):
                raise FileNotFoundError(errno.ENOENT, "No such file", error.filename) from None
            # Of the two names in a link or a rename, the first is our own temporary file.
            raise StoreError(
                f"Cannot {doing} {error.filename2 or error.filename or self.location}: {error.strerror or error}.",
                "Check that the disk is mounted, has room, and lets this user in.",
            ) from error

    def list(
        self, folder: str = "", enter: Callable[[str], bool] | None = None, dangling: OnName | None = None
    ) -> Iterator[Entry]:
        with self._faults("list"):
            yield from self._walk(f"{folder.rstrip('/')}/" if folder else "", enter, dangling, ())

    def _walk(
        self,
        prefix: str,
        enter: Callable[[str], bool] | None,
        dangling: OnName | None,
        above: tuple[tuple[int, int], ...],
    ) -> Iterator[Entry]:
        path = self._path(prefix)
        try:
            here = os.stat(path)
            names = sorted(os.listdir(path))
        except _ABSENT:
            return
        identity = (here.st_dev, here.st_ino)
        if identity in above:  # a symbolic link back up the tree
            return
        for name in names:
            try:
                found = os.stat(path + name)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                    raise
                if dangling and os.path.islink(path + name):
                    dangling(prefix + name)
                continue
            if stat.S_ISREG(found.st_mode):
                yield Entry(prefix + name, found.st_size, stamp_of(found))
            elif stat.S_ISDIR(found.st_mode) and (enter is None or enter(prefix + name)):
                yield from self._walk(f"{prefix}{name}/", enter, dangling, (*above, identity))

    def stat(self, name: str) -> Entry | None:
        try:
            found = os.stat(self._path(name))
        except _ABSENT:
            return None
        except OSError:
            with self._faults("read"):
                raise
        return Entry(name, found.st_size, stamp_of(found)) if stat.S_ISREG(found.st_mode) else None

    @contextmanager
    def open(self, name: str, start: int = 0) -> Iterator[IO[bytes]]:
        with self._faults("read", absent_ok=True), open(self._path(name), "rb") as file:
            file.seek(start)
            yield file

    def open_ranges(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return self.open(name)

    def download(self, name: str, target: Path, span: tuple[int, int] | None = None) -> Entry:
        start, left = span or (0, 0)
        # The inner guard keeps a fault at the target from passing for an absent source.
        with self.open(name, start) as source, self._faults("copy to"), target.open("wb") as copy:
            if span is None:
                shutil.copyfileobj(source, copy)
            while chunk := source.read(min(left, 1024 * 1024)):
                left -= copy.write(chunk)
            found = os.fstat(source.fileno())
        if left:
            raise FileNotFoundError(errno.ENOENT, "The file now ends before this piece", self._path(name))
        return Entry(name, found.st_size, stamp_of(found))

    def write(self, name: str, content: bytes | Path) -> None:
        with self._faults("write"), self._draft(name, content) as draft:
            self._put_in_place(draft, name)

    def _put_in_place(self, draft: str, name: str) -> None:
        os.replace(draft, self._path(name))

    def create(self, name: str, content: bytes) -> bool:
        with self._faults("write"), self._draft(name, content) as draft:
            return link_once(draft, self._path(name))

    @contextmanager
    def _draft(self, name: str, content: bytes | Path) -> Iterator[str]:
        """Yield a synced temporary file that holds `content`, and sync the folders above `name` afterwards."""
        self._make_folders(f"{_STAGING}/")  # first, since it fails on a bare mount point
        folders = self._make_folders(name)
        draft = self._path(f"{_STAGING}/{secrets.token_hex(12)}")
        try:
            if isinstance(content, Path):
                shutil.copyfile(content, draft)
            else:
                Path(draft).write_bytes(content)
            sync(draft)
            yield draft
            sync_all(folders)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)

    def _make_folders(self, name: str) -> Sequence[str]:
        """Make the folders above `name`, and return them all, since another writer's may not be synced yet.

        The root and its private folder are never made here: on an unmounted disk that would hide the fault.
        """
        folders = [self.location]
        for part in name.split("/")[:-1]:
            folders.append(f"{folders[-1]}/{part}")
            if part != PRIVATE:
                with suppress(FileExistsError):
                    os.mkdir(folders[-1])
        return folders

    def copy_all(self, files: Sequence[tuple[str, str, int]]) -> None:
        with self._faults("write"), self._own_folder() as drafts:
            folders: set[str] = set()
            for number, (name, new_name, _) in enumerate(files):
                if self.stat(name):
                    folders.update(self._make_folders(new_name))
                    link_once(self._path(name), f"{drafts}/{number}")
                    os.replace(f"{drafts}/{number}", self._path(new_name))
            sync_all(folders)

    def delete(self, names: Iterable[str]) -> None:
        with self._faults("delete"):
            folders = set()
            for name in names:
                with suppress(*_ABSENT):
                    os.unlink(self._path(name))
                    folders.add(os.path.dirname(self._path(name)))
            sync_all(folders)

    def has_folder(self, name: str) -> bool:
        """Whether `name` is a folder that holds something and is not another run's output."""
        with self._faults("read"), suppress(*_ABSENT), os.scandir(self._path(name)) as entries:
            return any(entries) and not os.path.isdir(self._path(f"{name}/{PRIVATE}"))
        return False

    def delete_folders(self, names: Iterable[str]) -> None:
        """Delete folders with all that they hold. Each disappears in one step."""
        with self._faults("delete"):
            self._remove([self._path(name) for name in names if self.has_folder(name)])

    def _remove(self, paths: Sequence[str]) -> None:
        """Remove files or folders atomically, by renaming them into a temporary folder that is then deleted."""
        if not paths:
            return
        with self._own_folder() as folder:
            for number, path in enumerate(paths):
                try:
                    os.rename(path, f"{folder}/{number}")
                except FileNotFoundError:
                    os.stat(folder)  # an absent file is fine, and an absent folder is not
            sync_all({os.path.dirname(path) for path in paths})

    def _own_folder(self) -> AbstractContextManager[str]:
        return tempfile.TemporaryDirectory(
            dir=self._make_folders(f"{_STAGING}/")[-1], ignore_cleanup_errors=True
        )

    def prune(self, names: Iterable[str]) -> None:
        for folder in {os.path.dirname(name) for name in names}:
            with suppress(OSError):
                while folder:
                    os.rmdir(self._path(folder))
                    folder = os.path.dirname(folder)

    def prepare(self) -> None:
        probe = f"{_STAGING}/probe-{secrets.token_hex(8)}"
        try:
            with self._faults("write to"):
                os.makedirs(self._path(PRIVATE), exist_ok=True)
            first_wins = self.create(probe, b"first") and not self.create(probe, b"second")
            self.delete([probe])
        except StoreError as error:
            if isinstance(error.__cause__, NoAtomicCommitError):
                raise self._unsafe(
                    "has neither hard links nor a rename that spares an existing file"
                ) from None
            raise UsageError(error.cause, "Choose an output folder that this user can write to.") from None
        with suppress(OSError):  # the parent may be closed to us
            sync(os.path.dirname(self.location))
        if not first_wins:
            raise self._unsafe("lets a second writer replace a file")

    def _unsafe(self, fault: str) -> UsageError:
        return UsageError(
            f"{self.location} cannot commit atomically: it {fault}, like a bucket mounted with s3fs or rclone.",
            "Give the bucket itself, as an s3:// URL, or use a local or NFS folder.",
        )

    def staging(self, writer: str, scratch: Path) -> Path:
        with self._faults("write to"):
            return Path(self._make_folders(f"{_STAGING}/{writer}/")[-1])

    def commit(self, writer: str, batch: Sequence[Staged]) -> Sequence[bool]:
        with self._faults("commit to"):
            journal_paths = self._append_to_journal(writer, journal.rows_for(batch))
            staged_paths = [path for staged in batch for path in _parts_of(staged)]
            sync_all([*staged_paths, *journal_paths])

            names = [staged.receipt["output"] for staged in batch]
            one_per_folder = {name.rpartition("/")[0]: name for name in names}.values()
            folders = {folder for name in one_per_folder for folder in self._make_folders(name)}
            won = []
            for staged, name in zip(batch, names, strict=True):
                put_once = rename_once if "files" in staged.receipt else link_once
                won.append(put_once(staged.path, self._path(name)))
            # A loser syncs too: it is about to ack on the strength of the winner's name.
            sync_all(folders)
            return won

    def _append_to_journal(self, writer: str, rows: Sequence[journal.Row]) -> Sequence[str]:
        """Append rows to a writer's journal, and return the paths that then need syncing."""
        name = f"{_JOURNALS}/{writer}.jsonl"
        with self._journal_lock:
            new_folders = () if os.path.exists(self._path(name)) else self._make_folders(name)
            journal.append(self._path(name), rows)
        return [self._path(name), *new_folders]

    def replace(self, staged: Staged) -> None:
        name = staged.receipt["output"]
        with self._faults("write"), self._draft(name, Path(staged.path)) as draft:
            rows = journal.rows_for([Staged(draft, staged.receipt)])
            sync_all(self._append_to_journal(_own_journal(), rows))
            self._put_in_place(draft, name)

    def make_durable(self, names: Iterable[str]) -> None:
        with self._faults("sync"):
            sync_all({folder for name in names for folder in self._make_folders(name)})

    def receipts(self, outputs: set[str]) -> Iterator[Receipt]:
        with self._faults("read"):
            yield from journal.true_receipts(self, self._journals(), outputs, self._hashed)

    def past_receipts(self, outputs: Collection[str]) -> Iterator[Receipt]:
        with self._faults("read"):
            for receipt, _ in journal.rows_in(self._journals()):
                if receipt["output"] in outputs:
                    yield receipt

    def remember_receipts(self) -> None:
        rows, self._hashed = self._hashed, []
        with suppress(OSError):  # it only saves time
            for start in range(0, len(rows), 1000):
                self._append_to_journal(_own_journal(), rows[start : start + 1000])

    def _journals(self) -> Sequence[str]:
        return [self._path(entry.name) for entry in self.list(_JOURNALS)]

    def tidy(self, abandoned: Callable[[str], bool], busy_outputs: Collection[str] = ()) -> None:
        with suppress(OSError):
            for entry in os.scandir(self._path(_STAGING)):
                if entry.is_dir() and abandoned(entry.name):
                    shutil.rmtree(entry.path, ignore_errors=True)


@cache
def _own_journal() -> str:
    """Name this process's journal, for rows that no consumer writes. Shared appends could mix on NFS."""
    return f"later-{secrets.token_hex(4)}"


def _parts_of(staged: Staged) -> Iterable[str]:
    """Return the paths of a staged file, or of all the files and folders in a staged folder."""
    if "files" not in staged.receipt:
        return [staged.path]
    names = [PurePath(file["name"]) for file in staged.receipt["files"]]
    return {f"{staged.path}/{part}" for name in names for part in (name, *name.parents)}
