"""Whatever the table, the limits and the failures, the pipeline writes what a plain loop would."""

from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardfleet.rows import pace, writer
from shardfleet.testing import run_shard
from tests.rows import planned
from tests.rows.helpers import needs_null_vectors
from tests.support import arrow_data
from tests.support.arrow_data import comparable

PASSING = ["good", "dropped", "shadows", "nulls", "whole", "copies"]
FAILING = ["bad call", "returns an error", "unwritable"]


def reference_loop(rows, plan):
    output, failed = [], []
    for row, (items, fate) in zip(rows, plan, strict=True):
        if fate in ("bad prepare", "will not unpickle") or (items and fate in FAILING):
            failed.append(f"in.arrow, row {row['n']}")
            continue
        for part in range(items):
            if (result := planned.result_for(row, fate, part)) is not None:
                output.append(row | result)
    return output, failed


@st.composite
def jobs(draw, fates):
    plan = draw(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(fates)), max_size=24))
    plan.insert(len(plan) // 2, (1, "good"))
    column = draw(arrow_data.arrays(draw(arrow_data.types), len(plan)))
    table = pa.table({"n": range(len(plan)), "text": [f"row {n}" for n in range(len(plan))], "any": column})
    return {
        "table": table,
        "plan": plan,
        "handler": draw(st.sampled_from([planned.Planned, planned.Sorting, planned.Async])),
        "rows": {"batch_size": draw(st.integers(1, 6)), "workers": draw(st.integers(1, 2))},
        "concurrency": draw(st.integers(1, 4)),
        "fits": draw(st.integers(1, 8)),
        "block": draw(st.integers(1, 30)),
        "tight": draw(
            st.sets(st.sampled_from(["RAW_BYTES", "READY_BYTES", "UNWRITTEN_BYTES", "WRITE_BYTES"]))
        ),
        "killed_at": draw(st.floats(0, 1, exclude_max=True)),
    }


def check(job, folder, pool):
    table, plan = job["table"], job["plan"]
    with pa.ipc.new_file(folder / "in.arrow", table.schema) as arrow:
        arrow.write_table(table, max_chunksize=job["block"])
    rows = {"pool": pool, "max_failed_rows": "100%", "keep": table.column_names, "checkpoint_every": 0}
    keys = {
        "each": "batch",
        "rows": job["rows"] | rows,
        "concurrency": job["concurrency"],
        "params": {"plan": plan, "fits": job["fits"], "folder": str(folder)},
    }
    with (
        mock.patch.dict(vars(pace), dict.fromkeys(job["tight"], 1)),
        mock.patch.object(writer, "_TICK", 0.001),
    ):
        results = [run_shard(job["handler"], folder / "in.arrow", **keys)]
        saved = [one for one in results[0].checkpoints if one.counts["rows_in"] <= plan.index((1, "good"))]
        if saved:  # as if it had been killed then, with a good row still to come
            checkpoint = saved[int(job["killed_at"] * len(saved))]
            results.append(run_shard(job["handler"], folder / "in.arrow", checkpoint=checkpoint, **keys))
    output, failed = reference_loop(table.to_pylist(), plan)
    for result in results:
        assert comparable(pq.read_table(result.output).to_pylist()) == comparable(output)
        assert [row for row, _ in result.failed_rows] == failed
        assert result.counts == {"rows_in": len(plan), "rows_out": len(output), "rows_failed": len(failed)}


@needs_null_vectors
@given(jobs([*PASSING, *PASSING, *FAILING, "bad prepare"]))
def test_the_rows_are_those_of_a_plain_loop(tmp_path_factory, job):
    check(job, tmp_path_factory.mktemp("any"), "threads")


@needs_null_vectors
@pytest.mark.slow
@settings(max_examples=10)
@given(jobs([*PASSING, *PASSING, *FAILING, "bad prepare", "killed once", "will not unpickle"]))
@pytest.mark.exhaustive
def test_they_are_with_a_pool_of_processes_too(tmp_path_factory, job):
    check(job, tmp_path_factory.mktemp("any"), "processes")
