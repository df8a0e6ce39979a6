"""This machine: its name, cores, memory and disks."""

import os
import re
import shutil
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from shardfleet.host import cgroups
from shardfleet.spec.errors import StoreError

THREAD_VARIABLES = (
    "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS", "RAYON_NUM_THREADS",
)  # fmt: skip
_LOCAL_DISKS = re.compile(
    r"ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|jfs|reiserfs|tmpfs|ramfs|rootfs|overlay|aufs|ecryptfs|fuse\..*overlay.*"
)


def host_name() -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "_", socket.gethostname())[:63] or "host"


def pid_space() -> str:
    """Name this pid namespace: two processes with the same name see the same pids. Empty if unknown."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot[:13]}-{os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def free_cores() -> int:
    """Estimate how many cores this process can use, given its limits and the machine's load."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    cores = min([cores, *cgroups.core_limits()])
    machine = os.cpu_count() or cores
    busy = min(os.getloadavg())
    if busy >= 1:  # the load may be our own previous stage's, so look at the present too
        busy = min(busy, psutil.cpu_percent(0.05) / 100 * machine) if _others_are_running() else 0
    # Neighbours come and go, so never give up more than three quarters.
    return max(min(cores, machine - int(busy)), cores // 4, 1)


def _others_are_running() -> bool:
    """At this instant. Unlike a measurement, it takes no time."""
    with suppress(OSError):
        return not Path("/proc/loadavg").read_text().split()[3].startswith("1/")
    return True


def thread_variables(cores: int, consumers: int, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that give a consumer its share of the cores, unless the user has set one."""
    if any(name in environ for name in THREAD_VARIABLES):
        return {}
    return dict.fromkeys(THREAD_VARIABLES, str(max(cores // consumers, 1)))


def total_memory() -> int:
    return min([int(psutil.virtual_memory().total), *cgroups.memory_limits()])


def has_outgrown(memory: int, baseline: int, limit: int | None, share: int) -> bool:
    """Whether to replace a handler process. With no limit set, one that was always large is left alone."""
    if limit:
        return memory > limit
    return memory > max(0.8 * share, 1.5 * baseline)


def make_scratch(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"Cannot write to {folder}: {error.strerror}.", "Set SHARDFLEET_SCRATCH.") from None
    return folder


def disk_free(path: Path | str) -> int | None:
    try:
        return shutil.disk_usage(path).free
    except OSError:
        return None


def is_on_network_disk(path: Path) -> bool:
    """Whether the path is on a file system of any type that is not known to be local."""
    real = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and _LOCAL_DISKS.fullmatch(nearest.fstype) is None
