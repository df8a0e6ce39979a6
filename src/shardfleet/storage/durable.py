"""The system calls that make a file durable and give it a name that nobody else has."""

import ctypes
import errno
import os
import shutil
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

_SYNC_THREADS = 8
_pool = ThreadPoolExecutor(_SYNC_THREADS, thread_name_prefix="fsync")
_AT_FDCWD = -100
_RENAME_NOREPLACE = 1


class NoAtomicCommitError(OSError):
    pass


def sync(path: str) -> None:
    """fsync a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems have no fsync for folders, and make names durable by themselves.
        if error.errno != errno.EINVAL or not os.path.isdir(path):
            raise
    finally:
        os.close(descriptor)


def sync_all(paths: Collection[str]) -> None:
    """fsync several at once, so that the file system can serve them with one journal write."""
    if len(paths) <= 2:
        _sync_each(paths)
        return
    ordered = list(paths)
    shares = [ordered[start::_SYNC_THREADS] for start in range(min(_SYNC_THREADS, len(ordered)))]
    list(_pool.map(_sync_each, shares))


def _sync_each(paths: Collection[str]) -> None:
    for path in paths:
        sync(path)


def link_once(source: str, target: str) -> bool:
    """Give `source` the name `target` too, unless another file has it. Safe to repeat."""
    try:
        os.link(source, target)
    except FileExistsError:
        # It may be our own: NFS repeats a call whose reply was lost, and we repeat a commit after a fault.
        return os.path.samefile(source, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        return _rename_copy_once(source, target)
    return True


def rename_once(folder: str, target: str) -> bool:
    """Move a folder to a name, unless a file or a folder with something in it has that name."""
    try:
        os.rename(folder, target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise
        return False
    return True


def _rename_copy_once(source: str, target: str) -> bool:
    """Do what `link_once` does on a file system with no hard links, by renaming a copy."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None:
        raise NoAtomicCommitError(errno.ENOTSUP, "the file system has no hard links", target)
    copy = f"{source}.copy"
    shutil.copyfile(source, copy)
    sync(copy)
    if rename(_AT_FDCWD, os.fsencode(copy), _AT_FDCWD, os.fsencode(target), _RENAME_NOREPLACE) == 0:
        return True
    code = ctypes.get_errno()
    os.unlink(copy)
    if code == errno.EEXIST:
        return False
    if code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM):
        raise OSError(code, os.strerror(code), target)
    raise NoAtomicCommitError(
        code, f"it has neither hard links nor a safe rename ({os.strerror(code)})", target
    )
