"""What an exception from the user's code means, and the part of its traceback that is theirs."""

import errno
import importlib
import importlib.util
import os
import traceback

from shardfleet.host.gpu.faults import gpu_fault
from shardfleet.spec.errors import CallError, Cause, PermanentError
from shardfleet.text.redaction import redact
from shardfleet.usercode.command import CommandError

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def users_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not ours or the import system's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(
        (_OUR_FOLDER, "<frozen", *importlib.__path__)
    ):
        frames = frames.tb_next
    return redact("".join(traceback.format_exception(type(error), error, frames)).rstrip())


def is_raised_by_us(error: BaseException) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code.co_filename.startswith(_OUR_FOLDER)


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
