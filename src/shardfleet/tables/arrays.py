"""Arrow arrays: taking nested ones apart, putting them together, and finding the type of their values."""

import math
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from shardfleet.tables import value_types
from shardfleet.tables.value_types import MisfitError, ValueType, is_list

ARROW_ERRORS = (pa.ArrowException, OverflowError, ValueError, TypeError, RecursionError)
_INT64_MAX = 2**63 - 1
_PLAIN_EQUIVALENTS = {
    pa.string_view(): pa.large_string(),
    pa.binary_view(): pa.large_binary(),
    pa.date64(): pa.date32(),
}


def decoded(array: pa.Array) -> pa.Array:
    """Return the array in a layout that Parquet stores as it is. What lies inside a nested array is left alone."""
    arrow = array.type
    if pa.types.is_dictionary(arrow):
        return decoded(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(arrow):
        return decoded(pc.run_end_decode(array))
    is_view = pa.types.is_list_view(arrow) or pa.types.is_large_list_view(arrow)
    if is_view or (pa.types.is_fixed_size_list(arrow) and not arrow.list_size):
        return list_array(lengths_of(array), array.flatten())
    if pa.types.is_struct(arrow) and not arrow.num_fields:
        no_entries = pc.if_else(array.is_valid(), 0, pa.scalar(None, pa.int64()))
        return map_array(no_entries, pa.array([], pa.string()), pa.nulls(0))
    for layout, plain in _PLAIN_EQUIVALENTS.items():
        if arrow.id == layout.id:
            return array.cast(plain)
    return array


def _as_list(array: pa.Array) -> pa.Array:
    if not pa.types.is_map(array.type):
        return array
    return _retyped(array, pa.list_(array.type.field(0)))


def _retyped(array: pa.Array, arrow: pa.DataType) -> pa.Array:
    """View a map as a list of entries, or the reverse. `view` would give nulls inside it the wrong length."""
    return pa.Array.from_buffers(
        arrow, len(array), array.buffers()[:2], array.null_count, array.offset, children=[array.values]
    )


def lengths_of(array: pa.Array) -> pa.Array:
    """Return the length of each list or map. A null has a null length."""
    return pc.list_value_length(_as_list(array)).cast(pa.int64())


def entries_of(array: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The keys and the values of all the maps."""
    keys, values = _as_list(array).flatten().flatten()
    return keys, values


def _offsets(lengths: pa.Array) -> pa.Array:
    return pa.concat_arrays([pa.array([0], pa.int64()), pc.cumulative_sum(lengths.fill_null(0))])


def _mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def list_array(lengths: pa.Array, items: pa.Array, *, large: bool = False) -> pa.Array:
    if large or len(items) >= 2**31:
        return pa.LargeListArray.from_arrays(_offsets(lengths), items, mask=_mask(lengths))
    return pa.ListArray.from_arrays(_offsets(lengths).cast(pa.int32()), items, mask=_mask(lengths))


def map_array(lengths: pa.Array, keys: pa.Array, values: pa.Array) -> pa.Array:
    if keys.null_count:
        raise MisfitError("has None as a key")
    arrow = pa.map_(keys.type, values.type)
    entries = pa.StructArray.from_arrays([keys, values], fields=list(arrow.field(0).type))
    return _retyped(list_array(lengths, entries), arrow)


def fixed_lists(values: pa.Array, shape: Sequence[int]) -> pa.Array:
    """Give flat values a shape, in which each dimension after the first is a list."""
    for depth in range(len(shape) - 1, 0, -1):
        if shape[depth]:
            values = pa.FixedSizeListArray.from_arrays(values, shape[depth])
        else:
            values = list_array(pa.array([0] * math.prod(shape[:depth]), pa.int64()), values)
    return values


def storage_of(array: pa.ExtensionArray) -> pa.Array:
    """Return an extension array's storage. A tensor, which Arrow stores flat, becomes lists within lists."""
    arrow = array.type
    storage = array.storage
    if not isinstance(arrow, pa.FixedShapeTensorType) or not arrow.shape:
        return storage
    values = storage.flatten()
    shape = list(arrow.shape)
    count = len(array) - array.null_count
    if arrow.permutation and count:
        tensors = array.drop_null().to_numpy_ndarray()
        values = pa.array(tensors.flatten())
        shape = list(tensors.shape[1:])
    lengths = pc.if_else(array.is_valid(), shape[0], pa.scalar(None, pa.int64()))
    return list_array(lengths, fixed_lists(values, [count * shape[0], *shape[1:]]))


def type_of(array: pa.Array) -> ValueType:
    """Return an array's type, with the facts about its values. Raises MisfitError for a type that Parquet lacks."""
    array = decoded(array)
    arrow = array.type
    has_values = array.null_count < len(array)
    facts = frozenset({value_types.VALUED}) if has_values else frozenset[str]()
    if isinstance(arrow, pa.BaseExtensionType):
        return ValueType(arrow, facts, (type_of(storage_of(array)),))
    if pa.types.is_struct(arrow):
        fields = {field.name: type_of(values) for field, values in zip(arrow, array.flatten(), strict=True)}
        if len(fields) < arrow.num_fields:
            raise MisfitError("has two fields of one name")
        return value_types.struct_of(fields, facts)
    if pa.types.is_map(arrow):
        keys, values = map(type_of, entries_of(array))
        return value_types.map_of(keys, values, facts)
    if is_list(arrow):
        items = array.flatten()
        inner = type_of(items)
        if pa.types.is_large_list(arrow):
            arrow = pa.large_list(inner.arrow)
        else:
            arrow = pa.list_(inner.arrow, getattr(arrow, "list_size", -1))
        if len(items):
            facts |= {value_types.HAS_ITEMS}
        return ValueType(arrow, facts, (inner,))
    if pa.types.is_union(arrow) or pa.types.is_interval(arrow):
        raise MisfitError(f"is {arrow}, which Parquet cannot hold")
    if has_values:
        facts |= _range_facts(array)
    return ValueType(arrow, facts)


def _range_facts(array: pa.Array) -> set[str]:
    """Return the facts about how large an array's integers or times are."""
    arrow = array.type
    is_time = pa.types.is_timestamp(arrow) or pa.types.is_duration(arrow)
    if not (is_time or pa.types.is_integer(arrow)):
        return set()
    extremes = pc.min_max(array.view(pa.int64()) if is_time else array).as_py()
    largest = max(-extremes["min"], extremes["max"])
    if is_time:
        units = value_types.TIME_UNITS
        finer = units[units.index(arrow.unit) + 1 :]
        return {f"beyond {unit}" for steps, unit in enumerate(finer, 1) if largest * 1000**steps > _INT64_MAX}
    checks = {
        value_types.NEGATIVE: extremes["min"] < 0,
        value_types.BEYOND_FLOAT: largest > 2**53,
        value_types.BEYOND_INT64: extremes["max"] > _INT64_MAX,
    }
    return {fact for fact, holds in checks.items() if holds}


def holds_bytes(arrow: pa.DataType) -> bool:
    if pa.types.is_dictionary(arrow):
        return holds_bytes(arrow.value_type)
    if arrow.num_fields:
        return any(holds_bytes(arrow.field(number).type) for number in range(arrow.num_fields))
    return value_types.is_bytes(arrow) or bool(pa.types.is_binary_view(arrow))
