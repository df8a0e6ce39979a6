"""A job of several steps, and the stand-in for their models. It notes each call."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

ROWS_IN_A_FILE = 2


class StepCost(NamedTuple):
    name: str
    seconds: float  # a row
    on_the_cores: bool = False  # then it computes for that long, and else it sleeps


class StepsJob(NamedTuple):
    folder: str
    rows: int
    steps: list[StepCost]
    cards: int
    load_seconds: float
    workers: list[int]  # for each step, in a peer. With none, its pools grow and shrink by themselves
    checkpoints: bool = False

    def save(self) -> None:
        Path(self.folder, "job.json").write_text(json.dumps(self))

    @staticmethod
    def load(folder: str) -> "StepsJob":
        job = StepsJob(*json.loads(Path(folder, "job.json").read_text()))
        return job._replace(steps=[StepCost(*step) for step in job.steps])


class StandIn:
    def __init__(self, folder: str, step: int) -> None:
        job = StepsJob.load(folder)
        self._cost = job.steps[step]
        self._notes = os.open(f"{folder}/notes.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        if not self._cost.on_the_cores:
            time.sleep(job.load_seconds)
            self._note(kind="load")

    def _note(self, **details: object) -> None:
        os.write(
            self._notes, json.dumps({"step": self._cost.name, "at": time.time(), **details}).encode() + b"\n"
        )

    def score(self, row_id: int) -> int:
        began = time.time()
        if self._cost.on_the_cores:
            until = time.thread_time() + self._cost.seconds
            while time.thread_time() < until:
                pass
        else:
            time.sleep(self._cost.seconds)
        self._note(kind="call", began=began, seconds=self._cost.seconds)
        return row_id + 1
