"""Process trees: finding them, measuring them, and the one way to end them.

Run as a program, it ends the tree of the owner that it is given.
"""

import hashlib
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

_OPEN_FILES = 65536
OWNER_VARIABLE = "SHARDFLEET_CONSUMER"
# RLIMIT_LOCKS, which Linux stores and never enforces. Unlike a parent, a session or an environment, a limit
# passes to every descendant and outlasts setsid and setproctitle.
_SPARE_LIMIT = 10
_KILL_PATIENCE = 10.0  # a process stuck in a driver cannot be hurried


def _mark_of(owner: str) -> int:
    return int.from_bytes(b"\1" + hashlib.sha256(owner.encode()).digest()[:7], "big")


def mark(pid: int, owner: str) -> None:
    """Mark a process and all that it starts as `owner`'s. Where that is refused, OWNER_VARIABLE serves."""
    with suppress(OSError, ValueError):
        _, hard = resource.getrlimit(_SPARE_LIMIT)
        resource.prlimit(pid, _SPARE_LIMIT, (_mark_of(owner), hard))


def _marked(owner: str) -> set[psutil.Process]:
    wanted = _mark_of(owner)
    found = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            soft, _ = resource.prlimit(pid, _SPARE_LIMIT)
            if soft == wanted:
                found.add(psutil.Process(pid))
    return found


def _with_descendants(pid: int) -> set[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return {root, *root.children(recursive=True)}
    return set()


def _owned(owner: str) -> set[psutil.Process]:
    found = _marked(owner)
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process not in found and process.environ().get(OWNER_VARIABLE) == owner:
                found |= _with_descendants(process.pid)
    return found


def is_alive(process: psutil.Process) -> bool:
    try:
        # A dying process shows as a zombie while its other threads still hold its ports and its card.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return is_alive(psutil.Process(pid))
    return False


def tree_of(root: int, owner: str) -> set[psutil.Process]:
    """Return the owner's processes, or else `root` and its descendants. This scans every process of the host."""
    return _marked(owner) or _with_descendants(root)


def memory_of(tree: set[psutil.Process]) -> int:
    """Return the tree's resident bytes. Pages that its processes share, as forked workers do, count once."""
    total = 0
    for process in filter(psutil.Process.is_running, tree):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss if len(tree) > 1 else process.memory_info().rss
    return total


def end_tree(
    root: int | None = None, *, owner: str | None = None, patience: float = 0, ask: int = signal.SIGTERM
) -> None:
    """Return once `root`, its descendants and all of `owner`'s are gone. With `patience`, ask `root` first."""
    tree = _with_descendants(root) if root else set()
    leader = next((process for process in tree if process.pid == root), None)
    if leader and patience:
        with suppress(psutil.Error):
            leader.send_signal(ask)
            leader.resume()
        wait_until(lambda: not is_alive(leader), patience)

    def nothing_left_to_kill() -> bool:
        if owner:
            tree.update(_owned(owner))  # each time, since one may have forked meanwhile
        living = [process for process in tree if process.pid != os.getpid() and is_alive(process)]
        for process in living:
            with suppress(psutil.Error):
                process.kill()
        return not living

    wait_until(nothing_left_to_kill, _KILL_PATIENCE)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    pause = 0.001
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(1.3 * pause, 0.01)
    return True


def raise_file_limit() -> None:
    """Raise the limit on open files, which on many systems allows only 1,024 connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def ending_of(code: int | None) -> str:
    """Say how a process ended, given its return code."""
    if code is None:
        return "closed its connection"
    if code >= 0:
        return f"exited with status {code}"
    name = next((number.name for number in signal.Signals if number == -code), f"signal {-code}")
    hint = " (often the kernel, when memory runs out)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


if __name__ == "__main__":
    end_tree(owner=sys.argv[1])
