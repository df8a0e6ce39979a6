"""Who could still write to a file. The usual answer, nobody, takes a few system calls."""

import fcntl
import gc
import os
import signal
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

_WORTH_A_LISTING = 256  # new process ids


@cache
def _load_average() -> int:
    return os.open("/proc/loadavg", os.O_RDONLY)


def last_pid() -> int:
    """The newest process id on this host."""
    return int(os.pread(_load_average(), 128, 0).rpartition(b" ")[2])


def _begun_since(pid: int) -> Iterable[int]:
    newest = last_pid()
    if 0 <= newest - pid <= _WORTH_A_LISTING:
        return range(pid + 1, newest + 1)
    pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    if newest < pid:  # the ids have wrapped around, so any process may be new
        return pids
    return [one for one in pids if one > pid]


def told_of(path: str, since: int) -> list[int]:
    """Return the processes newer than `since` that have the path as an argument, and so may yet open it."""
    found = []
    for pid in _begun_since(since):
        with suppress(OSError):
            if os.fsencode(path) in Path(f"/proc/{pid}/cmdline").read_bytes():
                found.append(pid)
    return found


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def writing_to(path: str, descriptor: int, since: int) -> list[int]:
    """Return the pids that have the file open for writing, among us, our descendants and any after `since`."""
    if _has_no_writer(descriptor):
        return []
    pids = {os.getpid(), *_begun_since(since)}
    if has_children():  # or else spare the search of every process
        import psutil  # which would add a third to a handler process's start

        pids |= {child.pid for child in psutil.Process().children(recursive=True)}
    return [pid for pid in pids if _holds(pid, os.fstat(descriptor), os.path.realpath(path))]


def name_of(pid: int) -> str:
    with suppress(OSError):
        name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
        return f"{name}, pid {pid}"
    return f"pid {pid}"


def _has_no_writer(descriptor: int) -> bool:
    """Try a read lease, which Linux grants only if nobody writes. NFS and sandboxes always refuse one."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the default, SIGIO, would end us
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)  # a fork may be sharing the descriptor
    except OSError:
        return False
    return True


def _holds(pid: int, file: os.stat_result, real_path: str) -> bool:
    with suppress(OSError):
        for entry in list(os.scandir(f"/proc/{pid}/fd")):
            with suppress(OSError):  # the link's own mode is that of the descriptor
                if os.lstat(entry).st_mode & 0o200 and os.path.samestat(entry.stat(), file):
                    return True
        mappings = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
        return any(line.endswith(os.fsencode(real_path)) and b" rw-s " in line for line in mappings)
    return False


class Collected:
    """Files that the garbage collector has closed. It closes them in any order, so buffered bytes are lost.

    Python's only word of that is a ResourceWarning. This listens as the pattern of a filter that never matches.
    """

    def __init__(self) -> None:
        self._warnings: dict[str, list[str]] = {}
        self._collecting = False
        self._filter = ("ignore", self, ResourceWarning, None, 0)
        gc.callbacks.append(self._note_phase)

    def _note_phase(self, phase: str, _: object) -> None:
        self._collecting = phase == "start"

    def match(self, warning: str) -> None:
        if self._collecting:
            for path, heard in list(self._warnings.items()):
                # Without the closing quote it also matches a file in that folder.
                if f"name={path!r}"[:-1] in warning:
                    heard.append(warning)

    def watch(self, path: str) -> None:
        self._warnings[path] = []
        filters: list[object] = warnings.filters  # type: ignore[assignment]
        if not filters or filters[0] is not self._filter:
            filters[:] = [self._filter, *(other for other in filters if other is not self._filter)]

    def release(self, path: str) -> bool:
        """Whether the file was collected since `watch`."""
        return bool(self._warnings.pop(path, None))
