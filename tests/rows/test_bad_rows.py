"""Finding the rows that fail, and blaming none without evidence."""

import asyncio
import threading
from collections import Counter

import pytest

from shardfleet import PermanentError, ShardfleetError
from shardfleet.rows import caller
from shardfleet.rows.pace import BatchSize
from tests.rows.helpers import jsonl, parquet, through, unchanged

OOM = "CUDA out of memory. Tried to allocate 2.00 GiB"


@pytest.fixture
def numbers(tmp_path):
    return parquet(tmp_path / "in.parquet", 100)


def failed(result):
    return [int(row.split()[-1]) for row, _ in result.failed_rows]


def raised(handler, *arguments, **keys):
    with pytest.raises(ShardfleetError) as caught:
        through(handler, *arguments, **keys)
    return caught.value.kind, str(caught.value)


def test_a_batch_is_halved_down_to_its_bad_rows_even_if_the_handler_changes_them(numbers):
    def handler(batch):
        ns = [row.pop("n") for row in batch]
        if {0, 41, 99} & set(ns):
            raise ValueError("bad")
        return [ValueError("alone") if n == 60 else {"m": n} for n in ns]

    result = through(handler, numbers, "batch", max_failed_rows="4%")
    assert failed(result) == [0, 41, 60, 99] and result.failed_rows[2][1] == "ValueError: alone"
    assert result.rows == [{"n": n, "m": n} for n in range(100) if n not in (0, 41, 60, 99)]
    kind, text = raised(handler, numbers, "batch", max_failed_rows=3)
    assert kind == "rows" and text.startswith(
        "4 rows failed, and max_failed_rows is 3. in.parquet, row 0: ValueError"
    )


def test_a_row_fails_with_all_of_its_items(numbers):
    class Chunks:
        def prepare(self, row):
            yield row["n"], 0
            if row["n"] == 3:
                raise OSError("page 2 is torn")
            yield row["n"], 1

        def __call__(self, batch):
            return [{"part": 1 // ((n, part) != (7, 1)) * part} for n, part in batch]

    result = through(Chunks, numbers, "batch", max_failed_rows=2)
    assert failed(result) == [3, 7]
    assert result.rows == [{"n": n, "part": part} for n in range(100) if n not in (3, 7) for part in (0, 1)]


@pytest.mark.parametrize("stage", ["prepare", "call"])
def test_a_process_that_has_broken_blames_no_row(numbers, stage):
    class Breaks:
        broken = False

        def step(self, where, row):
            self.broken |= where == stage and row["n"] == 95
            if self.broken and where == stage:
                raise RuntimeError("the engine is dead")

        def prepare(self, row):
            self.step("prepare", row)
            return row

        def __call__(self, row):
            self.step("call", row)
            return {}

    kind, text = raised(Breaks, numbers, max_failed_rows="100%", workers=1)
    assert kind == "exception" and "not left out as a bad row" in text and "the engine is dead" in text


def test_a_handler_that_never_passes_blames_no_row_unless_it_is_sure(numbers):
    def fails(error):
        def handler(row):
            raise error

        return handler

    assert "No row has succeeded" in raised(fails(ValueError()), numbers, max_failed_rows=100)[1]
    assert len(through(fails(PermanentError()), numbers, max_failed_rows=100).failed_rows) == 100
    assert raised(fails(PermanentError()), numbers)[0] == "permanent"
    assert raised(fails(RuntimeError("CUDA error: device-side assert triggered")), numbers)[0] == "gpu_error"


def test_rows_that_never_reached_the_call_do_not_vouch_for_it(numbers):
    class Broken:
        def prepare(self, row):
            yield from [row] * (row["n"] >= 50)

        def __call__(self, row):
            raise RuntimeError("the engine is dead")

    assert "No row has succeeded" in raised(Broken, numbers, max_failed_rows="100%")[1]


def test_a_column_that_no_row_has_is_the_recipes_fault_and_one_that_some_lack_is_theirs(tmp_path):
    path = jsonl(tmp_path / "in.jsonl", [{"id": n} | ({"Text": "x"} if n >= 40 else {}) for n in range(99)])
    kind, text = raised(
        lambda batch: [{"n": len(row["text"])} for row in batch], path, "batch", max_failed_rows=99
    )
    assert (
        kind == "recipe" and "asks for `text`, and the rows have id, Text" in text and "mean `Text`" in text
    )
    result = through(lambda row: {"n": len(row["Text"])}, path, max_failed_rows=40)
    assert result.failed_rows[0] == ("in.jsonl, line 1 (id 0)", "KeyError: 'Text'") and len(result.rows) == 59
    assert raised(unchanged, path, count=["tokens"])[0] == "recipe"


def test_a_value_that_cannot_be_written_fails_its_row_alone(tmp_path):
    path = jsonl(tmp_path / "in.jsonl", [{"t": "a"}, {"t": "\ud83d"}, {"t": "c"}, {"t": "d"}])
    result = through(lambda row: {"n": 2**70 if row["t"] == "c" else 1}, path, max_failed_rows=2)
    assert failed(result) == [2, 3] and [row["t"] for row in result.rows] == ["a", "d"]


@pytest.mark.parametrize("as_task", [False, True])
def test_calls_are_retried_and_timed_out(tmp_path, monkeypatch, as_task):
    monkeypatch.setattr(caller, "backoff", lambda tries: 0)
    tries, ended = Counter(), threading.Event()

    def outcome(row):
        tries[row["n"]] += 1
        if row["n"] == 1 and tries[1] < 2:
            raise ConnectionError
        return {"tries": tries[row["n"]]}

    def plain(row):
        return (outcome(row), row["n"] == 2 and ended.wait())[0]

    async def task(row):
        return (outcome(row), row["n"] == 2 and await asyncio.Event().wait())[0]

    path = parquet(tmp_path / "in.parquet", 4)
    result = through(task if as_task else plain, path, retries=1, timeout=0.5, max_failed_rows=1)
    ended.set()
    assert [row["tries"] for row in result.rows] == [1, 2, 1] and tries[2] == 2
    assert "longer than `timeout`" in result.failed_rows[0][1]


def test_one_item_too_large_for_the_card_fails_alone_and_batches_keep_their_size(numbers):
    sizes = []

    def handler(batch):
        if any(row["n"] == 5 for row in batch):
            raise RuntimeError(OOM)
        sizes.append(len(batch))
        return [{}] * len(batch)

    assert failed(through(handler, numbers, "batch", max_failed_rows=1)) == [5] and sizes[-3:] == [32, 32, 4]
    assert raised(handler, numbers, "batch")[0] == "oom"


def test_a_shrunken_batch_size_tries_to_grow_ever_more_rarely():
    size, tried_at = BatchSize(32, 32), []
    for call in range(6000):
        if size.now > 10:
            tried_at.append(call)
            size.did_not_fit(size.now)
        else:
            size.fitted()
    assert size.now == 8 and tried_at == [0, 1, 259, 1285, 5383]
