"""Changing one row in a hundred of a large table: the calls, the plan's time and memory, and the hashes' size."""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.bench import Bench, seconds_for
from benchmarks.results import Result, Row
from benchmarks.row_runs import configure_rows, output_of
from tests.support.project import Project

_FILES = 4
_EVERY = 100
_HANDLER = """
    def f(batch):
        note("call", rows=len(batch))
        return {"length": [len(row["text"]) for row in batch]}
"""


# It reads its own peak, since the one that a parent is told includes the parent's.
_PLAN = """
import re, shardfleet
plan = shardfleet.plan(shardfleet.Run.load("run.toml"))
print([plan.rows.to_run, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])])
"""


class _Plan(NamedTuple):
    seconds: float
    megabytes: float
    to_run: int


class _Trial(NamedTuple):
    plans: list[_Plan]
    unchanged_plans: list[_Plan]
    calls: int
    run_seconds: float
    hash_bytes: int


def measure(bench: Bench) -> Result:
    small, large = sizes = bench.scaled((1_000_000, 10_000_000), (10_000, 100_000))
    trials = {size: _trial(bench, size) for size in sizes}
    trial = trials[large]
    seconds = {f"{size:,} rows": [plan.seconds for plan in one.plans] for size, one in trials.items()}
    megabytes = {f"{size:,} rows": [plan.megabytes for plan in one.plans] for size, one in trials.items()}
    plan_seconds = median(seconds[f"{large:,} rows"])
    growth = plan_seconds / median(seconds[f"{small:,} rows"])
    run_growth = trial.run_seconds / trials[small].run_seconds
    run_seconds = {f"{size:,} rows": [one.run_seconds] for size, one in trials.items()}
    is_exact = trial.calls == trial.plans[0].to_run == large // _EVERY
    per_row = trial.hash_bytes / large
    rows = [
        Row("Rows that reached the model", {"shardfleet": [trial.calls]}, "1%, as planned", is_exact),
        Row(
            "Plan, seconds",
            seconds,
            "60, and 12 times",
            plan_seconds < 60 and growth <= 12,
            f"{growth:.1f} times",
        ),
        Row("Plan, peak RSS, MB", megabytes, "1,000", max(megabytes[f"{large:,} rows"]) < 1000),
        Row(
            "Whole run after the change, seconds",
            run_seconds,
            "12 times",
            run_growth <= 12,
            f"{run_growth:.1f} times",
        ),
        Row(
            "Plan with nothing changed, seconds",
            {"shardfleet": [one.seconds for one in trial.unchanged_plans]},
        ),
        Row("Bytes of hashes for each row", {"shardfleet": [per_row]}, "20", per_row < 20),
    ]
    return Result(
        f"A finished run over {small:,} or {large:,} rows of an id and a text, in {_FILES} Parquet files. The text of "
        f"every {_EVERY}th row is then changed, so every part is made again. The model costs nothing. The whole "
        "run includes its own plan, and is timed once. Its output is compared with the input.",
        rows,
    )


def _write(folder: Path, size: int, *, is_changed: bool) -> None:
    folder.mkdir(exist_ok=True)
    each = size // _FILES
    for number in range(_FILES):
        ids = range(number * each, (number + 1) * each)
        texts = [f"a sentence of text, number {n}" + "!" * (is_changed and n % _EVERY == 0) for n in ids]
        pq.write_table(
            pa.table({"id": ids, "text": texts}), folder / f"{number}.parquet", row_group_size=100_000
        )


def _trial(bench: Bench, size: int) -> _Trial:
    with bench.project() as project:
        source = project.folder / "in"
        _write(source, size, is_changed=False)
        project.module(_HANDLER)
        configure_rows(project, source, each="batch", rows={"batch_size": 1024})
        project.cli("run", "run.toml", timeout=1800)
        hash_bytes = sum(file.stat().st_size for file in (project.out / "_shardfleet/rows").iterdir())
        unchanged_plans = [_plan(project) for _ in range(bench.repeats)]

        (project.folder / "notes.jsonl").unlink()
        _write(source, size, is_changed=True)
        plans = [_plan(project) for _ in range(bench.repeats)]
        run_seconds = seconds_for(lambda: project.cli("run", "run.toml", "--redo-changed", timeout=1800))
        calls = sum(note["rows"] for note in project.notes("call"))
        output = output_of(project)
        is_right = pc.all(pc.equal(output["length"], pc.utf8_length(output["text"]))).as_py()
        if not (is_right and output.select(["id", "text"]).equals(pq.read_table(source))):
            raise RuntimeError("The output is not what a fresh run would make.")
        return _Trial(plans, unchanged_plans, calls, run_seconds, hash_bytes)


def _plan(project: Project) -> _Plan:
    started = time.monotonic()
    printed = subprocess.run(
        [sys.executable, "-c", _PLAN],
        cwd=project.folder,
        env=project.environment(),
        capture_output=True,
        check=True,
    )
    to_run, kilobytes = json.loads(printed.stdout)
    return _Plan(time.monotonic() - started, kilobytes * 1024 / 1e6, to_run)
