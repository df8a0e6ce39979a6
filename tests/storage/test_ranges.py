"""Remote Parquet, in few requests and little memory."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfleet.storage import ranges
from tests.rows.helpers import through, unchanged

GROUPS = 6


@pytest.fixture
def table(site):
    numbers = range(GROUPS * 100)
    columns = {f"c{n}": [f"{n}-{row}" for row in numbers] for n in range(8)}
    columns |= {
        "point": [{"x": row, "y": [row]} for row in numbers],
        "large": [os.urandom(4096) for _ in numbers],
    }
    pq.write_table(table := pa.table(columns), sink := pa.BufferOutputStream(), row_group_size=100)
    site.files["t.parquet"] = sink.getvalue().to_pybytes()
    return table


def sizes_asked_for(site):
    """Apart from the footer."""
    spans = [one.range.removeprefix("bytes=").split("-") for one in site.requests if one.range]
    last = len(site.files["t.parquet"]) - 1
    return [int(end) + 1 - int(start) for start, end in spans if int(end) < last]


def test_a_row_group_is_one_request(site, table):
    rows = through(unchanged, f"{site.url}/t.parquet").rows
    assert rows == table.drop_columns("large").to_pylist()
    assert len(sizes_asked_for(site)) <= GROUPS + 1  # the publish looks at the first rows


def test_a_large_column_that_is_not_wanted_is_not_fetched(site, table):
    rows = through(unchanged, f"{site.url}/t.parquet", columns=["c1", "c6", "point"]).rows
    assert rows == table.select(["c1", "c6", "point"]).to_pylist()
    assert len(sizes_asked_for(site)) <= GROUPS + 1
    assert sum(sizes_asked_for(site)) < len(site.files["t.parquet"]) / 10


def test_what_is_over_the_memory_bound_is_read_by_itself(site, table, monkeypatch):
    monkeypatch.setattr(ranges, "MOST_HELD", 100_000)
    rows = through(unchanged, f"{site.url}/t.parquet", keep=table.column_names).rows
    assert rows == table.to_pylist()
    assert 2 * GROUPS <= len(sizes_asked_for(site)) <= 2 * GROUPS + 2


@given(st.lists(st.tuples(st.integers(0, 400_000), st.integers(1, 400_000))), st.integers(0, 2_000_000))
def test_merged_ranges_keep_within_the_bound_and_cover_all_that_fits(steps, most):
    spans, at = [], 0
    for gap, size in steps:
        spans.append((at + gap, at := at + gap + size))
    merged = ranges.merged(spans, most)
    assert sum(end - start for start, end in merged) <= most
    if sum(size for _, size in steps) <= most:
        assert all(any(first <= start and end <= last for first, last in merged) for start, end in spans)
