"""Starting and stopping one server process."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from typing_extensions import Self

from shardfleet.host.processes import end_tree, is_alive, raise_file_limit, wait_until
from shardfleet.text.display import printable
from shardfleet.text.passwords import without_passwords

_LOG_LIMIT = 10 * 1024 * 1024


@dataclass(frozen=True)
class ServerCommand:
    """How to run a server. It inherits none of the caller's variables, which may hold secrets."""

    argv: Sequence[str]
    env: Mapping[str, str]
    folder: Path
    log: Path


@dataclass(frozen=True)
class ProcessId:
    """A process, told apart from any later one that is given the same pid."""

    pid: int
    born: float

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(pid, _birth(psutil.Process(pid)))

    def find(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(_birth(process) - self.born) < 0.005 and is_alive(process):
                return process
        return None


class ServerProcess:
    """A server that this process started, or adopted from one that died."""

    def __init__(self, identity: ProcessId, child: subprocess.Popen[bytes] | None = None) -> None:
        self.identity = identity
        self._child = child

    @classmethod
    def start(cls, launch: ServerCommand) -> Self:
        raise_file_limit()
        with suppress(FileNotFoundError):
            if launch.log.stat().st_size > _LOG_LIMIT:
                launch.log.replace(launch.log.with_suffix(".old"))
        with launch.log.open("ab") as log:
            child = subprocess.Popen(
                launch.argv,
                env=launch.env,
                cwd=launch.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return cls(ProcessId.of(child.pid), child)

    def is_running(self) -> bool:
        return self._child.poll() is None if self._child else self.identity.find() is not None

    def send(self, signum: int) -> None:
        if process := self.identity.find():
            with suppress(psutil.Error):
                process.send_signal(signum)

    def kill_alone(self) -> None:
        """Leave its children running."""
        if process := self.identity.find():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not self.is_running(), 10)

    def stop(self, signum: int = signal.SIGTERM, patience: float = 20.0) -> None:
        """Return once the server and its helper processes are gone, killing any that outstay `patience`."""
        if process := self.identity.find():
            end_tree(process.pid, patience=patience, ask=signum)
        self.is_running()  # reaps our child


def log_tail(log: Path, lines: int = 20) -> str:
    try:
        with log.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 16384))
            text = file.read().decode(errors="replace")
    except OSError:
        text = ""
    kept = [line[:300] for line in printable(text).splitlines() if line.strip()]
    if not kept:
        return f"{log} is empty."
    return without_passwords("\n".join([f"The end of {log}:", *kept[-lines:]]))


def _birth(process: psutil.Process) -> float:
    # Linux counts from boot, so only the difference stays the same when the clock is set.
    return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)
