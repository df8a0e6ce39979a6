"""Values as they are given, and the types that hold them together."""

import datetime as dt
from collections import Counter
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

from shardfleet.spec.errors import UsageError
from shardfleet.tables import casts, parts
from shardfleet.tables.arrays import type_of
from shardfleet.tables.declared import parse_types
from shardfleet.tables.from_python import to_array
from shardfleet.tables.to_python import values_of
from shardfleet.tables.value_types import NULL, MisfitError, commonest, widened
from tests.support.arrow_data import comparable

NOON = dt.datetime(2026, 7, 1, 12)
IN_PARIS, IN_LIMA = (NOON.replace(tzinfo=ZoneInfo(zone)) for zone in ("Europe/Paris", "America/Lima"))


def declared(text):
    return parse_types({"column": text})["column"]


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ([None, 1], "int64"),
        ([1, 0.5], "double"),
        ([5, 2**64 - 1], "uint64"),
        ([np.float32(0.1), 0.1], "double"),
        ([np.uint8(200), np.int8(-1)], "int64"),
        ([0, Decimal("1.25")], pa.decimal128(22, 2)),
        ([[], [1], [0.5, None]], "list<double>"),
        ([{"a": 1}, {}, {"b": "x"}], "struct<a: int64, b: string>"),
        ([{}, None], pa.map_(pa.string(), pa.null())),
        ([{7: "a"}, {}], "map<int64, string>"),
        ([[("cat", 0.5)], []], "map<string, double>"),
        ([IN_PARIS, None], "timestamp[us, tz=Europe/Paris]"),
        ([IN_PARIS, IN_LIMA], "timestamp[us, tz=UTC]"),
        ([{f"key {n}": n} for n in range(200)], "map<string, int64>"),
        ([{f"key {n}": n for n in range(200)}] * 2, pa.struct({f"key {n}": pa.int64() for n in range(200)})),
    ],
    ids=lambda value: str(value)[:30],
)
def test_values_get_one_type_whether_they_come_together_or_one_by_one(values, wanted):
    wanted = declared(wanted) if isinstance(wanted, str) else wanted
    for array in (to_array(values), casts.concatenated([to_array([value]) for value in values])):
        assert array.type == wanted and comparable(values_of(array)) == comparable(values)


@pytest.mark.parametrize(
    "values",
    [
        [1.5, True],
        [1, True],
        ["a", b"a"],
        ["1", 1],
        [2**53 + 1, 0.5],
        [-1, 2**63],
        [2**64],
        [0.1, Decimal("0.1")],
        [NOON.date(), NOON],
        [NOON, IN_PARIS],
        [dt.time(12, tzinfo=dt.timezone.utc)],
        [[1, "a"]],
        [{"a": 1}, {"a": "x"}],
        [{1: "a", "1": "b"}],
        [[("a", 1), ("a", 2)]],
        [1j],
        [{f"key {n}": n or "text"} for n in range(1100)],
    ],
    ids=lambda values: str(values)[:30],
)
def test_values_that_no_type_holds_are_refused_in_either_order(values):
    for ordered in (values, values[::-1]):
        with pytest.raises(MisfitError):
            to_array(ordered)


def test_a_finer_unit_is_taken_only_if_it_reaches_every_time():
    fine = type_of(pa.array([1], pa.timestamp("ns")))
    assert widened(type_of(to_array([NOON])), fine).arrow == pa.timestamp("ns")
    with pytest.raises(MisfitError, match="past the year 2262"):
        widened(fine, type_of(to_array([dt.datetime(9999, 1, 1)])))


def test_a_column_with_no_values_has_no_say():
    empty, lists = type_of(pa.nulls(3, pa.string())), type_of(to_array([[1]]))
    assert widened(empty, lists) == widened(lists, empty) == lists


def test_the_committed_type_stands_and_else_that_of_most_values():
    text, whole, fraction = (type_of(to_array([value])) for value in ("a", 1, 0.5))
    counts = Counter({text: 4, whole: 3, fraction: 2})
    assert commonest(counts, NULL).arrow == pa.float64() and commonest(counts, text) == text


@pytest.mark.parametrize(
    ("value", "text", "written"),
    [
        (1.0, "int8", 1),
        ("12", "int64", 12),
        (0.1, "float32", float(np.float32(0.1))),
        ({"a": [1]}, "string", '{"a": [1]}'),
        ([1, "a"], "list<string>", ["1", "a"]),
        ({"a": 1, "b": None}, "map<string, double>", [("a", 1.0), ("b", None)]),
        ({"a": 1}, "struct<a: int8, b: string>", {"a": 1, "b": None}),
        ([1, 2], "list<float32>[2]", [1.0, 2.0]),
    ],
)
def test_a_declared_type_is_cast_to(value, text, written):
    assert to_array([value, None], declared(text)).to_pylist() == [written, None]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1.5, "int64"),
        (300, "int8"),
        (2, "bool"),
        (1e300, "float32"),
        (2**24 + 1, "float32"),
        (NOON, "date32"),
        (NOON, "int64"),
        (IN_PARIS, "timestamp[us]"),
        (NOON.replace(microsecond=5), "timestamp[s]"),
        ([1, 2, 3], "list<int64>[2]"),
        ({"a": 1, "b": 2}, "struct<a: int64>"),
        ([{"a": 1, "b": 2}], "list<struct<a: int64>>"),
    ],
)
def test_a_declared_type_that_would_change_a_value_is_refused(value, text):
    with pytest.raises(MisfitError):
        to_array([value], declared(text))


@pytest.mark.parametrize("text", ["integer", "list<", "map<string>", "map<null, int8>", "struct<a: int8> x"])
def test_a_type_that_is_none_is_named(text):
    with pytest.raises(UsageError, match="which is not one"):
        declared(text)


def test_text_past_what_32_bits_reach_gets_the_large_type(monkeypatch):
    monkeypatch.setattr(casts, "LARGE_BYTES", 10)
    assert to_array([{"a": [b"x" * 6]}] * 2).type == pa.struct({"a": pa.list_(pa.large_binary())})
    assert casts.concatenated([pa.array(["x" * 6])] * 2).type == pa.large_string()


def test_types_are_stored_with_what_is_known_of_their_values():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((1, 2, 2)))
    types = parts.types_in(
        pa.record_batch({"nested": to_array([{"a": [-(2**60)], "b": {}}]), "tensor": tensors})
    )
    assert parts.decode_types(parts.encode_types(types)) == types
