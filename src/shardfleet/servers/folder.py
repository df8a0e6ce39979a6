"""The files through which commands and the keeper share one host's local servers."""

import json
import re
import socket
from dataclasses import astuple, dataclass
from pathlib import Path

from typing_extensions import Self

from shardfleet.servers.files import FileLock, write_private
from shardfleet.servers.launch import DATA, LOG
from shardfleet.servers.process import ProcessId, ServerProcess
from shardfleet.servers.state import State

CERTIFICATES = "tls"


@dataclass(frozen=True)
class Slot:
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
        """Exists, with the reason in it, while the server cannot be started."""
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
        self.keeper = Slot("keeper", path / "keeper")
        self.rabbit = Slot("RabbitMQ", path / "rabbitmq")
        self.redis = Slot("Redis", path / "redis")
        self.epmd = Slot("epmd", path / "epmd")
        self.servers = (self.rabbit, self.redis, self.epmd)

    @classmethod
    def in_home(cls, home: Path) -> Self:
        host = re.sub(r"[^A-Za-z0-9.-]", "_", socket.gethostname())
        return cls(home / "servers" / f"host-{host}")

    def control_lock(self) -> FileLock:
        return FileLock(self.path / "control.lock")

    def users_lock(self) -> FileLock:
        return FileLock(self.path / "users.lock")

    def has_users(self) -> bool:
        with self.users_lock() as lock:
            return not lock.try_acquire()

    def anything_runs(self) -> bool:
        return any(slot.running() for slot in (self.keeper, *self.servers))

    def is_pinned(self) -> bool:
        state = self.read_state()
        return state is not None and state.pinned

    def read_state(self) -> State | None:
        try:
            return State.parse((self.path / "state.json").read_text(errors="replace"))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None

    def write_state(self, state: State) -> None:
        write_private(self.path / "state.json", state.dump())
