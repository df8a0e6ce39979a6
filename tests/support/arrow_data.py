"""Hypothesis strategies for Arrow arrays, and a form of their values in which readers' differences do not show."""

import datetime
import decimal
import math

import pyarrow as pa
from hypothesis import strategies as st

_texts = st.text("aé\n𝄞", max_size=3)
_times = st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1))


def _integers(arrow):
    bits = arrow.bit_width - pa.types.is_signed_integer(arrow)
    lowest = -(2**bits) if pa.types.is_signed_integer(arrow) else 0
    return st.integers(0, 9) | st.sampled_from([lowest, 2**bits - 1])


FLAT = {
    **{arrow: _integers(arrow) for arrow in (pa.int8(), pa.int32(), pa.int64(), pa.uint8(), pa.uint64())},
    pa.null(): st.none(),
    pa.bool_(): st.booleans(),
    pa.float32(): st.floats(width=32),
    pa.float64(): st.floats(),
    pa.string(): _texts,
    pa.large_string(): _texts,
    pa.binary(): st.binary(max_size=2),
    pa.date32(): st.dates(),
    pa.time64("us"): st.times(),
    pa.timestamp("ms"): _times.map(lambda time: time.replace(microsecond=0)),
    pa.timestamp("us"): _times | st.just(datetime.datetime(9999, 12, 31)),
    pa.timestamp("ns"): _times,
    pa.timestamp("us", "Europe/Paris"): st.integers(0, 10**15),
    pa.timestamp("us", "UTC"): st.integers(0, 10**15),
    pa.decimal128(5, 2): st.decimals("-999", "999", places=2),
    pa.decimal128(12, 4): st.decimals("-99999", "99999", places=4),
}


def _nested(inner):
    return st.one_of(
        inner.map(pa.list_),
        inner.map(pa.large_list),
        st.builds(pa.list_, inner, st.integers(1, 2)),
        st.dictionaries(st.sampled_from("abc"), inner, min_size=1, max_size=2).map(pa.struct),
        inner.map(lambda values: pa.map_(pa.string(), values)),
    )


types = st.recursive(st.sampled_from(list(FLAT)), _nested, max_leaves=3)


def values_of_type(arrow):
    if pa.types.is_struct(arrow):
        values = st.fixed_dictionaries({field.name: values_of_type(field.type) for field in arrow})
    elif pa.types.is_map(arrow):
        values = st.dictionaries(st.sampled_from("abx"), values_of_type(arrow.item_type), max_size=2)
        values = values.map(lambda entries: list(entries.items()))
    elif pa.types.is_fixed_size_list(arrow):
        values = st.lists(
            values_of_type(arrow.value_type), min_size=arrow.list_size, max_size=arrow.list_size
        )
    elif arrow.num_fields:
        values = st.lists(values_of_type(arrow.value_type), max_size=2)
    else:
        values = FLAT[arrow]
    return st.one_of(values, values, values, st.none())


def arrays(arrow, length):
    return st.lists(values_of_type(arrow), min_size=length, max_size=length).map(
        lambda rows: pa.array(rows, arrow)
    )


def comparable(value):
    """A map is a dict, a field that is null is absent, and NaN equals itself."""
    if isinstance(value, list) and value and all(isinstance(item, tuple) for item in value):
        value = dict(value)
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if item is not None} or []
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return "NaN"
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return value.astimezone(datetime.timezone.utc)
    if isinstance(value, bool):
        return f"bool {value}"  # or it would equal a number
    return +value if isinstance(value, decimal.Decimal) else value
