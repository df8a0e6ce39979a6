"""A handler that costs nothing, beside Daft: the whole command, for a small job and for many small rows."""

import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from benchmarks.bench import Bench
from benchmarks.cases.rows import write_numbers
from benchmarks.results import Result, Row
from benchmarks.row_runs import configure_rows
from benchmarks.sandbox import Sandbox
from tests.support.project import Project

_GROUP = 20_000
_KEYS: dict[str, dict[str, Any]] = {
    "row": {"handler": "benchmarks.programs.doubling:double_row", "each": "row"},
    "arrow": {
        "handler": "benchmarks.programs.doubling:double_batch",
        "each": "batch",
        "rows": {"batch_as": "arrow", "batch_size": _GROUP},
    },
}


def measure(bench: Bench) -> Result:
    few = write_numbers(bench.folder / "few.parquet", 1000, _GROUP)
    count = bench.scaled(3_000_000, 100_000)
    many = write_numbers(bench.folder / "many.parquet", count, _GROUP)
    rows = [
        _beside_daft(bench, "1,000 rows, cold", few, "row", 2),
        _beside_daft(bench, "The same, with nothing to do", few, "row", 0.7, is_done=True),
        _beside_daft(bench, f"{count:,} rows, one at a time", many, "row", 1),
        _beside_daft(bench, f"{count:,} rows, as Arrow batches", many, "arrow", 1.5),
    ]
    return Result(
        "Seconds for the whole command, servers included, to double a number in a Parquet file of four small columns. "
        "Rows are hashed. Daft does the whole job each time, with a Python function for a row or for a batch.",
        rows,
    )


def _beside_daft(
    bench: Bench, measure: str, file: Path, form: str, most: float, *, is_done: bool = False
) -> Row:
    seconds = bench.interleaved(
        {"shardfleet": partial(_ours, bench, file, form, is_done), "Daft": partial(_daft, bench, file, form)}
    )
    ratio = median(seconds["shardfleet"]) / median(seconds["Daft"])
    return Row(measure, seconds, f"at most {most:g} times Daft", ratio <= most, f"{ratio:.2f} times")


def _ours(bench: Bench, file: Path, form: str, is_done: bool) -> float:
    with bench.project() as project:
        words = configure_rows(project, file, **_KEYS[form])
        seconds = _seconds(project, *words)
        if is_done:
            seconds = _seconds(project, *words)
        _require_doubled(project.out / "data", file)
        return seconds


def _daft(bench: Bench, file: Path, form: str) -> float:
    with bench.project() as project:
        seconds = _seconds(
            project, sys.executable, "-m", "benchmarks.peers.daft_doubling", form, file, "made"
        )
        _require_doubled(project.folder / "made", file)
        return seconds


def _seconds(project: Project, *words: object) -> float:
    with Sandbox(project, *words) as sandbox:
        sandbox.command.wait()  # with a timeout it would poll
        seconds = time.monotonic() - sandbox.started
        sandbox.command.finish()
    return seconds


def _require_doubled(folder: Path, file: Path) -> None:
    output = pq.read_table(folder).sort_by("id")
    if not np.array_equal(output["double"], pq.read_table(file)["number"].to_numpy() * 2):
        raise RuntimeError(f"{folder} does not hold each row's result once.")
