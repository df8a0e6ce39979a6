"""The hashes of rows, their join, and the cutting of a table that has changed."""

import gzip
import json
import random
from collections import defaultdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfleet.inputs.discovery import discover, sharder_for, sources_of
from shardfleet.inputs.rows.hashes import read_hashes
from shardfleet.inputs.rows.reader import RowReader
from shardfleet.output.row_records import HASH_BYTES, split_hashes
from shardfleet.planning import row_join
from shardfleet.tables.digests import ColumnDigest
from tests.inputs.helpers import run_in

NUMBERS = st.lists(st.integers(0, 12), max_size=40)


@given(NUMBERS.filter(len), NUMBERS)
def test_an_old_row_serves_one_row_at_most_and_in_order(new, old):
    def hashes(numbers):
        return row_join.as_array(b"".join(random.Random(n).randbytes(HASH_BYTES) for n in numbers))

    free = defaultdict(list)
    for position, number in enumerate(old):
        free[number].append(position)
    wanted = [free[number].pop(0) if free[number] else None for number in new]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_join, "_ROWS_AT_ONCE", 8)
        assert row_join.matches(hashes(new), hashes(old)).to_pylist() == wanted


def save(path, rows):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=3)
    elif path.suffix == ".csv":
        path.write_text("n,text\n" + "".join(f"{row['n']},{row['text']}\n" for row in rows))
    else:
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def hashes_of(folder, name, rows, **keys):
    save(folder / name, rows)
    run = run_in(folder, each="batch", input=name, rows=keys)
    [shard] = discover(run, list, sharder_for(run, None))
    hashes = read_hashes(run, RowReader(sources_of(run), run), shard)
    return split_hashes(bytes(hashes.rows)), hashes.input_hash()


def test_a_row_has_one_hash_in_every_format_and_it_is_of_what_the_handler_sees(tmp_path):
    rows = [{"text": "a", "tags": ["x"], "note": 1}, {"text": "b", "tags": [], "note": 2}]
    noted = [row | {"note": 3} for row in rows]
    keys = {"columns": ["tags", "text"], "keep": ["note"]}
    found = [
        hashes_of(tmp_path, name, one, **keys) for name in ("a.jsonl", "a.parquet") for one in (rows, noted)
    ]
    assert len({tuple(hashes) for hashes, _ in found}) == 1 and len({whole for _, whole in found}) == 4


@pytest.mark.parametrize("batch_as", ["list", "arrow"])
def test_values_that_differ_have_other_hashes(tmp_path, batch_as):
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        None,
        [1],
        [1.0],
        [1, None],
        [[1]],
        {"a": 1},
        {"b": 1},
        ["a", "b"],
        ["ab"],
    ]
    found = [hashes_of(tmp_path, "a.parquet", [{"v": value}], batch_as=batch_as)[0][0] for value in values]
    assert len(set(found)) == len(values)


@pytest.mark.parametrize(
    "values",
    [
        [1, None, 3, 4],
        ["a", "", None, "bc"],
        [[1.5], None, [], [2.5, None]],
        [{"a": "x"}, None, {"a": None}, {"a": "y"}],
    ],
)
def test_a_kept_columns_hash_ignores_batches_and_sees_every_value(values):
    def digest(values, cut):
        column = pa.array(values)
        found = ColumnDigest()
        found.add("c", column[:cut]), found.add("c", column[cut:])
        return found.digest()

    assert len({digest(values, cut) for cut in range(5)}) == 1
    assert len({digest(values[at:] + values[:at], 2) for at in range(4)}) == 4


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".csv", ".parquet"])
@pytest.mark.parametrize("seed", range(5))
def test_changed_tables_are_read_whole_and_appending_leaves_every_shard_as_it_was(tmp_path, suffix, seed):
    chance = random.Random(seed)
    numbers = iter(range(10**6))

    def more(count):
        return [
            {"n": str(n), "text": "x" * chance.randint(1, 9)} for n in [next(numbers) for _ in range(count)]
        ]

    tables = {f"in/{name}{suffix}": more(chance.choice([1, 2, 20])) for name in "abcd"}
    run = run_in(tmp_path, each="row", input="in", rows={"per_shard": 6})
    reader = RowReader(sources_of(run), run)
    known, survey, before, counts, only_appended = [], None, {}, {}, False
    for _ in range(8):
        for name, rows in tables.items():
            save(tmp_path / name, rows)
        sharder = sharder_for(run, survey, rows_read=lambda shard: counts[shard.id])  # noqa: B023
        known, survey = list(discover(run, known.copy, sharder)), sharder.survey
        counts = {shard.id: read_hashes(run, reader, shard).input_rows for shard in known}
        now = {shard.id: numbers_in(reader, shard) for shard in known}
        assert sorted(n for held in now.values() for n in held) == sorted(
            row["n"] for rows in tables.values() for row in rows
        )
        assert [sharder.count(shard) for shard in known] == [len(held) for held in now.values()]
        assert not only_appended or before.items() <= now.items()
        before, only_appended = now, chance.random() < 0.5
        rows = chance.choice(list(tables.values()))
        at = len(rows) if only_appended else chance.randrange(len(rows))
        rows[at : at + chance.randint(0, 9)] = more(chance.choice([1, 2, 15]))


def numbers_in(reader, shard):
    blocks = [block.rows for _, block in reader.blocks(shard.inputs, shard.fields)]
    return [row["n"] for rows in blocks for row in (rows if type(rows) is list else rows.to_pylist())]
