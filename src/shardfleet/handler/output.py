"""Checking that what a call wrote is whole, and that nothing can still change it."""

import os
import shutil
import stat
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache

from shardfleet.handler.folder import files_in
from shardfleet.handler.wire import SEALED
from shardfleet.host import writers
from shardfleet.spec.checks import failed_check
from shardfleet.spec.errors import CallError

_WRITERS_PATIENCE = 5.0
_TAR_BLOCK = 512
_CLOSE = "Open it in a `with` block, or call close() on whatever writes it, before returning."
_collected = cache(writers.Collected)


class OutputGuard:
    """The file or folder that one call writes. Make this just before the call, and `finish` or `abandon` it after."""

    # As the last call ended. While no thread or process begins on the host, neither needs asking again.
    _newest_pid = 0
    _was_alone = False

    def __init__(self, path: str, *, is_folder: bool = False) -> None:
        self.path = path
        self._is_folder = is_folder
        if is_folder:
            with suppress(OSError):  # the call then fails, and the disk is looked at
                os.mkdir(path)
        self._since = OutputGuard._newest_pid or writers.last_pid()
        _collected().watch(path)

    def abandon(self) -> None:
        _collected().release(self.path)

    def finish(self, counts: Mapping[str, float], checks: Mapping[str, tuple[float, float]]) -> None:
        """Raises CallError unless the file is whole, is its bytes' only name, and passes the checks."""
        OutputGuard._newest_pid = writers.last_pid()
        any_begun = OutputGuard._newest_pid != self._since
        if any_begun:
            OutputGuard._was_alone = False
        try:
            if any_begun:
                _await_writers(lambda: writers.told_of(self.path, self._since))
            paths = files_in(self.path) if self._is_folder else [self.path]
            for path in paths:
                self._require_whole(path)
        finally:
            was_collected = _collected().release(self.path)
        if was_collected:
            raise CallError(
                "unclosed", "The handler never closed shard.output, so its last bytes were lost.", _CLOSE
            )
        if problem := failed_check(checks, counts):
            raise CallError("check", f"{problem}.")

    def seal(self) -> bool:
        """Move it from under the name that the handler knows, unless nothing is running that could open it again."""
        if not OutputGuard._was_alone:
            OutputGuard._was_alone = threading.active_count() == 1 and not writers.has_children()
        if OutputGuard._was_alone:
            return False
        os.rename(self.path, self.path + SEALED)
        return True

    def _require_whole(self, path: str) -> None:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except FileNotFoundError:
            raise CallError(
                "no_output", "The handler returned without writing shard.output.", _near_miss(path)
            ) from None
        except OSError:
            if not os.path.islink(path):
                raise
            if not os.path.isfile(path):
                raise _not_a_file() from None
            self._unshare(path)
            return self._require_whole(path)
        try:
            if writers.writing_to(path, descriptor, self._since):
                _await_writers(lambda: writers.writing_to(path, descriptor, self._since))
            found = os.fstat(descriptor)
            if not stat.S_ISREG(found.st_mode):
                raise _not_a_file()
            if _is_unfinished_tar(descriptor, found.st_size):
                name = f"shard.output{path.removeprefix(self.path)}"
                raise CallError("unclosed", f"{name} is a tar archive that was never closed.", _CLOSE)
        finally:
            os.close(descriptor)
        if found.st_nlink > 1:
            self._unshare(path)
        return None

    def _unshare(self, link: str) -> None:
        """Replace a link by a copy. What it leads to could change later, or be absent on another host."""
        shutil.copyfile(link, f"{self.path}.copy")
        os.replace(f"{self.path}.copy", link)


def _not_a_file() -> CallError:
    return CallError(
        "no_output", "shard.output is not a file.", 'To keep several files, set writes = "folder".'
    )


def _await_writers(writing: Callable[[], list[int]]) -> None:
    """Wait a moment for other processes to stop writing, as the end of a shell pipeline may need."""
    pids = writing()
    if not pids:
        return
    if os.getpid() in pids:
        raise CallError("unclosed", "The handler returned with shard.output still open for writing.", _CLOSE)
    from shardfleet.host.processes import wait_until

    if not wait_until(lambda: not writing(), _WRITERS_PATIENCE):
        raise CallError(
            "unclosed",
            f"The handler returned while a process ({writers.name_of(pids[0])}) could still write shard.output.",
            "Wait for that process before returning. Start long-lived workers before opening the file.",
        )


def _is_unfinished_tar(descriptor: int, size: int) -> bool:
    """A tar that is dropped unclosed is flushed, but lacks the empty blocks that end it."""
    if not size or size % _TAR_BLOCK or os.pread(descriptor, 5, 257) != b"ustar":
        return False
    return any(os.pread(descriptor, 2 * _TAR_BLOCK, max(size - 2 * _TAR_BLOCK, 0)))


def _near_miss(output: str) -> str:
    folder, name = os.path.split(output)
    for other in os.listdir(folder):
        if other.startswith(f"{name}."):
            suffix = os.path.splitext(other)[1]
            return f'It wrote a file ending in {suffix} instead; set suffix = "{suffix}".'
    return "Write the result to that path, even if it is empty."
