"""Running uv, which locks and installs dependencies."""

import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Collection
from pathlib import Path

from shardfleet.host.processes import end_tree
from shardfleet.spec.errors import HostError, UnreachableError, UsageError
from shardfleet.text.redaction import fit_for_a_log
from shardfleet.text.units import show_duration

_TIMEOUT = 3600.0
_LAST_LINES = 30
_MAY_PASS = re.compile(r"Failed to fetch|error sending request|Request failed after|No space left")


class DependencyError(UsageError):
    """The dependencies themselves are at fault."""


def run_uv(
    *words: str | Path, failure: str, cancelled: threading.Event | None = None, locks: Collection[int] = ()
) -> None:
    """`failure` begins the error. uv holds the file descriptors in `locks`, since it may outlive this process."""
    cancelled = cancelled or threading.Event()
    deadline = time.monotonic() + _TIMEOUT
    # In an empty folder, so that no project's settings apply.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as said:
        process = subprocess.Popen(
            [_program(), "--quiet", "--no-python-downloads", *words],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=said,
            pass_fds=locks,
        )
        try:
            while process.poll() is None:
                if cancelled.wait(0.02) or time.monotonic() > deadline:
                    raise UnreachableError(
                        f"{failure}: uv was stopped, or took over {show_duration(_TIMEOUT)}."
                    )
        finally:
            if process.poll() is None:
                end_tree(process.pid)
                process.wait()
        said.seek(0)
        text = fit_for_a_log("".join(said.readlines()[-_LAST_LINES:])).strip()
    if process.returncode < 0 or (process.returncode and _MAY_PASS.search(text)):
        raise UnreachableError(
            f"{failure}:\n{text}", "Check the disk, and the index that UV_DEFAULT_INDEX names."
        )
    if process.returncode:
        raise DependencyError(
            f"{failure}:\n{text}",
            "Correct `dependencies`, or the handler's header. Both must suit shardfleet's own.",
        )


def _program() -> str:
    try:
        from uv import find_uv_bin
    except ImportError:
        raise HostError(
            "The run has dependencies, and uv is not installed here.", "pip install 'shardfleet[pool]'"
        ) from None
    return find_uv_bin()
