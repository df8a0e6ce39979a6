"""Private files and file locks. The kernel drops a lock when its holder dies, so none goes stale."""

import errno
import fcntl
import os
import tempfile
from pathlib import Path

from typing_extensions import Self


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
            self.release()  # closing is not enough while a forked child has the file open
            os.close(self._descriptor)
            self._descriptor = -1
