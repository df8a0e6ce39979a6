"""Preparing a Compose stack: passwords, ports, folders and overrides. Safe to repeat; choices are kept."""

import hashlib
import math
import os
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardfleet.host.files import write_private
from shardfleet.host.ports import free_port, is_free
from shardfleet.servers.addresses import bind_address, in_url, parse_public_host
from shardfleet.servers.compose import env_file
from shardfleet.servers.compose.config_files import write_server_files
from shardfleet.servers.compose.stack import PASSWORDS, POOL, PUBLIC_HOST, SECRET, USUAL_PORTS, Stack
from shardfleet.servers.config import new_password
from shardfleet.servers.flaws import flaws_in
from shardfleet.spec.errors import UsageError
from shardfleet.spec.grace import close_patience
from shardfleet.spec.pool import checked_pool_name
from shardfleet.spec.run import Run
from shardfleet.text import locations

SOCKET_OVERRIDE = "compose.socket.yaml"
PUBLIC_OVERRIDE = "compose.public.yaml"
POOL_OVERRIDE = "compose.pool.yaml"
GPU_OVERRIDES = {"nvidia": "compose.nvidia.yaml", "amd": "compose.amd.yaml"}
_DEFAULT_RUN = "producers/embed.toml"
# Seconds past the shard's and `close()`'s grace, for a consumer to commit, hand back and be waited for.
_STOP_MARGIN = 15
_HEADER = (
    "# Passwords and settings of the Compose stack; see docs/guides/containers.md. Edits here are kept.\n"
)


@dataclass(frozen=True)
class StackOptions:
    """The choices to change. None keeps what .env says."""

    run: str | None = None
    data: str | None = None
    gpus: str | None = None  # "nvidia", "amd" or "none"
    public: str | None = None  # a host, or "none"
    socket: bool | None = None
    pool: str | None = None  # which takes the place of `run`
    own_file: str | None = None  # an override to add


def configure(stack: Stack, choices: StackOptions) -> Stack:
    """Write .env and the servers' files."""
    if choices.gpus not in (None, "none", *GPU_OVERRIDES):
        raise UsageError("--gpus names the cards' maker.", "Give nvidia, amd or none.")
    values = _defaults(stack) | stack.values
    values |= _ports(values)
    values |= _public(choices.public, values)
    values |= _pool(choices, values)
    values |= _run_and_folders(stack.folder, choices, values)
    values["COMPOSE_FILE"] = ":".join(compose_files(values["COMPOSE_FILE"].split(":"), choices, values))
    values |= _device_groups(values)
    configured = Stack(stack.folder, {name: value for name, value in values.items() if value})
    # Each of these raises on a bad value, before anything is written.
    for name in PASSWORDS:
        configured.password(name)
    for name in USUAL_PORTS:
        configured.port(name)
    text = env_file.updated(env_file.read_text(stack.folder) or _HEADER, values)
    try:
        # Made here, or Docker would make it, for root.
        Path(values["SHARDFLEET_DATA"]).mkdir(parents=True, exist_ok=True)
        text = env_file.updated(text, {"SHARDFLEET_CONFIG_DIGEST": write_server_files(configured)})
        write_private(stack.folder / env_file.ENV_FILE, text)
    except OSError as error:
        raise UsageError(
            f"Cannot use {error.filename}: {error.strerror}.", "Check that path, and who owns it."
        ) from None
    return configured


def compose_files(present: list[str], choices: StackOptions, values: Mapping[str, str]) -> list[str]:
    """Return the entries of COMPOSE_FILE. Files that the operator added stay, and come last."""
    wanted = {
        "compose.yaml": True,
        PUBLIC_OVERRIDE: bool(values.get(PUBLIC_HOST)),
        POOL_OVERRIDE: bool(values.get(POOL)),
    }
    if choices.socket is not None:
        wanted[SOCKET_OVERRIDE] = choices.socket
    if choices.gpus is not None:
        wanted |= {file: maker == choices.gpus for maker, file in GPU_OVERRIDES.items()}
    ours = ["compose.yaml", SOCKET_OVERRIDE, PUBLIC_OVERRIDE, POOL_OVERRIDE, *GPU_OVERRIDES.values()]
    chosen = [file for file in ours if wanted.get(file, file in present)]
    others = dict.fromkeys([*present, choices.own_file])
    return chosen + [file for file in others if file and file not in ours]


def _defaults(stack: Stack) -> dict[str, str]:
    socket = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    socket = stack.values.get("DOCKER_SOCKET") or socket.removeprefix("unix://")
    return {
        # Two checkouts must not share containers or volumes.
        "COMPOSE_PROJECT_NAME": f"shardfleet-{hashlib.sha256(os.fsencode(stack.folder)).hexdigest()[:6]}",
        "COMPOSE_FILE": f"compose.yaml:{SOCKET_OVERRIDE}" if Path(socket).is_socket() else "compose.yaml",
        "SHARDFLEET_RUN": _DEFAULT_RUN,
        "SHARDFLEET_DATA": "data",
        "SHARDFLEET_USER": f"{os.getuid()}:{os.getgid()}",
        "DOCKER_SOCKET": socket if os.path.isabs(socket) else "",
        **{name: new_password() for name in PASSWORDS},
    }


def _ports(values: Mapping[str, str]) -> dict[str, str]:
    """Choose the ports that .env lacks: the usual one if it is free, or else any free one."""
    taken = {int(values[name]) for name in USUAL_PORTS if values.get(name, "").isdecimal()}
    ports = {}
    for name, usual in USUAL_PORTS.items():
        if name not in values:
            port = usual if usual not in taken and is_free(usual) else free_port(avoid=taken)
            taken.add(port)
            ports[name] = str(port)
    return ports


def _public(wanted: str | None, values: Mapping[str, str]) -> dict[str, str]:
    host = values.get(PUBLIC_HOST, "none") if wanted is None else wanted
    if host == "none":
        return {PUBLIC_HOST: "", "SHARDFLEET_PUBLIC_BIND": ""}
    host = parse_public_host(host)
    return {PUBLIC_HOST: host, "SHARDFLEET_PUBLIC_BIND": in_url(bind_address(host))}


def _pool(choices: StackOptions, values: Mapping[str, str]) -> dict[str, str]:
    if choices.run and choices.pool:
        raise UsageError("The consumers serve one run, or a pool.", "Give --run or --pool.")
    if choices.run:
        return {POOL: ""}
    given = values.get(POOL) if choices.pool is None else choices.pool
    name = checked_pool_name(given)
    return {POOL: name, SECRET: values.get(SECRET) or secrets.token_hex(32)} if name else {POOL: ""}


def _run_and_folders(folder: Path, choices: StackOptions, values: Mapping[str, str]) -> dict[str, str]:
    def place(chosen: str | None, name: str) -> Path:
        path = os.path.expanduser(chosen) if chosen else folder / values[name]
        return Path(os.path.abspath(path))

    data = place(choices.data, "SHARDFLEET_DATA")
    if data == data.parent:
        raise UsageError(
            "The data folder cannot be the root.", "Give --data the folder with the run's files."
        )
    file = None
    grace = Run.model_fields["grace"].default
    if not values.get(POOL):
        file = place(choices.run, "SHARDFLEET_RUN")
        steps = Run.load(file).served_runs
        for one in steps:
            _require_visible(one, file, folder, data)
        grace = max(one.grace for one in steps)
    return {
        "SHARDFLEET_RUN": str(file or ""),
        "SHARDFLEET_DATA": str(data),
        # Two mounts cannot have one target, and a read-only one must not hide part of the data folder.
        "SHARDFLEET_CODE": str(folder / "broker_setup" if folder.is_relative_to(data) else folder),
        "SHARDFLEET_STOP_SECONDS": str(math.ceil(grace + close_patience(grace)) + _STOP_MARGIN),
    }


def _require_visible(run: Run, file: Path, code: Path, data: Path) -> None:
    """Refuse a run that needs files outside the two folders that containers mount."""
    handler_file = (run.handler or "").rpartition(":")[0]
    needs = [
        ("run file", str(file)),
        ("handler", run.locate(handler_file) if handler_file.endswith(".py") else None),
        *reversed(run.data_locations),
    ]
    for what, location in needs:
        if not location or locations.is_remote(location):
            continue
        mounts = [data] if what == "output" else [data, code]
        # A link that leads out of the mounts leads nowhere in a container.
        reachable = [*mounts, *(mount.resolve() for mount in mounts)]
        for path in (Path(location), Path(location).resolve()):
            if not any(path.is_relative_to(mount) for mount in reachable):
                raise UsageError(
                    f"The {what} {path} is outside {' and '.join(map(str, mounts))}, so consumers cannot use it.",
                    "Move it there, or name a folder that holds it with --data.",
                )


def _device_groups(values: Mapping[str, str]) -> dict[str, str]:
    """Find the groups that own the Docker socket and AMD cards, which containers that are not root need."""
    files = values["COMPOSE_FILE"].split(":")
    groups = {}
    if SOCKET_OVERRIDE in files:
        socket = values["DOCKER_SOCKET"]
        if not Path(socket).is_socket():
            raise UsageError(
                f"There is no Docker socket at `{socket}`.", "Set DOCKER_SOCKET in .env, or pass --no-socket."
            )
        groups["DOCKER_SOCKET_GROUP"] = str(os.stat(socket).st_gid)
    if GPU_OVERRIDES["amd"] in files:
        with suppress(OSError):
            groups["AMD_GPU_GROUP"] = str(os.stat("/dev/kfd").st_gid)
        if "AMD_GPU_GROUP" not in {**values, **groups}:
            raise UsageError("This machine has no /dev/kfd.", "Install AMD's driver, or pass --gpus none.")
    return groups


def image_flaws(stack: Stack) -> list[str]:
    """Known flaws in RabbitMQ's image, as far as its tag tells. No port of Redis's own is public."""
    pins = dict(re.findall(r"\$\{(\w+_IMAGE):-([^}]+)\}", (stack.folder / "compose.yaml").read_text()))
    variable = "RABBITMQ_IMAGE"
    image = os.environ.get(variable) or stack.values.get(variable) or pins.get(variable, "")
    version = re.search(r":(\d+\.\d+\.\d+)[^/]*$", image)
    text = flaws_in("RabbitMQ", version[1]) if version else None
    return [f"{text} {variable} in .env names another image."] if text else []
