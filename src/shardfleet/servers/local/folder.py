"""The files through which commands and the keeper share one host's local servers."""

import json
import os
import re
import secrets
import shutil
import socket
import time
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from typing_extensions import Self

from shardfleet.host.files import FileLock, local_stand_in_for, write_private
from shardfleet.host.machine import is_on_network_disk
from shardfleet.host.scheduler import job_id
from shardfleet.servers.local.commands import DATA, LOG
from shardfleet.servers.local.process import ProcessId, ServerProcess
from shardfleet.servers.local.state import ServerState

CERTIFICATES = "tls"
_TEMPORARY_MARK = "+"  # in no host's name
_KEPT_FOR = 3600.0


@dataclass(frozen=True)
class ProcessFolder:
    """The folder of one process: a server, or the keeper."""

    title: str
    path: Path

    @property
    def log(self) -> Path:
        return self.path / LOG

    @property
    def data(self) -> Path:
        return self.path / DATA

    @property
    def failure(self) -> Path:
        """The file that holds the reason, while the server cannot be started."""
        return self.path / "failure.txt"

    def record(self, identity: ProcessId) -> None:
        write_private(self.path / "process.json", json.dumps(astuple(identity)))

    def running(self) -> ServerProcess | None:
        try:
            process = ServerProcess(ProcessId(*json.loads((self.path / "process.json").read_text())))
            return process if process.is_running() else None
        except (OSError, ValueError, TypeError):
            return None


class HostFolder:
    """Joining, starting and stopping happen under the control lock. Each user shares the users lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.keeper = ProcessFolder("keeper", path / "keeper")
        self.rabbit = ProcessFolder("RabbitMQ", path / "rabbitmq")
        self.redis = ProcessFolder("Redis", path / "redis")
        self.epmd = ProcessFolder("epmd", path / "epmd")
        self.tls_proxy = ProcessFolder("TLS proxy for Redis", path / "tls-proxy")
        self.servers = (self.rabbit, self.tls_proxy, self.redis, self.epmd)

    @classmethod
    def in_home(cls, home: Path) -> Self:
        """Choose the folder to use. A scheduler's job gets its own, since its end kills all that it started."""
        of_host = cls(_place(home, ""))
        job = job_id(os.environ)
        if job and not (of_host.is_pinned() and of_host.keeper.running()):
            return cls(_place(home, f"{_TEMPORARY_MARK}job-{job}"))
        return of_host

    @classmethod
    def for_sharing(cls, home: Path, servers: str) -> Self:
        return cls(_place(home, f"{_TEMPORARY_MARK}shared-{servers}"))

    def identity(self) -> str:
        """Return the id of these servers in a run's host record. Call it under the control lock."""
        file = self.path / "identity"
        if not file.exists():
            write_private(file, secrets.token_hex(8))
        return file.read_text()

    def sweep_neighbours(self) -> None:
        """Remove what this host's earlier jobs left behind."""
        for path in self.path.parent.glob(f"{_name('')}{_TEMPORARY_MARK}*"):
            other = HostFolder(path)
            with suppress(OSError):
                is_old = time.time() - path.stat().st_mtime > _KEPT_FOR
                if is_old and path != self.path and not (other.anything_runs() or other.has_users()):
                    shutil.rmtree(path)

    def control_lock(self) -> FileLock:
        return FileLock(self.path / "control.lock")

    def users_lock(self) -> FileLock:
        return FileLock(self.path / "users.lock")

    def has_users(self) -> bool:
        with self.users_lock() as lock:
            return not lock.try_acquire()

    def anything_runs(self) -> bool:
        return any(process_folder.running() for process_folder in (self.keeper, *self.servers))

    def is_pinned(self) -> bool:
        state = self.read_state()
        return state is not None and state.pinned

    def read_state(self) -> ServerState | None:
        try:
            return ServerState.parse((self.path / "state.json").read_text(errors="replace"))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None

    def write_state(self, state: ServerState) -> None:
        write_private(self.path / "state.json", state.dump())


def _name(suffix: str) -> str:
    host = re.sub(r"[^A-Za-z0-9.-]", "_", socket.gethostname())
    return f"host-{host}" + re.sub(r"[^A-Za-z0-9.+-]", "_", suffix)[:80]


def _place(home: Path, suffix: str) -> Path:
    """Choose a folder in the home, or a local one if the home is on a network disk, whose locks are unreliable."""
    usual = home / "servers" / _name(suffix)
    if os.path.exists(usual / "state.json") or not is_on_network_disk(home):
        return usual
    local = local_stand_in_for(home)
    return local / _name(suffix) if local else usual
