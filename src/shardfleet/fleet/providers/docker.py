"""Containers on a Docker engine: as a fleet's machines, and as consumers that the monitor may restart."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from shardfleet.fleet import labels
from shardfleet.fleet.addresses import is_loopback
from shardfleet.fleet.providers.base import (
    Launch,
    Machine,
    Offer,
    Provider,
    ProviderError,
    RejectedError,
    UnsureCreateError,
)
from shardfleet.spec.errors import UsageError
from shardfleet.spec.fleet_keys import FleetKeys
from shardfleet.text.display import one_line
from shardfleet.text.redaction import redact

_MACHINE_LABEL = "shardfleet.machine"
_OUTPUT_LABEL = "shardfleet.output"
_STOP_SECONDS = 2
_STATES: dict[str, Literal["booting", "running"]] = {
    "created": "booting",
    "restarting": "booting",
    "running": "running",
    "paused": "running",
}


class Docker(Provider):
    name = "docker"

    def __init__(self, fleet: FleetKeys | None = None, needs_gpu: bool = False) -> None:
        self._fleet = fleet
        self._needs_gpu = needs_gpu
        self._engine = _connect()

    def offers(self) -> Sequence[Offer]:
        assert self._fleet is not None
        with _faults(absent_ok=True):
            self._engine.inspect_image(self._fleet.image)
            return [Offer("docker", place="this Docker engine")]
        raise RejectedError(
            f"The Docker engine has no image {self._fleet.image}.", "Build or pull it, then run this again."
        )

    def create(self, offer: Offer, label: str, launch: Launch) -> str:
        assert self._fleet is not None
        try:
            with _faults(launch.env):
                container = self._engine.create_container(
                    self._fleet.image,
                    name=label,
                    entrypoint=launch.command[:1],
                    command=launch.command[1:],
                    environment={"HOME": "/tmp", "USER": "shardfleet", **launch.env},
                    labels={_MACHINE_LABEL: label, _OUTPUT_LABEL: launch.env.get(labels.OUTPUT, "")},
                    user=f"{os.getuid()}:{os.getgid()}",  # so that local outputs are the user's own
                    host_config=self._host_config(self._fleet, launch),
                )["Id"]
                self._engine.start(container)
        except RejectedError:
            self.destroy(label)  # made, perhaps, but never started
            raise
        except ProviderError as error:
            raise UnsureCreateError(error.cause) from None
        return str(container)[:12]

    def _host_config(self, fleet: FleetKeys, launch: Launch) -> Any:
        on_loopback = any(name.endswith("_URL") and is_loopback(url) for name, url in launch.env.items())
        default_network = "host" if on_loopback else "bridge"
        shared = dict.fromkeys(launch.reads, True) | dict.fromkeys(launch.writes, False)
        with_gpus = self._needs_gpu or "nvidia" in (self._engine.info().get("Runtimes") or ())
        return self._engine.create_host_config(
            init=True,
            auto_remove=True,
            shm_size="1g",  # data loaders pass batches through it
            network_mode=fleet.network or default_network,
            binds=[*fleet.volumes],
            mounts=[
                {"Type": "bind", "Source": folder, "Target": folder, "ReadOnly": read_only}
                for folder, read_only in shared.items()
            ],
            # Each container sees every card, and the consumers divide them through the ledger.
            device_requests=[{"Count": -1, "Capabilities": [["gpu"]]}] if with_gpus else None,
        )

    def list(self, expected: Collection[str] = ()) -> Sequence[Machine]:
        with _faults():
            rows = self._engine.containers(all=True, filters={"label": _MACHINE_LABEL})
        return [
            Machine(
                id=row["Id"][:12],
                label=row["Labels"][_MACHINE_LABEL],
                state=_STATES.get(row["State"], "stopped"),
                started_at=row["Created"],
                output=row["Labels"].get(_OUTPUT_LABEL) or None,
                detail=row["Status"],
            )
            for row in rows
            if labels.run_of(row["Labels"][_MACHINE_LABEL])
        ]

    def restart(self, machine_id: str) -> None:
        with _faults():
            self._engine.restart(machine_id, timeout=_STOP_SECONDS)

    def destroy(self, machine_id: str) -> None:
        with _faults(absent_ok=True):
            self._engine.stop(machine_id, timeout=_STOP_SECONDS)  # lets its consumers hand their shards back
        with _faults(absent_ok=True, conflict_ok=True):
            self._engine.remove_container(machine_id, force=True, v=True)


class ContainerRestarter:
    """Restarts consumers' containers, and only those that carry `stack_label` ("key" or "key=value")."""

    def __init__(self, stack_label: str) -> None:
        if not re.fullmatch(r"[^\s=]+(=.+)?", stack_label):
            raise UsageError(
                f"`{one_line(stack_label)}` is not a Docker label.",
                "Write it like com.docker.compose.project=shardfleet.",
            )
        self._stack_label = stack_label
        self._engine = _connect()

    def restart(self, host: str) -> bool:
        """Restart the one live container with this id or host name. False if the stack has no such one."""
        with _faults():
            # Stopped containers are left out: someone scaled them down or stopped them on purpose.
            rows = self._engine.containers(filters={"label": self._stack_label})
        matches = [row["Id"] for row in rows if self._answers_to(row["Id"], host)]
        if len(matches) != 1:
            return False
        with _faults(absent_ok=True):
            self._engine.restart(matches[0], timeout=_STOP_SECONDS)
            return True
        return False

    def _answers_to(self, container: str, host: str) -> bool:
        if len(host) >= 12 and container.startswith(host):
            return True
        with _faults(absent_ok=True):
            found = self._engine.inspect_container(container)
            # On the host's network a container takes the host's name, which consumers outside it have too.
            return bool(found["Config"]["Hostname"] == host and found["HostConfig"]["NetworkMode"] != "host")
        return False


def _connect() -> Any:
    try:
        import docker
    except ModuleNotFoundError:
        raise UsageError(
            "Containers need the Docker SDK, which is not installed.", "Run: pip install 'shardfleet[docker]'"
        ) from None
    with _faults():
        return docker.from_env(timeout=60).api


@contextmanager
def _faults(
    env: Mapping[str, str] | None = None, *, absent_ok: bool = False, conflict_ok: bool = False
) -> Iterator[None]:
    """Turn Docker's errors into a ProviderError, or ignore those that the flags allow."""
    from docker.errors import APIError, DockerException

    try:
        yield
    except APIError as error:
        if absent_ok and error.status_code == 404:
            return
        if conflict_ok and error.status_code == 409:
            return
        kind = ProviderError if env is None else RejectedError  # only a create passes `env`
        raise kind(f"Docker refused: {one_line(redact(str(error.explanation), env))}") from None
    except (DockerException, OSError) as error:
        raise ProviderError(
            f"The Docker engine did not answer: {one_line(redact(str(error), env))}",
            "Start it, or point DOCKER_HOST at one that this user may use.",
        ) from None
