"""Quick rows reach a row handler's thread in groups, which the handler cannot tell."""

from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfleet import RetryLater
from shardfleet.rows import pace
from shardfleet.rows.caller import Caller
from shardfleet.rows.spool import Segment, Spool, add_origin
from tests.rows.helpers import parquet, through

ROWS = 3000


@pytest.fixture
def numbers(tmp_path, monkeypatch):
    """The groups are of a size that does not depend on this machine's speed."""
    groups = []
    call = Caller._call_with_each_row
    monkeypatch.setattr(pace, "rows_in_a_group", lambda seconds: 50)
    monkeypatch.setattr(Caller, "_call_with_each_row", lambda *given: groups.append(1) or call(*given))
    yield parquet(tmp_path / "in.parquet", ROWS, row_group_size=500)
    assert groups


@pytest.mark.parametrize(("seconds", "rows"), [(0, 1024), (1e-6, 1024), (1e-4, 50), (0.004, 1), (60, 1)])
def test_a_group_holds_a_few_milliseconds_of_work(seconds, rows):
    assert pace.rows_in_a_group(seconds) == rows


@pytest.mark.parametrize("group_seconds", [60, 0], ids=["quick", "turned slow"])
def test_each_row_is_called_once_whatever_its_neighbours_do(numbers, monkeypatch, group_seconds):
    monkeypatch.setattr(pace, "GROUP_SECONDS", group_seconds)
    calls = Counter()
    result = {"list": []}

    def handler(row):
        n = row.pop("n")
        calls[n] += 1
        if n % 700 == 699:
            raise ValueError(f"bad {n}")
        result["twice"] = 2 * n
        result["list"][:] = [n]
        return None if n % 7 == 0 else result

    made = through(handler, numbers, "row", max_failed_rows=4)
    kept = [n for n in range(ROWS) if n % 7 and n % 700 != 699]
    assert made.rows == [{"n": n, "twice": 2 * n, "list": [n]} for n in kept]
    assert made.counts["rows_failed"] == 4
    assert calls == Counter(range(ROWS))


@pytest.mark.parametrize("error", [ConnectionError(), RetryLater(0.01)])
def test_only_the_row_that_raised_is_tried_again(numbers, error):
    calls = Counter()

    def handler(row):
        calls[row["n"]] += 1
        if row["n"] == 2025 and calls[2025] == 1:
            raise error
        return {"twice": 2 * row["n"]}

    made = through(handler, numbers, "row", retries=1)
    assert made.rows == [{"n": n, "twice": 2 * n} for n in range(ROWS)]
    assert calls == Counter([*range(ROWS), 2025])


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 4), st.integers(0, 3), st.booleans())))
def test_rows_keep_their_names_in_a_checkpoint_however_their_places_run(tmp_path_factory, pieces):
    origins, names = [], []
    for prefix, start, count, is_listed in pieces:
        places = range(start, start + count)
        add_origin(origins, prefix, list(places) if is_listed else places)
        names += [f"{prefix}{place}" for place in places]
    spool = Spool(tmp_path_factory.mktemp("spool") / "rows", None)
    spool.add(
        Segment(len(names), [], [], origins, pa.record_batch({"name": pa.array(names, pa.string())}), [])
    )
    assert [segment.row_names() for segment in spool.segments()] == [names]
