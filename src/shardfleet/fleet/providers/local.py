"""Processes on this machine that stand in for rented ones, to rehearse a fleet for free."""

import os
import subprocess
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import BaseModel

from shardfleet.fleet import labels
from shardfleet.fleet.providers.base import (
    Launch,
    Machine,
    MachineState,
    Offer,
    Provider,
    ProviderError,
    RejectedError,
)
from shardfleet.host.processes import end_tree, is_alive

# What an image would bring, and so what `env` need not name.
_INHERITED = ("PATH", "HOME", "LANG", "TMPDIR", "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")
_STOP_SECONDS = 3.0


class _LocalMachineRecord(BaseModel):
    pid: int
    born: float  # with the pid, this names one process for ever
    output: str | None


class Local(Provider):
    """A machine is a detached process with a record and a log in `folder`. Its id is its label."""

    name = "local"

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def offers(self) -> Sequence[Offer]:
        return [Offer("local", place="this machine")]

    def create(self, offer: Offer, label: str, launch: Launch) -> str:
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._start(label, launch.command, {**inherited, **launch.env})
        return label

    def _start(self, label: str, command: Sequence[str], env: Mapping[str, str]) -> None:
        process = None
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (self._folder / f"{label}.log").open("ab") as log:
                process = subprocess.Popen(
                    command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
            born = psutil.Process(process.pid).create_time()
            draft = self._folder / f"{label}.draft"
            draft.write_text(
                _LocalMachineRecord(
                    pid=process.pid, born=born, output=env.get(labels.OUTPUT)
                ).model_dump_json()
            )
            draft.replace(self._folder / f"{label}.json")
        except (OSError, psutil.Error) as error:
            if process:
                end_tree(process.pid)
            raise RejectedError(f"Cannot start a local machine: {error}.") from None
        finally:
            if process:
                threading.Thread(target=process.wait, daemon=True).start()

    def list(self, expected: Collection[str] = ()) -> Sequence[Machine]:
        try:
            names = sorted(os.listdir(self._folder)) if self._folder.exists() else []
        except OSError as error:
            raise ProviderError(f"Cannot list {self._folder}: {error.strerror}.") from None
        machines = []
        for name in names:
            label = name.removesuffix(".json")
            if not name.endswith(".json") or not labels.run_of(label):
                continue
            if record := self._record(label):
                state: MachineState = "running" if _process_of(record) else "stopped"
                machines.append(Machine(label, label, state, started_at=record.born, output=record.output))
        return machines

    def restart(self, machine_id: str) -> None:
        record = self._record(machine_id)
        try:
            process = _process_of(record) if record else None
            if process is None:
                raise ProviderError(f"The local machine {machine_id} is not running.")
            # Read back from the process, since secrets are not kept on disk.
            command, env = process.cmdline(), process.environ()
        except psutil.Error as error:
            raise ProviderError(f"Cannot restart the local machine {machine_id}: {error}.") from None
        end_tree(process.pid, patience=_STOP_SECONDS)
        self._start(machine_id, command, env)

    def destroy(self, machine_id: str) -> None:
        record = self._record(machine_id)
        process = _process_of(record) if record else None
        if record and process:
            end_tree(process.pid, patience=_STOP_SECONDS)
            if _process_of(record):
                raise ProviderError(f"Process {record.pid} outlived a SIGKILL.")
        for suffix in (".json", ".log"):
            (self._folder / f"{machine_id}{suffix}").unlink(missing_ok=True)

    def _record(self, label: str) -> _LocalMachineRecord | None:
        path = self._folder / f"{label}.json"
        try:
            return _LocalMachineRecord.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError):
            raise ProviderError(f"Cannot read {path}.", "End its process, if any, and delete it.") from None


def _process_of(record: _LocalMachineRecord) -> psutil.Process | None:
    return living_process(record.pid, record.born)


def living_process(pid: int, born: float) -> psutil.Process | None:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        # Start times are compared loosely, since the boot time that they rest on drifts.
        if abs(process.create_time() - born) < 2 and is_alive(process):
            return process
    return None
