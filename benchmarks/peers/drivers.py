"""Driving each peer through its own commands."""

import sys
import uuid
from abc import ABC, abstractmethod

from typing_extensions import Self

from benchmarks.bench import PATIENCE, launch
from shardfleet.queue.opening import open_broker
from tests.support.project import Command, Project


class Peer(ABC):
    module: str

    def __init__(self, project: Project, heartbeat: int | None = None) -> None:
        assert project.urls is not None
        self.project, self.urls = project, project.urls
        self.queue = f"peer_{uuid.uuid4().hex}"
        self.env = {"PEER_AMQP_URL": self.urls.amqp, "PEER_QUEUE": self.queue}
        if heartbeat:
            self.env["PEER_HEARTBEAT"] = str(heartbeat)
        project.out.mkdir()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.project.kill_everything()
        with open_broker(self.urls) as broker:
            broker.delete(self.queue)

    def publish(self, count: int, seconds: float = 0) -> float:
        """Returns the confirmed messages a second."""
        words = ["-m", "benchmarks.peers.send", self.module, self.project.folder, count, seconds]
        printed = self._python(*words).finish(timeout=PATIENCE)
        return (count - 1) / float(printed.split()[-1])

    def _python(self, *words: object, **env: str) -> Command:
        return launch(self.project, sys.executable, *words, env=self.env | env)

    @abstractmethod
    def start_fastest(self, processes: int) -> Command:
        """With the settings that get the most tiny tasks done."""

    @abstractmethod
    def start_for_one_gpu(self) -> Command:
        """One task at a time, and none held back from other workers."""


class Celery(Peer):
    module = "benchmarks.peers.celery_app"

    def _worker(self, processes: int, multiplier: int) -> Command:
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        sizes = ["--concurrency", processes, "--prefetch-multiplier", multiplier]
        return self._python("-m", "celery", "--app", self.module, "worker", *quiet, *sizes)

    def start_fastest(self, processes: int) -> Command:
        return self._worker(processes, multiplier=32)

    def start_for_one_gpu(self) -> Command:
        return self._worker(1, multiplier=1)


class Dramatiq(Peer):
    module = "benchmarks.peers.dramatiq_app"

    def _worker(self, processes: int, threads: int, prefetch: int) -> Command:
        sizes = ["--processes", processes, "--threads", threads]
        return self._python("-m", "dramatiq", self.module, *sizes, dramatiq_queue_prefetch=str(prefetch))

    def start_fastest(self, processes: int) -> Command:
        return self._worker(processes, threads=8, prefetch=256)

    def start_for_one_gpu(self) -> Command:
        return self._worker(1, threads=1, prefetch=1)


PEERS: dict[str, type[Peer]] = {"Celery": Celery, "Dramatiq": Dramatiq}
