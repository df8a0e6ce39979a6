"""The bytes by which Arrow rows are hashed."""

import datetime
from decimal import Decimal

import msgpack
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfleet.tables.row_bytes import rows_as_bytes

PACK = msgpack.Packer(default=repr).pack
COLUMNS = {
    pa.int64(): st.integers(-2, 2),
    pa.float64(): st.sampled_from([0.5, 1.0]),
    pa.bool_(): st.booleans(),
    pa.string(): st.text("a\0", max_size=2),
    pa.binary(): st.sampled_from([b"", b"\xc0", b"\xc1", b"a"]),
    pa.date32(): st.sampled_from([datetime.date(2020, 1, 1), datetime.date(1970, 1, 1)]),
    pa.decimal128(3, 1): st.sampled_from([Decimal("1.0"), Decimal("1.5")]),
    pa.list_(pa.float32()): st.lists(st.sampled_from([0.0, 1.0]), max_size=2),
    pa.list_(pa.string()): st.lists(st.text("a", max_size=1), max_size=2),
}


def as_bytes(*columns):
    return list(rows_as_bytes(pa.record_batch(list(columns), [str(at) for at in range(len(columns))]), PACK))


@given(st.data())
def test_rows_get_the_same_bytes_just_when_their_values_agree_however_they_are_cut(data):
    types = data.draw(st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=3))
    row = st.tuples(*(st.none() | COLUMNS[kind] for kind in types))
    rows = data.draw(st.lists(row, min_size=1, max_size=12))
    columns = [pa.array(values, kind) for values, kind in zip(zip(*rows, strict=True), types, strict=True)]
    found = as_bytes(*columns)
    for at, one in enumerate(rows):
        assert [found[at] == other for other in found] == [one == other for other in rows]
        assert as_bytes(*(column.slice(at, 1) for column in columns)) == [found[at]]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (pa.array([1, None], pa.int8()), pa.array([1, None])),
        (pa.array([0.5], pa.float32()), pa.array([0.5])),
        (pa.array(["a", None]).dictionary_encode(), pa.array(["a", None], pa.large_string())),
        (pa.array(["a"], pa.string_view()), pa.array(["a"])),
        (pa.array([[1.0]], pa.list_(pa.float64(), 1)), pa.array([[1.0]])),
        (pa.nulls(1), pa.array([None], pa.string())),
    ],
)
def test_the_layout_of_a_column_does_not_count(one, other):
    assert as_bytes(one) == as_bytes(other)


def test_the_same_bits_in_another_kind_of_value_differ():
    kinds = [pa.int64(), pa.float64(), pa.timestamp("s"), pa.timestamp("ms"), pa.timestamp("s", "UTC")]
    found = [as_bytes(pa.array([0]).view(kind))[0] for kind in kinds]
    found += as_bytes(pa.array([""])) + as_bytes(pa.array([b""]))
    assert len(set(found)) == len(found)
