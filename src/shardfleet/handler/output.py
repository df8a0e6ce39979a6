"""What must hold after a handler returns."""

import errno
import os
import shutil
import stat
from collections.abc import Mapping

from shardfleet.handler.command import CommandError
from shardfleet.host.gpu.faults import gpu_fault
from shardfleet.model.checks import failed_check
from shardfleet.model.errors import ExitStatus, PermanentError, ShardfleetError


class CallError(ShardfleetError):
    """A failed call, in our own words. `kind` is its `Cause`."""

    exit_status = ExitStatus.FAILED

    def __init__(self, kind: str, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.kind = kind


def cause_of(error: BaseException) -> str:
    if isinstance(error, CallError | CommandError):
        return error.kind
    if isinstance(error, PermanentError):
        return "permanent"
    if fault := gpu_fault(error):
        return "oom" if fault == "oom" else "gpu_error"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "storage"
    return "exception"


def require_output(
    output: str, counts: Mapping[str, float], checks: Mapping[str, tuple[float, float]]
) -> None:
    try:
        mode = os.lstat(output).st_mode
    except FileNotFoundError:
        raise CallError(
            "no_output", "The handler returned without writing shard.output.", _near_miss(output)
        ) from None
    if stat.S_ISLNK(mode) and os.path.isfile(output):
        # A link could dangle later, or on another host.
        source = os.path.realpath(output)
        os.unlink(output)
        shutil.copyfile(source, output)
    elif not stat.S_ISREG(mode):
        raise CallError("no_output", "shard.output is not a file.", "Pack several files into a tar or zip.")
    if problem := failed_check(checks, counts):
        raise CallError("check", f"{problem}.")


def _near_miss(output: str) -> str:
    folder, name = os.path.split(output)
    for other in os.listdir(folder):
        if other.startswith(f"{name}."):
            suffix = os.path.splitext(other)[1]
            return f'It wrote a file ending in {suffix} instead; set suffix = "{suffix}".'
    return "Write the result to that path, even if it is empty."
