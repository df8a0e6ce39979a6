"""Command lines and configuration files for a private RabbitMQ and Redis, each in its own folder."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from shardfleet.host.files import write_private
from shardfleet.host.ports import LOOPBACK
from shardfleet.servers import config
from shardfleet.servers.config import Passwords, PlainListener, TlsListener
from shardfleet.servers.flaws import installed_versions
from shardfleet.servers.local.process import ServerCommand
from shardfleet.spec.compat import module_command

DATA = "data"
LOG = "server.log"
ERLANG_ON_LOOPBACK = ("-start_epmd", "false", "-kernel", "inet_dist_use_interface", "{127,0,0,1}")

_RABBIT_BOOT = ("-noinput", "-s", "rabbit", "boot", "-boot", "start_sasl", "-syslog", "logger", "[]")
_ERLANG_FLAGS = (
    "+B i +W w +pc unicode +P 262144 +Q 65536 +sbwt none +sbwtdcpu none +sbwtdio none"
    " +MBas ageffcbf +MHas ageffcbf +MBlmbcs 512 +MHlmbcs 512 +MMmcs 30"
    " -syslog syslog_error_logger false -kernel prevent_overlapping_partitions false"
)
# Killed within half a second of creating a quorum queue, a lone RabbitMQ 4.2 recreates the queue at the next
# boot but never elects its leader, so every publish to it hangs. This runs once the boot has finished.
_ELECT_MISSING_LEADERS = (
    "catch [spawn(ra, trigger_election, [amqqueue:get_pid(Queue)])"
    " || rabbit_nodes:list_members() =:= [node()], Queue <- rabbit_amqqueue:list_by_type(quorum)]"
)
# Once every application and the kernel's files are closed, Erlang would sleep for a second to flush its terminal.
_HALT_WHEN_STOPPED = (
    "spawn(fun() -> monitor(process, kernel_safe_sup),"
    " receive {'DOWN', _, _, _, shutdown} -> halt(0) end end)"
)
_MOST_SCHEDULERS = 4  # Erlang would take one for each core of a large GPU host


@dataclass(frozen=True)
class RabbitSpec:
    folder: Path
    port: int
    node_port: int
    epmd_port: int
    passwords: Passwords
    cookie: str = field(repr=False)
    node: str = "shardfleet@localhost"
    tls: TlsListener | None = None
    extra_config: str = ""
    erlang_args: tuple[str, ...] = ()


def prepare_epmd(prefix: Path, folder: Path, port: int) -> ServerCommand:
    """Prepare Erlang's name server. If RabbitMQ started it, it would stay behind as a daemon."""
    folder.mkdir(mode=0o700, exist_ok=True)
    argv = [str(prefix / "bin/epmd"), "-address", LOOPBACK, "-port", str(port)]
    return ServerCommand(argv, _base_env(prefix), folder, folder / LOG)


def prepare_rabbit(prefix: Path, spec: RabbitSpec) -> ServerCommand:
    """Prepare RabbitMQ, run by Erlang directly: its shell scripts break on spaces in a path, and hide its pid."""
    folder = spec.folder
    folder.mkdir(mode=0o700, exist_ok=True)
    _drop_data_of_another_series(prefix, folder)
    conf = config.rabbit_conf(PlainListener(LOOPBACK, spec.port), PurePath("definitions.json"), spec.tls)
    write_private(folder / "rabbitmq.conf", f"{conf}{spec.extra_config}\n")
    write_private(folder / "definitions.json", config.rabbit_definitions(spec.passwords))
    write_private(folder / "enabled_plugins", "[].\n")
    write_private(folder / ".erlang.cookie", spec.cookie)
    schedulers = min(os.cpu_count() or 1, _MOST_SCHEDULERS)
    argv = [
        str(prefix / "bin/erl"),
        *_RABBIT_BOOT,
        *("-eval", _ELECT_MISSING_LEADERS),
        *("-eval", _HALT_WHEN_STOPPED),
        *_ERLANG_FLAGS.split(),
        *("+S", f"{schedulers}:{schedulers}"),
        *ERLANG_ON_LOOPBACK,
        *spec.erlang_args,
    ]
    return ServerCommand(argv, rabbit_env(prefix, spec), folder, folder / LOG)


def _drop_data_of_another_series(prefix: Path, folder: Path) -> None:
    """Delete the data if RabbitMQ's minor version has changed, as it may not open. Reconcile refills the queues."""
    version = dict(installed_versions(prefix)).get("RabbitMQ", "")
    series = ".".join(version.split(".")[:2])
    record = folder / "series"
    if record.exists() and record.read_text() != series:
        shutil.rmtree(folder / DATA, ignore_errors=True)
    write_private(record, series)


def rabbit_env(prefix: Path, spec: RabbitSpec) -> dict[str, str]:
    folder = spec.folder
    return _base_env(prefix) | {
        "HOME": str(folder),
        "ERL_LIBS": str(prefix / "lib/rabbitmq/plugins"),
        "ERL_EPMD_ADDRESS": LOOPBACK,
        "ERL_EPMD_PORT": str(spec.epmd_port),
        "ERL_CRASH_DUMP_SECONDS": "0",
        "RABBITMQ_HOME": str(prefix / "lib/rabbitmq"),
        "RABBITMQ_PLUGINS_DIR": str(prefix / "lib/rabbitmq/plugins"),
        "RABBITMQ_NODENAME": spec.node,
        "RABBITMQ_DIST_PORT": str(spec.node_port),
        "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "enabled_plugins"),
        "RABBITMQ_MNESIA_BASE": _quotable(folder, DATA),
        "RABBITMQ_LOG_BASE": str(folder),
        # These need not exist. Naming them keeps a system-wide RabbitMQ's files out.
        "RABBITMQ_CONFIG_FILES": str(folder / "conf.d"),
        "RABBITMQ_CONF_ENV_FILE": str(folder / "env.conf"),
        "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
    }


def prepare_redis(prefix: Path, folder: Path, listener: PlainListener, passwords: Passwords) -> ServerCommand:
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / DATA).mkdir(exist_ok=True)
    conf = config.redis_conf(listener, passwords)
    write_private(folder / "redis.conf", f"{conf}dir {DATA}\n")
    return ServerCommand(
        [str(prefix / "bin/redis-server"), "redis.conf"], _base_env(prefix), folder, folder / LOG
    )


def prepare_tls_proxy(folder: Path, tls: TlsListener, redis: PlainListener) -> ServerCommand:
    folder.mkdir(mode=0o700, exist_ok=True)
    words = [tls.address, tls.port, redis.address, redis.port, tls.certificates]
    argv = [*module_command("shardfleet.servers.tls_proxy"), *map(str, words)]
    if tls.mutual:
        argv.append("--mutual")
    return ServerCommand(argv, dict(os.environ), folder, folder / LOG)


def _quotable(working_folder: Path, name: str) -> str:
    """Return a path to `name` with no single quote, if possible. RabbitMQ hangs when it passes one to `df`."""
    if "'" in str(working_folder) and Path("/proc/self/cwd").exists():
        return f"/proc/self/cwd/{name}"
    return str(working_folder / name)


def _base_env(prefix: Path) -> dict[str, str]:
    path = os.pathsep.join([str(prefix / "bin"), os.environ.get("PATH", ""), os.defpath])
    return {"PATH": path, "LANG": "C.UTF-8" if os.uname().sysname == "Linux" else "en_US.UTF-8"}
