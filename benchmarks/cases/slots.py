"""An async handler that calls a server, which should stay full while shards end and begin."""

import json
import sys
from functools import partial
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from benchmarks.bench import PATIENCE, Bench, launch
from benchmarks.programs import uneven_server
from benchmarks.results import Result, Row
from benchmarks.row_runs import configure_rows, output_of, parts_of
from shardfleet.host.ports import free_port
from tests.support.waiting import wait_for

SLOTS = 256
_PER_SHARD = 500


class Trial(NamedTuple):
    full: float
    in_order: bool


def measure(bench: Bench) -> Result:
    count = bench.scaled(15_000, 2000)
    trials = bench.interleaved({"shardfleet": partial(_trial, bench, count)})["shardfleet"]
    full, in_order = [trial.full for trial in trials], [int(trial.in_order) for trial in trials]
    return Result(
        f"{count:,} rows in shards of {_PER_SHARD}, with `concurrency = {SLOTS}`, against a server on loopback "
        f"whose delays are log-normal, with a median of {uneven_server.MEDIAN:g} s and at most "
        f"{uneven_server.LONGEST:g} s. The server counts, from when it is first full to the last request's start.",
        [
            Row("Slots full, %", {"shardfleet": full}, "at least 95", median(full) >= 95),
            Row("Rows in input order (1 is yes)", {"shardfleet": in_order}, "1", all(in_order)),
        ],
    )


def _trial(bench: Bench, count: int) -> Trial:
    with bench.project() as project:
        port, ids = free_port(), list(range(count))
        server = launch(project, sys.executable, "-m", uneven_server.__name__, port, count)
        wait_for(lambda: "listening" in server.text, "the server to listen")
        words = configure_rows(
            project,
            project.write("in.jsonl", "".join(f'{{"id": {n}}}\n' for n in ids)),
            handler="benchmarks.programs.row_handlers:Ask",
            each="row",
            concurrency=SLOTS,
            params={"port": port},
            rows={"per_shard": _PER_SHARD},
        )
        launch(project, *words).finish(timeout=PATIENCE)
        wait_for(lambda: server.text.endswith("]]\n"), "the server's report")
        if len(parts_of(project)) != count // _PER_SHARD:
            raise RuntimeError(f"{project.out} does not have a file for every {_PER_SHARD} rows.")
        output = output_of(project).to_pydict()
        return Trial(
            _percent_full(json.loads(server.text.splitlines()[-1])), output["id"] == output["answer"] == ids
        )


def _percent_full(spans: list[tuple[float, float]]) -> float:
    changes = sorted([(came, 1) for came, _ in spans] + [(went, -1) for _, went in spans])
    held = list(accumulate(change for _, change in changes))
    if max(held) > SLOTS:
        raise RuntimeError(f"The server held {max(held)} requests at once.")
    # A run that never fills every slot is counted from its first request.
    start, end = changes[held.index(SLOTS) if SLOTS in held else 0][0], max(came for came, _ in spans)
    filled = sum(max(0, min(went, end) - max(came, start)) for came, went in spans)
    return 100 * filled / (SLOTS * (end - start))
