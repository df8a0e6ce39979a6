"""What must hold after a handler returns."""

import errno
import os
import re
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from shardfleet.handler.command import CommandError
from shardfleet.handler.folder import files_in
from shardfleet.handler.wire import SEALED
from shardfleet.host import writers
from shardfleet.host.gpu.faults import gpu_fault
from shardfleet.model.checks import failed_check
from shardfleet.model.errors import CallError, Cause, PermanentError
from shardfleet.model.text import some_of

_WRITERS_PATIENCE = 5.0
_TAR_BLOCK = 512
_NUMBERED = re.compile(r"(0|[1-9]\d*)-")
_CLOSE = "Open it in a `with` block, or call close() on whatever writes it, before returning."
_collected = cache(writers.Collected)


def cause_of(error: BaseException) -> Cause:
    if isinstance(error, CallError | CommandError):
        return error.kind
    if isinstance(error, PermanentError):
        return "permanent"
    if fault := gpu_fault(error):
        return "oom" if fault == "oom" else "gpu_error"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "storage"
    return "exception"


class Output:
    """The file or folder that one call writes. Make this just before the call, and `finish` or `abandon` it after."""

    # As the last call ended. While no thread or process begins on the host, neither needs asking again.
    _newest_pid = 0
    _was_alone = False

    def __init__(self, path: str, *, is_folder: bool = False) -> None:
        self.path, self._is_folder = path, is_folder
        if is_folder:
            with suppress(OSError):  # the call then fails, and the disk is looked at
                os.mkdir(path)
        self._since = Output._newest_pid or writers.last_pid()
        _collected().watch(path)

    def abandon(self) -> None:
        _collected().release(self.path)

    def finish(self, counts: Mapping[str, float], checks: Mapping[str, tuple[float, float]]) -> None:
        """Raises CallError unless the file is whole, is its bytes' only name, and passes the checks."""
        Output._newest_pid = writers.last_pid()
        any_begun = Output._newest_pid != self._since
        Output._was_alone &= not any_begun
        try:
            if any_begun:
                _outwait(lambda: writers.told_of(self.path, self._since))
            for path in files_in(self.path) if self._is_folder else [self.path]:
                self._require_whole(path)
        finally:
            was_collected = _collected().release(self.path)
        if was_collected:
            raise CallError(
                "unclosed", "The handler never closed shard.output, so its last bytes were lost.", _CLOSE
            )
        if checks and (problem := failed_check(checks, counts)):
            raise CallError("check", f"{problem}.")

    def seal(self) -> bool:
        """Move it from under the name that the handler knows, unless nothing is running that could open it again."""
        if not Output._was_alone:
            Output._was_alone = threading.active_count() == 1 and not writers.has_children()
        if is_needed := not Output._was_alone:
            os.rename(self.path, self.path + SEALED)
        return is_needed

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
                _outwait(lambda: writers.writing_to(path, descriptor, self._since))
            if not stat.S_ISREG((found := os.fstat(descriptor)).st_mode):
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
        """What it is linked to could change or go later, or be absent on another host."""
        shutil.copyfile(link, f"{self.path}.copy")
        os.replace(f"{self.path}.copy", link)


def _not_a_file() -> CallError:
    return CallError(
        "no_output", "shard.output is not a file.", 'To keep several files, set writes = "folder".'
    )


def _outwait(writing: Callable[[], list[int]]) -> None:
    """The end of a pipeline may need a moment more."""
    if not (pids := writing()):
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


class Strays:
    """Files that calls leave beside their outputs. All calls share that folder, and each output's name begins
    with its call's number."""

    def __init__(self) -> None:
        self._running: set[int] = set()
        self._begun = 0
        self._unswept: list[str] = []  # the outputs of the earlier calls of a batch
        self._warned = False

    def begin(self, call: int) -> None:
        self._running.add(call)
        self._begun += 1

    def end(self, call: int, unswept: str | None) -> None:
        self._running.discard(call)
        if unswept:
            self._unswept.append(unswept)

    def sweep(self, output: str) -> int:
        """Remove them, and say how many there were. One with no number may be in use while another call runs."""
        folder = os.path.dirname(output)
        outputs, self._unswept = {path[len(folder) + 1 :] for path in (output, *self._unswept)}, []
        numbers = {name.partition("-")[0] for name in outputs}
        begun, was_alone = self._begun, len(self._running) == 1
        names = [name for name in os.listdir(folder) if name not in outputs and not name.endswith(SEALED)]
        is_alone = was_alone and begun == self._begun
        strays = [
            name for name in names if (owner[1] in numbers if (owner := _NUMBERED.match(name)) else is_alone)
        ]
        for name in strays:
            remove(f"{folder}/{name}")
        if strays and not self._warned:
            self._warned = True
            print(strays_notice(sorted(strays)), file=sys.stderr)
        return len(strays)


def strays_notice(names: Sequence[str]) -> str:
    return (
        f"The handler wrote {some_of(names)} beside shard.output, and only that one file is kept. "
        'To keep several, set writes = "folder". Put temporary ones in shard.scratch.'
    )


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def _near_miss(output: str) -> str:
    folder, name = os.path.split(output)
    for other in os.listdir(folder):
        if other.startswith(f"{name}."):
            suffix = os.path.splitext(other)[1]
            return f'It wrote a file ending in {suffix} instead; set suffix = "{suffix}".'
    return "Write the result to that path, even if it is empty."
