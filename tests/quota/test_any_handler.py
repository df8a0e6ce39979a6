"""`[quota]` and RetryLater, for handlers of the user's own."""

import json

import pyarrow.parquet as pq
import pytest

from shardfleet import RetryLater
from shardfleet.testing import run_shard


@pytest.fixture
def numbers(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in range(12)))
    return tmp_path / "in.jsonl"


@pytest.mark.parametrize("way", ["thread", "task", "in a batch"])
def test_retry_later_is_a_wait_and_no_failure(numbers, way):
    asked = []

    def double(row):
        asked.append(row["n"])
        if row["n"] % 5 == 0 and asked.count(row["n"]) <= 2:
            raise RetryLater(0.01)
        return {"double": 2 * row["n"]}

    async def awaited(row):
        return double(row)

    def result_or_error(row):
        try:
            return double(row)
        except RetryLater as error:
            return error

    handler = {
        "thread": double,
        "task": awaited,
        "in a batch": lambda rows: list(map(result_or_error, rows)),
    }[way]
    result = run_shard(handler, numbers, each="batch" if way == "in a batch" else "row", concurrency=3)
    assert pq.read_table(result.output)["double"].to_pylist() == list(range(0, 24, 2))
    assert len(asked) == 12 + 2 * 3


def test_a_shard_that_is_told_to_wait_begins_again_with_nothing_counted(numbers):
    tries = []

    def append(shard):
        tries.append(list(shard.scratch.iterdir()))
        (shard.scratch / "left").touch()
        with shard.output.open("a") as output:
            output.write("once")
        shard.count(rows=1)
        if len(tries) < 3:
            raise RetryLater(0)

    result = run_shard(append, numbers)
    assert (result.output.read_text(), result.counts, tries) == ("once", {"rows": 1}, [[], [], []])


def test_a_cap_on_a_column_stops_the_rows_and_raising_it_repeats_none(project):
    project.write("in.jsonl", "".join(json.dumps({"n": n}) + "\n" for n in range(60)))
    project.module("""
        def f(row):
            note("start", shard=row["n"])
            return {"credits": 2}
    """)
    rows = {"count": ["credits"], "per_shard": 20}
    project.configure(
        input="in.jsonl", each="row", rows=rows, concurrency=4, consumers=2, quota={"credits": 51}
    )
    assert "cap of 51 credits" in project.cli("run", "run.toml", expect=5).stdout
    calls = project.starts().total()
    assert calls in (25, 26)  # nobody knows what a consumer's first call will cost
    assert project.status().spent == {"calls": calls, "credits": 2 * calls}
    project.cli("run", "run.toml", "--quota", "credits=120")
    assert project.starts() == dict.fromkeys(range(60), 1)


def test_a_shard_handlers_cap_counts_its_failed_calls_too(project):
    project.setup(6, "if shard.id == 's001.txt': raise ValueError", max_attempts=2, quota={"calls": 4})
    project.cli("run", "run.toml", expect=5)
    assert project.starts().total() == project.status().counts["calls"] == 4
    assert (
        "did not count"
        in project.cli("run", "run.toml", "--quota", "calls=9", "--quota", "row=9", expect=5).stdout
    )
