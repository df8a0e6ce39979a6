"""One system's go at the job, as the commands that its user would give."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.bench import Bench
from benchmarks.feeding.inputs import Inputs, generate
from benchmarks.feeding.job import Job
from benchmarks.feeding.models import Call, calls_in
from benchmarks.feeding.with_shardfleet import run_file_keys
from benchmarks.row_runs import configure_rows
from benchmarks.sandbox import Sandbox
from tests.support.project import Project

NAMES = {
    "shardfleet": "shardfleet",
    "daft": "Daft",
    "daft_on_ray": "Daft on Ray",
    "ray": "Ray Data",
    "loop": "bare loop",
}


@dataclass(frozen=True)
class Plan:
    workload: str
    rows: int
    batch_size: int
    load_seconds: float = 0
    work_seconds: float = 0
    model: str = ""
    kills: Sequence[float] = ()  # after these shares of the card's work, repeated work included

    def inputs(self, bench: Bench) -> Inputs:
        return generate(bench.folder, self.workload, self.rows)

    def job(self, inputs: Inputs, folder: Path) -> Job:
        return Job(
            self.workload, inputs.files, f"{folder}/out/data", f"{folder}/calls.jsonl", self.batch_size,
            self.model, self.load_seconds, self.work_seconds / inputs.total,
        )  # fmt: skip


@dataclass(frozen=True)
class Trial:
    seconds: float
    first_batch: float
    work: float
    busy: float  # per cent
    megabytes: float
    commands: int
    correct: bool
    stolen: float  # per cent of the cores' time that a virtual machine's host gave to others


@dataclass(frozen=True)
class Trials:
    by_system: dict[str, list[Trial]]

    def figures(self, figure: Callable[[Trial], float]) -> dict[str, list[float]]:
        return {name: list(map(figure, trials)) for name, trials in self.by_system.items()}


def is_below(figures: dict[str, list[float]], *peers: str) -> bool | None:
    """Whether shardfleet's median is below each peer's. None if one of them was left out."""
    if not {"shardfleet", *peers} <= figures.keys():
        return None
    return all(median(figures["shardfleet"]) < median(figures[peer]) for peer in peers)


def compare(bench: Bench, plan: Plan, systems: Iterable[str]) -> Trials:
    chosen = [system for system in systems if system in (bench.systems or NAMES)]
    return Trials(
        bench.interleaved({NAMES[system]: partial(_trial, bench, plan, system) for system in chosen})
    )


def _trial(bench: Bench, plan: Plan, system: str) -> Trial:
    inputs = plan.inputs(bench)
    # Ray's sockets need a shorter path than the project's.
    with bench.project() as project, tempfile.TemporaryDirectory() as short:
        job = plan.job(inputs, project.folder)
        words = _command(project, job, system)
        kills = [share * plan.work_seconds for share in plan.kills]
        # The second keeps a small matrix product in `prepare` from spinning on every core.
        env = {"RAY_TMPDIR": short, "OPENBLAS_NUM_THREADS": "1"}
        commands: list[Sandbox] = []
        seconds, steal = 0.0, psutil.cpu_times().steal
        while not commands or commands[-1].command.returncode:
            if len(commands) > len(plan.kills) - len(kills):
                raise RuntimeError(f"{NAMES[system]} failed by itself:\n{commands[-1].command.text}")
            with Sandbox(project, *words, env=env) as sandbox:
                seconds += sandbox.watch(each_tick=partial(_kill_when_due, sandbox, job, kills))
            commands.append(sandbox)
        stolen = 100 * (psutil.cpu_times().steal - steal) / seconds / (os.cpu_count() or 1)
        calls, correct = calls_in(job.calls), inputs.appear_once_in(job.output)
        if not (correct or plan.kills):
            raise RuntimeError(f"{job.output} does not hold each item once.")
        if (copies := len({call.pid for call in calls})) != 1 + len(plan.kills):
            raise RuntimeError(f"{NAMES[system]} called the model in {copies} processes; see {job.calls}.")
    work, first = _work(calls), min(call.start for call in calls)
    busy = 100 * work / (calls[-1].end - first)
    megabytes = max(command.peak_bytes for command in commands) / 1e6
    return Trial(seconds, first - commands[0].started, work, busy, megabytes, len(commands), correct, stolen)


def _command(project: Project, job: Job, system: str) -> list[Any]:
    if system != "shardfleet":
        return [sys.executable, "-m", f"benchmarks.feeding.with_{system}", job.dumps()]
    return configure_rows(project, Path(job.files[0]).parent, **run_file_keys(job))


def _work(calls: Iterable[Call]) -> float:
    return sum(call.work for call in calls)


def _kill_when_due(sandbox: Sandbox, job: Job, due: list[float]) -> None:
    if due and _work(calls := calls_in(job.calls)) >= due[0]:
        for process in sandbox.processes():
            if process.pid == calls[-1].pid:
                process.kill()
                del due[0]
