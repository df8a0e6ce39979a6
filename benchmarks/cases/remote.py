"""Parquet on a distant server, where each request costs a round trip."""

import time
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.bench import Bench
from benchmarks.results import Result, Row
from shardfleet.testing import run_shard
from tests.support.web import WebServer

_DELAY = 0.05
_COLUMNS, _GROUPS = 10, 22


def measure(bench: Bench) -> Result:
    group = bench.scaled(16_384, 256)
    random = np.random.default_rng(0)
    table = pa.table({f"c{number}": random.random(_GROUPS * group) for number in range(_COLUMNS)})
    pq.write_table(table, sink := pa.BufferOutputStream(), row_group_size=group)
    data = sink.getvalue().to_pybytes()
    with WebServer() as stores:
        stores.files["table.parquet"], stores.delay = data, _DELAY
        trials = bench.interleaved({"shardfleet": partial(_read, stores)})["shardfleet"]
    requests, seconds = (list(figures) for figures in zip(*trials, strict=True))
    return Result(
        f"`run_shard` takes {len(data) / 2**20:.0f} MiB of Parquet, in {_COLUMNS} columns and {_GROUPS} row groups, "
        f"from a web server that answers after {_DELAY * 1000:.0f} ms. Requests include those for sizes and footers.",
        [
            Row(
                "Requests", {"shardfleet": requests}, "under two a row group", median(requests) < 2 * _GROUPS
            ),
            Row("Seconds", {"shardfleet": seconds}),
        ],
    )


def _first_column(batch: Any) -> dict[str, Any]:
    return {"first": batch["c0"]}


def _read(stores: WebServer) -> tuple[float, float]:
    stores.requests.clear()
    began = time.monotonic()
    rows = {"batch_as": "arrow", "batch_size": 4096}
    run_shard(_first_column, f"{stores.url}/table.parquet", each="batch", rows=rows)
    return len(stores.requests), time.monotonic() - began
