"""Giving an array another type. A cast loses nothing, or raises MisfitError."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardfleet.tables import arrays
from shardfleet.tables.arrays import ARROW_ERRORS, type_of
from shardfleet.tables.to_python import as_json, values_of
from shardfleet.tables.value_types import MisfitError, is_list, is_text, widened

LARGE_BYTES = 512 * 1024**2  # text and bytes have 32-bit offsets, unless they are `large_`
_to_json = json.JSONEncoder(ensure_ascii=False, default=as_json).encode


def cast(array: pa.Array, arrow: pa.DataType) -> pa.Array:
    if array.type == arrow:
        return array
    array = arrays.decoded(array)
    if array.null_count == len(array):
        return pa.nulls(len(array), arrow)
    if isinstance(array.type, pa.BaseExtensionType):
        return cast(arrays.storage_of(array), arrow)
    try:
        if pa.types.is_struct(arrow):
            return _to_struct(array, arrow)
        if pa.types.is_map(arrow):
            return _to_map(array, arrow)
        if is_list(arrow):
            return _to_list(array, arrow)
        return _to_flat(array, arrow)
    except ARROW_ERRORS as error:
        raise MisfitError(f"does not fit {arrow}: {str(error)[:200]}") from None


def _misfit(array: pa.Array, arrow: pa.DataType) -> MisfitError:
    return MisfitError(f"is {array.type}, and would be changed by {arrow}")


def _has_no_items(array: pa.Array) -> bool:
    is_container = pa.types.is_map(array.type) or is_list(array.type)
    return is_container and not pc.sum(arrays.lengths_of(array)).as_py()


def _to_struct(array: pa.Array, arrow: pa.StructType) -> pa.Array:
    if not (pa.types.is_struct(array.type) or _has_no_items(array)):
        raise _misfit(array, arrow)
    given = _fields_of(array) if pa.types.is_struct(array.type) else {}
    fields = [cast(given.pop(field.name, pa.nulls(len(array))), field.type) for field in arrow]
    for name, values in given.items():
        if values.null_count < len(values):
            raise MisfitError(f"has the field `{name}`, which {arrow} lacks")
    return pa.StructArray.from_arrays(fields, fields=list(arrow), mask=array.is_null())


def _fields_of(struct: pa.StructArray) -> dict[str, pa.Array]:
    return {field.name: values for field, values in zip(struct.type, struct.flatten(), strict=True)}


def _to_map(array: pa.Array, arrow: pa.MapType) -> pa.Array:
    if pa.types.is_struct(array.type):
        lengths, keys, values = _entries_of_struct(array, arrow.item_type)
    elif pa.types.is_map(array.type):
        lengths = arrays.lengths_of(array)
        keys, values = arrays.entries_of(array)
    elif _has_no_items(array):
        lengths = arrays.lengths_of(array)
        keys = values = pa.nulls(0)
    else:
        raise _misfit(array, arrow)
    return arrays.map_array(lengths, cast(keys, arrow.key_type), cast(values, arrow.item_type))


def _entries_of_struct(struct: pa.StructArray, item_type: pa.DataType) -> tuple[pa.Array, pa.Array, pa.Array]:
    """Return the lengths, keys and values of a struct as a map. A null field is a key that its row lacks."""
    lengths = pc.if_else(struct.is_valid(), 0, pa.scalar(None, pa.int64()))
    rows, keys, values = [], [], []
    for name, field in _fields_of(struct).items():
        present = field.is_valid()
        lengths = pc.add(lengths, present.cast(pa.int64()))
        rows.append(pc.indices_nonzero(present))
        keys.append(pa.repeat(name, len(rows[-1])))
        values.append(cast(field.filter(present), item_type))
    by_row = pc.sort_indices(pa.concat_arrays(rows))
    return lengths, pa.concat_arrays(keys).take(by_row), pa.concat_arrays(values).take(by_row)


def _to_list(array: pa.Array, arrow: pa.DataType) -> pa.Array:
    if not is_list(array.type):
        raise _misfit(array, arrow)
    lengths = arrays.lengths_of(array)
    items = cast(array.flatten(), arrow.value_type)
    if not pa.types.is_fixed_size_list(arrow):
        return arrays.list_array(lengths, items, large=pa.types.is_large_list(arrow))
    for length in lengths.unique().drop_null().to_pylist():
        if length != arrow.list_size:
            raise MisfitError(f"has {length:,} items, and not {arrow.list_size:,}")
    vectors = pa.FixedSizeListArray.from_arrays(items, arrow.list_size)
    return with_nulls(vectors, lengths.is_valid())


def with_nulls(values: pa.Array, is_valid: pa.Array) -> pa.Array:
    """Spread `values` over the places where `is_valid` is true, with nulls in the others."""
    if len(values) == len(is_valid):
        return values
    ranks = pc.subtract(pc.cumulative_sum(is_valid.cast(pa.int64())), 1)
    return values.take(pc.if_else(is_valid, ranks, pa.scalar(None, pa.int64())))


def _to_flat(array: pa.Array, arrow: pa.DataType) -> pa.Array:
    """Cast to a type that is not nested. Text, rounding and parsing happen only where `types` asks for them."""
    source = array.type
    if pa.types.is_nested(source):
        if not is_text(arrow):
            raise _misfit(array, arrow)
        return as_text(values_of(array)).cast(arrow)
    if pa.types.is_integer(source) and pa.types.is_decimal(arrow):  # Arrow wants room for any integer
        array = array.cast(pa.decimal128(20, 0))
    result = array.cast(arrow)
    if is_text(source) or is_text(arrow):
        return result
    if pa.types.is_floating(arrow) and (pa.types.is_floating(source) or pa.types.is_decimal(source)):
        is_exact_enough = _infinities(result) == _infinities(array)
    elif pa.types.is_temporal(source) and not pa.types.is_temporal(arrow):
        is_exact_enough = False
    else:
        keeps_zone = bool(getattr(source, "tz", None)) == bool(getattr(arrow, "tz", None))
        is_exact_enough = keeps_zone and result.cast(array.type).equals(array)
    if not is_exact_enough:
        raise _misfit(array, arrow)
    return result


def _infinities(numbers: pa.Array) -> int:
    return int(pc.sum(pc.is_inf(numbers.cast(pa.float64()))).as_py() or 0)


def as_text(values: Iterable[Any]) -> pa.Array:
    """Return the values as a text column. Whatever is not text becomes JSON."""
    texts = [value if value is None or isinstance(value, str) else _to_json(value) for value in values]
    return pa.array(texts, pa.string())


def _with_leaves(arrow: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    if pa.types.is_struct(arrow):
        return pa.struct([(field.name, _with_leaves(field.type, change)) for field in arrow])
    if pa.types.is_map(arrow):
        return pa.map_(_with_leaves(arrow.key_type, change), _with_leaves(arrow.item_type, change))
    if pa.types.is_large_list(arrow):
        return pa.large_list(_with_leaves(arrow.value_type, change))
    if is_list(arrow):
        return pa.list_(_with_leaves(arrow.value_type, change), getattr(arrow, "list_size", -1))
    return change(arrow)


def storable(arrow: pa.DataType) -> pa.DataType:
    """Use text wherever no value has shown the type, since readers disagree about a column of no type."""
    return _with_leaves(arrow, lambda leaf: pa.string() if pa.types.is_null(leaf) else leaf)


def _enlarged(leaf: pa.DataType) -> pa.DataType:
    if pa.types.is_string(leaf):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary(leaf) else leaf


def in_plain_layout(array: pa.Array) -> pa.Array:
    """Return the array with no dictionaries or views at any depth."""
    array = arrays.decoded(array)
    return cast(array, type_of(array).arrow) if array.type.num_fields else array


def concatenated(pieces: Sequence[pa.Array]) -> pa.Array:
    """Copy the pieces into one array, of a type that holds every one."""
    arrow = pieces[0].type
    if any(piece.type != arrow for piece in pieces):
        arrow = reduce(widened, map(type_of, pieces)).arrow
    roomy = _with_leaves(arrow, _enlarged)
    if roomy != arrow and sum(piece.nbytes for piece in pieces) > LARGE_BYTES:
        arrow = roomy
    return pa.concat_arrays([cast(piece, arrow) for piece in pieces])


def interleaved(groups: Sequence[tuple[Sequence[int], pa.Array]]) -> pa.Array:
    """One array from several, each given with the positions that its values take."""
    positions = pa.array([position for positions, _ in groups for position in positions], pa.int64())
    return concatenated([values for _, values in groups]).take(pc.sort_indices(positions))
