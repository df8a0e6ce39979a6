"""Converting Arrow's values to Python's. A value is converted exactly or not at all."""

from itertools import islice
from typing import Any

import pyarrow as pa

from shardfleet.tables import arrays
from shardfleet.tables.base import Unreadable
from shardfleet.tables.value_types import is_list
from shardfleet.text.display import one_line

_UNHOLDABLE = (*arrays.ARROW_ERRORS, LookupError)  # the last for a time zone that this host lacks


class Pairs(list[tuple[Any, Any]]):
    """A map's entries. If a handler returns it, it is a map again."""


def _needs_care(arrow: pa.DataType) -> bool:
    """Whether `to_pylist` would flatten a tensor, cut a time of day short, or leave a map as a plain list."""
    if pa.types.is_map(arrow) or isinstance(arrow, pa.FixedShapeTensorType) or arrow == pa.time64("ns"):
        return True
    return any(_needs_care(arrow.field(number).type) for number in range(arrow.num_fields))


def values_of(array: pa.Array) -> list[Any]:
    values: list[Any]
    if not _needs_care(array.type):
        values = array.to_pylist()
        return values
    array = arrays.decoded(array)
    arrow = array.type
    if isinstance(arrow, pa.FixedShapeTensorType):
        return values_of(arrays.storage_of(array))
    if pa.types.is_struct(arrow):
        names = [field.name for field in arrow]
        rows = zip(*map(values_of, array.flatten()), strict=True)
        pairs = zip(rows, array.is_valid().to_pylist(), strict=True)
        return [dict(zip(names, row, strict=True)) if is_valid else None for row, is_valid in pairs]
    if pa.types.is_map(arrow):
        return _in_lists(array, zip(*map(values_of, arrays.entries_of(array)), strict=True), Pairs)
    if is_list(arrow):
        return _in_lists(array, iter(values_of(array.flatten())), list)
    values = (array.cast(pa.time64("us")) if pa.types.is_time(arrow) else array).to_pylist()
    return values


def _in_lists(array: pa.Array, items: Any, kind: type[list[Any]]) -> list[Any]:
    lengths = arrays.lengths_of(array).to_pylist()
    return [None if length is None else kind(islice(items, length)) for length in lengths]


def columns_of(batch: pa.RecordBatch) -> tuple[dict[str, list[Any]], dict[int, Unreadable]]:
    """Return a batch's columns as lists, and by position the rows with a value that Python cannot hold."""
    columns = {}
    unreadable: dict[int, Unreadable] = {}
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        try:
            columns[name] = values_of(array)
        except _UNHOLDABLE:
            columns[name] = [_one_value(name, array, at, unreadable) for at in range(len(array))]
    return columns, unreadable


def _one_value(name: str, array: pa.Array, at: int, unreadable: dict[int, Unreadable]) -> Any:
    try:
        return values_of(array.slice(at, 1))[0]
    except _UNHOLDABLE as error:
        reason = f"It has a value in `{one_line(name)}` that Python cannot hold: {one_line(str(error))[:200]}"
        unreadable.setdefault(at, Unreadable(reason))
        return None


def rows_of(batch: pa.RecordBatch) -> list[dict[str, Any] | Unreadable]:
    columns, unreadable = columns_of(batch)
    return [
        unreadable.get(at) or {name: values[at] for name, values in columns.items()}
        for at in range(len(batch))
    ]


def as_json(value: Any) -> Any:
    """Convert a value that JSON has no type for. Pass this as `json.dumps(default=...)`."""
    if isinstance(value, pa.Array):
        return values_of(value)
    if isinstance(value, pa.Scalar):
        return values_of(pa.repeat(value, 1))[0]
    if getattr(getattr(value, "dtype", None), "kind", "") == "M":  # NumPy would give a count of nanoseconds
        return value.astype(str).tolist()
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__name__ in ("Decimal", "UUID", "PosixPath"):
        return str(value)
    raise TypeError(f"JSON has no place for {type(value).__name__}")
