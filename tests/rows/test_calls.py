"""What a row handler is given, what it may return, and what is written."""

import asyncio
import json
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardfleet import Run, ShardfleetError
from shardfleet.rows import pace
from shardfleet.testing import run_shard
from tests.rows.helpers import jsonl, parquet, rows_in, through


@pytest.fixture
def numbers(tmp_path):
    return parquet(tmp_path / "in.parquet", 100)


RETURNS = {
    "dicts": lambda ns: [{"twice": 2 * n} for n in ns],
    "lists": lambda ns: {"twice": [2 * n for n in ns]},
    "numpy": lambda ns: {"twice": 2 * np.array(ns)},
    "arrow": lambda ns: {"twice": pa.array([2 * n for n in ns])},
    "table": lambda ns: pa.table({"twice": [2 * n for n in ns]}),
    "now one, now another": lambda ns: (
        {"twice": 2 * np.array(ns)} if ns[0] % 64 else [{"twice": 2 * n} for n in ns]
    ),
}


@pytest.mark.parametrize("form", RETURNS)
def test_a_batch_returns_results_or_columns(numbers, form):
    result = through(
        lambda batch: RETURNS[form]([row["n"] for row in batch]), numbers, "batch", count=["twice"]
    )
    assert result.rows == [{"n": n, "twice": 2 * n} for n in range(100)]
    assert result.counts == {"rows_in": 100, "rows_out": 100, "rows_failed": 0, "twice": 9900}


def test_arrow_batches_span_row_groups(tmp_path):
    seen = []

    def handler(batch):
        seen.append((type(batch), len(batch)))
        return {"same": batch["n"]}

    result = through(
        handler, parquet(tmp_path / "in.parquet", 70, row_group_size=10), "batch", batch_as="arrow"
    )
    assert result.rows == [{"n": n, "same": n} for n in range(70)]
    assert seen == [(pa.RecordBatch, 32), (pa.RecordBatch, 32), (pa.RecordBatch, 6)]


def test_a_buffer_that_the_handler_fills_again_does_not_change_earlier_results(numbers):
    buffer = np.zeros((10, 3), np.float32)

    def handler(batch):
        buffer[:] = [[row["n"]] for row in batch]
        return {"vector": buffer, "views": list(buffer)}

    result = through(handler, numbers, "batch", batch_size=10, count=["vector"])
    assert all(row["vector"] == row["views"] == [row["n"]] * 3 for row in result.rows)
    assert pq.read_schema(result.output).field("vector").type == pa.list_(pa.float32(), 3)
    assert result.counts["vector"] == 300


def test_kept_columns_are_the_inputs_whatever_the_handler_does_to_its_row(tmp_path):
    def handler(row):
        row.pop("tags").append("mine")
        return None if row["n"] == 1 else {"n": f"#{row['n']}"}

    path = jsonl(tmp_path / "in.jsonl", [{"n": n, "tags": ["a"]} for n in range(3)])
    assert through(handler, path).rows == [{"n": "#0", "tags": ["a"]}, {"n": "#2", "tags": ["a"]}]


def test_bytes_are_kept_only_when_asked_for_and_only_wanted_columns_are_given(tmp_path):
    path = parquet(tmp_path / "in.parquet", n=[1], image=[{"bytes": b"x"}], text=["t"])

    def names(row):
        return {"given": list(row)}

    assert through(names, path).rows == [{"n": 1, "text": "t", "given": ["n", "image", "text"]}]
    assert through(names, path, columns=["image"], keep=["image"]).rows == [
        {"image": {"bytes": b"x"}, "given": ["image"]}
    ]


def test_a_generator_gives_any_number_of_items_and_like_sizes_share_a_batch(numbers):
    batches = []

    class Chunks:
        def prepare(self, row):
            yield from ("x" * ((row["n"] * 7 + part) % 10) for part in range(row["n"] % 3))

        def size(self, item):
            return len(item)

        def __call__(self, batch):
            batches.append([len(item) for item in batch])
            return {"length": np.array(batches[-1])}

    result = through(Chunks, numbers, "batch", batch_size=10, workers=3)
    assert result.rows == [
        {"n": n, "length": (n * 7 + part) % 10} for n in range(100) for part in range(n % 3)
    ]
    lengths = [length for batch in batches for length in batch]
    assert lengths == sorted(lengths, reverse=True) and len(batches) == 10


def test_preparing_runs_ahead_of_the_call_but_only_as_far_as_its_bytes_allow(tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "READY_BYTES", 10_000)
    made, ahead, next_is_ready = [], [], threading.Event()

    class Frames:
        def prepare(self, row):
            for _ in range(500):
                made.append(None)
                if len(made) > 4:
                    next_is_ready.set()
                yield b"x" * 5000

        def __call__(self, batch):
            assert next_is_ready.wait(30)
            ahead.append(len(made) - 4 * len(ahead))
            return [{} for _ in batch]

    assert len(through(Frames, parquet(tmp_path / "in.parquet", 1), "batch", batch_size=4).rows) == 500
    assert max(ahead) <= 3 * 4 + 1


def test_a_slow_row_holds_back_reading_and_not_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "UNWRITTEN_BYTES", 1)
    result = through(
        lambda batch: [{}] * len(batch), parquet(tmp_path / "in.parquet", 50, row_group_size=7), "batch"
    )
    assert [row["n"] for row in result.rows] == list(range(50))


def test_the_call_runs_on_the_thread_that_built_the_handler(numbers):
    class Model:
        def __init__(self):
            self.thread = threading.get_ident()

        def __call__(self, row):
            return {"same": threading.get_ident() == self.thread}

    assert {row["same"] for row in through(Model, numbers).rows} == {True}


def test_threads_and_tasks_fill_their_slots_and_rows_keep_their_order(numbers):
    barrier = threading.Barrier(4, timeout=30)
    assert len(through(lambda row: {"place": barrier.wait()}, numbers, concurrency=4).rows) == 100

    class Client:
        def __init__(self):
            self.waiting, self.full, self.last = 0, asyncio.Event(), asyncio.Event()

        async def __call__(self, row):
            if row["n"] < 50:
                self.waiting += 1
                if self.waiting == 50:
                    self.full.set()
                await self.full.wait()
            if row["n"] == 0:  # the first ends last
                await self.last.wait()
            if row["n"] == 99:
                self.last.set()
            return {"m": row["n"]}

    assert through(Client, numbers, concurrency=50).rows == [{"n": n, "m": n} for n in range(100)]


@pytest.mark.parametrize(
    ("each", "returned", "words"),
    [
        ("batch", [{}] * 31, "31 results for a batch of 32"),
        ("batch", {"a": [1] * 33}, "33 values in the column `a` for a batch of 32"),
        ("batch", {"a": "x" * 32}, "one str as the column `a`"),
        ("batch", None, "returned None"),
        ("batch", ["cat"] * 32, "type str as a result"),
        ("row", [{}], "type list as a result"),
        ("row", {1: 2}, "a column named 1"),
    ],
)
def test_a_result_of_the_wrong_shape_is_the_recipes_fault(numbers, each, returned, words):
    with pytest.raises(ShardfleetError, match=words) as caught:
        through(lambda _: returned, numbers, each, max_failed_rows="100%")
    assert caught.value.kind == "recipe"


def test_json_lines_are_written_as_given(tmp_path):
    path = jsonl(tmp_path / "in.jsonl", [{"id": 1, "body": {"a": 1}}, {"id": "é", "body": {"b": "\ud83d"}}])
    result = run_shard(lambda row: {"v": np.array([1, np.nan])}, path, each="row", suffix=".jsonl")
    assert [json.loads(line) for line in result.output.read_text().splitlines()] == [
        {"id": 1, "body": {"a": 1}, "v": [1, None]},
        {"id": "é", "body": {"b": "\ud83d"}, "v": [1, None]},
    ]


def test_a_checkpoint_holds_whole_rows_and_their_failures(tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "WRITE_BYTES", 1)
    path, seen = parquet(tmp_path / "in.parquet", 3000), []

    class Pairs:
        def prepare(self, row):
            seen.append(row["n"])
            yield from (1 / (row["n"] - 2), 2)

        def __call__(self, batch):
            return {"item": batch}

    keys = {"each": "batch", "rows": {"checkpoint_every": 0, "max_failed_rows": 1, "batch_size": 3}}
    whole = run_shard(Pairs, path, **keys)
    checkpoint = next(one for one in whole.checkpoints if one.counts["rows_failed"])
    seen.clear()
    resumed = run_shard(Pairs, path, checkpoint=checkpoint, **keys)
    assert sorted(seen) == list(range(checkpoint.counts["rows_in"], 3000))
    assert (rows_in(resumed.output), resumed.counts) == (rows_in(whole.output), whole.counts)
    assert resumed.failed_rows == whole.failed_rows != []
    with pytest.raises(ShardfleetError, match="1 row failed, and max_failed_rows is 0"):
        run_shard(Pairs, path, checkpoint=checkpoint, each="batch")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"each": "shard", "rows": {"batch_size": 8}}, r"is for row handlers"),
        ({"split": "1MB"}, "per_shard"),
        ({"suffix": ".csv"}, '".parquet", ".jsonl" or ".tar"'),
        ({"rows": {"max_failed_rows": 0.5}}, 'such as "1%"'),
        ({"rows": {"batchsize": 1}}, "Did you mean `batch_size`"),
        ({"table": {"file": "url"}}, "column in braces"),
        ({"data_dir": "../up"}, "leaves the output folder"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, words):
    with pytest.raises(ShardfleetError, match=words):
        Run(**{"handler": "h.py:f", "each": "batch", "input": "in", "output": "out"} | keys)


def test_only_what_decides_the_rows_is_in_the_recipe():
    def recipe(**keys):
        return Run(handler="h.py:f", input="in", output="out", **keys).recipe

    assert recipe(each="shard", data_dir=".") == recipe()
    tuned = {"batch_size": 4, "workers": 2, "max_failed_rows": "1%", "count": ["a"]}
    assert recipe(
        each="row", rows=tuned, fetch={"parallel": 2}, suffix="parquet", data_dir="data/"
    ) == recipe(each="row")
    assert recipe(each="row", rows={"keep": []}) != recipe(each="row") != recipe(each="batch")
