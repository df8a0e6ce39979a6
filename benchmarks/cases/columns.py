"""How processor time grows with the width of a table."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.bench import Bench
from benchmarks.results import Result, Row
from shardfleet.testing import run_shard

_MOST_GROWTH = 12  # ten, and what the processor's caches add

Handler = Callable[[list[dict[str, Any]]], Any]


def _one_column(batch: list[dict[str, Any]]) -> dict[str, list[int]]:
    return {"result": [1] * len(batch)}


def _every_column(batch: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{name: value + 1 for name, value in row.items()} for row in batch]


_JOBS: dict[str, tuple[str, Handler]] = {
    "Parquet, kept": ("parquet", _one_column),
    "Parquet, all changed": ("parquet", _every_column),
    "JSON Lines, kept": ("jsonl", _one_column),
    "CSV, kept": ("csv", _one_column),
}


def measure(bench: Bench) -> Result:
    narrow, wide = widths = bench.scaled((500, 5000), (20, 200))
    count = bench.scaled(2000, 100)
    rows = []
    for job, (suffix, handler) in _JOBS.items():
        files = {width: _write(bench.folder / f"wide-{width}.{suffix}", count, width) for width in widths}
        seconds = bench.interleaved(
            {f"{width:,} columns": partial(_seconds, handler, file) for width, file in files.items()}
        )
        less, more = map(median, seconds.values())
        target, met = f"at most {_MOST_GROWTH} times", more <= _MOST_GROWTH * less
        rows.append(Row(f"Processor seconds, {job}", seconds, target, met, f"{more / less:.1f} times"))
    return Result(
        f"`run_shard` takes {count:,} rows of {narrow:,} or {wide:,} columns of whole numbers through a batch "
        "handler, which adds one column or changes all of them.",
        rows,
    )


def _write(file: Path, count: int, width: int) -> Path:
    table = pa.table({f"column_{number}": range(count) for number in range(width)})
    if file.suffix == ".parquet":
        pq.write_table(table, file)
    elif file.suffix == ".csv":
        pyarrow.csv.write_csv(table, file)
    else:
        file.write_text("".join(f"{json.dumps(row)}\n" for row in table.to_pylist()))
    return file


def _seconds(handler: Handler, file: Path) -> float:
    began = time.process_time()
    run_shard(handler, file, each="batch")
    return time.process_time() - began
