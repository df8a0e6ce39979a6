"""Private files and file locks. The kernel drops a lock when its holder dies, so none goes stale."""

import errno
import fcntl
import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from typing_extensions import Self

from shardfleet.host.machine import is_on_network_disk

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)  # the last is the kernel's own ENOTSUPP
_LOCAL_DISKS = ("/tmp", "/var/tmp", "/dev/shm")  # not TMPDIR, which differs between one user's commands


def local_stand_in_for(folder: Path) -> Path | None:
    """Return a private folder on this host's own disk, to use in place of `folder`."""
    for disk in map(Path, _LOCAL_DISKS):
        own = disk / f"shardfleet-{os.getuid()}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]}"
        with suppress(OSError):
            if not is_on_network_disk(disk):
                own.mkdir(mode=0o700, exist_ok=True)
                found = own.lstat()
                if found.st_uid == os.getuid() and not found.st_mode & 0o077:
                    return own
    return None


def refuses_locks(folder: Path) -> bool:
    """Whether the folder's file system refuses locks, as Cray's DVS and some Lustre and NFS mounts do."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in _NO_LOCKS
    return False


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step with one that only its owner can read."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
    os.replace(temporary, path)


class FileLock:
    """An open lock file. Closing it releases whatever it holds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def fileno(self) -> int:
        """A child that is given this holds the lock too."""
        return self._descriptor

    def acquire(self, *, shared: bool = False) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)

    def try_acquire(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def was_deleted(self) -> bool:
        try:
            return not os.path.samestat(os.fstat(self._descriptor), self.path.stat())
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

    def close(self) -> None:
        if self._descriptor >= 0:
            with suppress(OSError):
                self.release()  # closing is not enough while a forked child has the file open
            os.close(self._descriptor)
            self._descriptor = -1
