"""The stand-in card and a real network. Both log their calls, which is how every system is timed."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.feeding.job import Job

GIL_SHARE = 1 / 20
Model = Callable[[Any], list[int]]  # a label for each item of a list or an array


class Call(NamedTuple):
    pid: int
    start: float
    end: float
    work: float  # the seconds that count as busy


def load(job: Job) -> Model:
    return Network(job) if job.model else Card(job)


def calls_in(log: str) -> list[Call]:
    lines = Path(log).read_text().split("\n")[:-1] if os.path.exists(log) else []
    return [Call(*json.loads(line)) for line in lines]


def _log(job: Job, start: float, work: float) -> None:
    with open(job.calls, "a") as log:
        log.write(json.dumps(Call(os.getpid(), start, time.monotonic(), work)) + "\n")


class Card:
    def __init__(self, job: Job) -> None:
        self.job = job
        time.sleep(job.load_seconds)

    def __call__(self, items: Any) -> list[int]:
        start, work = time.monotonic(), len(items) * self.job.item_seconds
        # By this thread's own clock, so that waiting for the GIL or for a core makes the call longer.
        launched = time.thread_time() + work * GIL_SHARE
        labels = [len(item) for item in items]
        while time.thread_time() < launched:
            pass
        time.sleep(work * (1 - GIL_SHARE))
        _log(self.job, start, work)
        return labels


class Network:
    def __init__(self, job: Job) -> None:
        import timm
        import torch

        torch.set_num_threads(len(os.sched_getaffinity(0)))  # each system would choose its own number
        self.job, self.network = job, timm.create_model(job.model, pretrained=True).eval()

    def __call__(self, items: Any) -> list[int]:
        import numpy as np
        import torch

        start = time.monotonic()
        with torch.inference_mode():
            labels: list[int] = self.network(torch.from_numpy(np.stack(items))).argmax(1).tolist()
        _log(self.job, start, time.monotonic() - start)
        return labels
