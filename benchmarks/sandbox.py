"""A command in a network namespace of its own, with only loopback in it.

No peer can phone home or be reached from outside. And the namespace tells exactly which processes are the
command's, although servers detach themselves and Ray's workers overwrite their environment.
"""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import psutil
from typing_extensions import Self

from benchmarks.bench import PATIENCE, launch
from shardfleet.host.processes import is_alive
from tests.support.project import Project
from tests.support.waiting import wait_for

_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # With these empty, shardfleet starts servers of its own.
    "SHARDFLEET_AMQP_URL": "",
    "SHARDFLEET_REDIS_URL": "",
}
_TICK = 0.05


class Sandbox:
    def __init__(self, project: Project, *words: object, env: Mapping[str, str] | None = None) -> None:
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        script = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        self.started, self.peak_bytes = time.monotonic(), 0
        self.command = launch(project, *unshare, *script, *words, env={**_OFFLINE, **(env or {})})
        self._namespace = self._await_namespace()

    def _await_namespace(self) -> int:
        """Held open, so that no other namespace can be given its number."""
        path = f"/proc/{self.command.pid}/ns/net"
        while self.command.poll() is None:
            with suppress(OSError):
                if not os.path.samefile(path, "/proc/self/ns/net"):
                    return os.open(path, os.O_RDONLY)
            time.sleep(0.001)
        raise RuntimeError(f"This case needs `unshare --net` and `ip` to work:\n{self.command.text}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        wait_for(self._kill_the_rest, "the sandbox's processes to go")
        self.command.wait()
        os.close(self._namespace)

    def _kill_the_rest(self) -> bool:
        for process in (left := list(filter(is_alive, self.processes()))):
            with suppress(psutil.Error):
                process.kill()
        return not left

    def processes(self) -> list[psutil.Process]:
        found, ours = [], os.fstat(self._namespace)
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.path.samestat(os.stat(f"/proc/{pid}/ns/net"), ours):
                    found.append(psutil.Process(pid))
        return found

    def watch(self, sample_every: float = 1, each_tick: Callable[[], None] = lambda: None) -> float:
        """Sample memory until the command ends. Returns the seconds that it took."""
        next_sample = self.started
        while self.command.poll() is None:
            if (now := time.monotonic()) > self.started + PATIENCE:
                raise TimeoutError(f"The command did not end:\n{self.command.text}")
            if now >= next_sample:
                self.peak_bytes = max(self.peak_bytes, sum(map(_pss, self.processes())))
                next_sample = now + sample_every
            each_tick()
            time.sleep(_TICK)
        return time.monotonic() - self.started


def _pss(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return int(process.memory_full_info().pss)
    return 0
