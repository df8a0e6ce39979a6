"""What the cases share: servers, project folders, repeats and clocks."""

import http.client
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import workload
from shardfleet.host.ports import LOOPBACK, free_port
from shardfleet.queue.opening import open_broker
from shardfleet.queue.queues import Queues
from shardfleet.queue.urls import ServerUrls
from tests.support.project import Command, Project
from tests.support.servers import RabbitNode, RedisServer
from tests.support.waiting import wait_for

ROOT = Path(__file__).resolve().parents[1]
PATIENCE = 900
T = TypeVar("T")


@dataclass(frozen=True)
class Bench:
    folder: Path
    rabbit: RabbitNode
    redis: RedisServer
    repeats: int
    quick: bool
    systems: tuple[str, ...] = ()  # those that feed a model; none means all

    @property
    def urls(self) -> ServerUrls:
        return ServerUrls(self.rabbit.url, self.redis.url)

    def scaled(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def interleaved(self, trials: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
        """Each takes its turn in every round, so that a change in the machine falls on all alike."""
        results: dict[str, list[T]] = {name: [] for name in trials}
        for _ in range(self.repeats):
            for name, trial in trials.items():
                results[name].append(trial())
        return results

    @contextmanager
    def project(self) -> Iterator[Project]:
        """A fresh folder. Its processes and files go afterwards, unless a failure needs the logs."""
        project = Project(Path(tempfile.mkdtemp(dir=self.folder)), self.urls)
        project.env["SHARDFLEET_HOME"] = str(project.folder / "home")
        project.env["SHARDFLEET_SCRATCH"] = str(project.folder / "scratch")
        try:
            yield project
        finally:
            project.kill_everything()
        if project.file.exists() and project.out.exists():
            delete_queues(self.urls, project.run_id)
        shutil.rmtree(project.folder)
        os.sync()  # or the next trial's fsyncs would pay for these deletions


def delete_queues(urls: ServerUrls, run_id: str) -> None:
    with open_broker(urls) as broker:
        for name in Queues(run_id).arguments:
            broker.delete(name)


def configure(project: Project, seconds: float, slowdown: float = 1, **keys: Any) -> None:
    """A run of the shared workload, with shardfleet's defaults in place of those that suit tests."""
    params = {"folder": str(project.folder), "seconds": seconds, "slowdown": slowdown}
    defaults = {"input": None, "retry_delay": None, "backups": None, "requires": {"gpus": 0}}
    project.configure(handler=f"{workload.__file__}:Handler", params=params, **defaults | keys)


def launch(project: Project, *words: object, env: Mapping[str, str] | None = None) -> Command:
    """Start another program than shardfleet, to be ended with the project."""
    descriptor, log = tempfile.mkstemp(".log", dir=project.folder)
    os.close(descriptor)
    environment = project.environment({"PYTHONPATH": str(ROOT), **(env or {})})
    return Command(list(map(str, words)), Path(log), cwd=project.folder, env=environment)


def publish_paused(project: Project) -> None:
    """So that every consumer can load before the first shard starts."""
    project.cli("publish", "run.toml")
    project.cli("pause", "run.toml")


def resume_when_loaded(project: Project, consumers: int) -> None:
    wait_for(lambda: len(project.notes("loaded")) >= consumers, f"{consumers} handlers to load", PATIENCE)
    project.cli("resume", "run.toml")


def outputs_in(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if not name.startswith("_")]


def await_outputs(folder: Path, count: int) -> None:
    """Looks seldom, since listing takes processor time from what is being measured."""
    deadline = time.monotonic() + PATIENCE
    while len(outputs_in(folder)) < count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{folder} has {len(outputs_in(folder))} of {count} outputs.")
        time.sleep(0.5)


def commit_times(folder: Path) -> list[float]:
    """In order. Naming a file sets its ctime, whereas its mtime is from before the fsync."""
    return sorted((folder / name).stat().st_ctime for name in outputs_in(folder))


def first_start(project: Project) -> float:
    return float(min(row["at"] for row in project.notes("start")))


def seconds_for(action: Callable[[], object]) -> float:
    started = time.monotonic()
    action()
    return time.monotonic() - started


class Metrics:
    """A `shardfleet monitor` and its metrics page."""

    def __init__(self, project: Project) -> None:
        self._port = free_port()
        self.command = project.start("monitor", "--port", self._port)
        wait_for(self._shows_a_run, "the monitor's metrics")

    def _shows_a_run(self) -> bool:
        if self.command.poll() is not None:
            raise RuntimeError(f"The monitor exited:\n{self.command.text}")
        with suppress(ConnectionError):
            return "shardfleet_shards{" in self.scrape()
        return False

    def scrape(self) -> str:
        link = http.client.HTTPConnection(LOOPBACK, self._port, timeout=60)
        try:
            link.request("GET", "/metrics")
            return link.getresponse().read().decode()
        finally:
            link.close()
