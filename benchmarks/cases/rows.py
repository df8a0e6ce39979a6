"""A trivial batch handler, where the cost per row is all that there is."""

from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.bench import Bench, seconds_for
from benchmarks.results import Result, Row
from benchmarks.row_runs import configure_rows, first_call_to_last_output, output_of
from benchmarks.sandbox import Sandbox

_HANDLER = "benchmarks.programs.row_handlers:Trivial"
_GROUP = 20_000


class Cost(NamedTuple):
    seconds: float
    handler_megabytes: float
    all_megabytes: float


def measure(bench: Bench) -> Result:
    small, large = sizes = bench.scaled((300_000, 3_000_000), (10_000, 100_000))
    rows = []
    for layout, group in (("many row groups", _GROUP), ("one row group", large)):
        files = {
            size: write_numbers(bench.folder / f"rows-{size}-{group}.parquet", size, group) for size in sizes
        }
        costs = bench.interleaved(
            {f"{n:,} rows": partial(_cost, bench, file, n) for n, file in files.items()}
        )
        rates = {
            "shardfleet": [large / cost.seconds for cost in costs[f"{large:,} rows"]],
            "plain loop": [large / seconds_for(partial(_loop, files[large])) for _ in range(bench.repeats)],
        }
        met = median(rates["shardfleet"]) >= min(200_000, median(rates["plain loop"]) / 2)
        rows += [
            Row(f"Rows a second, {layout}", rates, "200,000, or half of the loop if that is less", met),
            _growth(f"Seconds, {layout}", costs, "seconds", 11),
            _growth(f"Handler's peak RSS, MB, {layout}", costs, "handler_megabytes", 1.2),
            _growth(f"Peak PSS of all processes, MB, {layout}", costs, "all_megabytes"),
        ]
    return Result(
        f"One consumer doubles a number in a Parquet file of {small:,} or {large:,} rows and four small columns, in "
        f"row groups of {_GROUP:,} or in one, with default settings, timed from the first call to the last "
        "output. The plain loop only reads the larger file and builds its dicts. All processes includes servers.",
        rows,
    )


def _growth(measure: str, costs: dict[str, list[Cost]], field: str, most: float | None = None) -> Row:
    figures = {name: [getattr(cost, field) for cost in trials] for name, trials in costs.items()}
    small, large = map(median, figures.values())
    target, met = (f"at most {most:g} times", large <= small * most) if most else ("", None)
    return Row(measure, figures, target, met, f"{large / small:.2f} times")


def write_numbers(file: Path, count: int, group: int) -> Path:
    random = np.random.default_rng(0)
    columns = {
        "id": np.arange(count),
        "number": random.integers(0, 10**6, count),
        "score": random.random(count),
        "name": pa.array(random.integers(0, 10**12, count)).cast(pa.string()),
    }
    pq.write_table(pa.table(columns), file, row_group_size=group)
    return file


def _loop(file: Path) -> None:
    for batch in pq.ParquetFile(file).iter_batches(4096):
        batch.to_pylist()


def _cost(bench: Bench, file: Path, count: int) -> Cost:
    with bench.project() as project:
        words = configure_rows(
            project, file, handler=_HANDLER, each="batch", params={"folder": str(project.folder)}
        )
        with Sandbox(project, *words) as sandbox:
            sandbox.watch(sample_every=0.5)
            sandbox.command.finish()
        output = output_of(project)
        in_order = np.array_equal(output["id"], np.arange(count))
        if not (in_order and np.array_equal(output["double"], output["number"].to_numpy() * 2)):
            raise RuntimeError(f"{project.out} does not hold each row's result once, in order.")
        peak = int((project.folder / "peak-bytes").read_text())
        return Cost(first_call_to_last_output(project), peak / 1e6, sandbox.peak_bytes / 1e6)
