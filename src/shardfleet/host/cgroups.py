"""The CPU and memory limits of this process's control group, and of those above it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and its parents. In a container only the topmost may exist."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # v2 names none
                group = PurePosixPath(path.lstrip("/"))
                yield from (_MOUNT / controllers / level for level in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Read the numbers in these files. The list is empty if there is no limit, which is written `max` or -1."""
    with suppress(OSError, ValueError):
        numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
        return numbers if min(numbers) > 0 else []
    return []


def core_limits() -> Iterator[int]:
    for folder in _folders("cpu"):
        numbers = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if numbers:
            quota, period = numbers
            yield math.ceil(quota / period)


def memory_limits() -> Iterator[int]:
    for folder in _folders("memory"):
        yield from _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
