"""Python's values as Arrow arrays.

`pyarrow.array` would guess a type from the first values and force the rest into it: a time loses its zone among others
that have none, and True becomes 1.0. So values of each class are converted apart, and joined by the rules of widening.
"""

import datetime
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

import pyarrow as pa

from shardfleet.tables import arrays, casts, value_types
from shardfleet.tables.arrays import ARROW_ERRORS
from shardfleet.tables.to_python import Pairs
from shardfleet.tables.value_types import MisfitError

_NONE = type(None)
_Build = Callable[[list[Any]], pa.Array]


def to_array(values: list[Any], declared: pa.DataType | None = None) -> pa.Array:
    """Convert a column. Raises MisfitError unless one type, or the `declared` one, holds every value as it is."""
    try:
        array = _built(values, declared)
    except ARROW_ERRORS as error:
        raise MisfitError(f"cannot be written: {str(error)[:200]}") from None
    return array if declared is None else casts.cast(array, declared)


def _built(values: list[Any], declared: pa.DataType | None) -> pa.Array:
    """Convert values to the type that they show. `declared` only says where text or a map is wanted."""
    classes = set(map(type, values)) - {_NONE}
    if not classes:
        return pa.nulls(len(values))
    if declared is not None and value_types.is_text(declared) and classes != {str}:
        return casts.as_text(values)
    if len(classes) > 1:
        return _in_groups(values, type, lambda group: _built(group, declared))
    [kind] = classes
    if kind.__module__.startswith("numpy") and not issubclass(kind, str | bytes):
        return _in_groups(
            values, lambda value: (value.dtype, value.shape[1:], value.ndim), _from_numpy_values
        )
    if issubclass(kind, dict):
        return _from_dicts(values, declared)
    if issubclass(kind, list | tuple):
        return _from_lists(values, declared, is_map=kind is Pairs)
    if issubclass(kind, pa.Array | pa.Scalar):
        return _in_groups(values, lambda value: value.type, _from_arrow_values)
    return _from_scalars(values, kind)


def _in_groups(values: list[Any], key: Callable[[Any], Hashable], build: _Build) -> pa.Array:
    """Build one array for the values that share each `key`, and put them back in order."""
    positions: dict[Hashable, list[int]] = defaultdict(list)
    nulls: list[int] = []
    for position, value in enumerate(values):
        if value is None:
            nulls.append(position)
        else:
            positions[key(value)].append(position)
    if len(positions) == 1 and not nulls:
        return build(values)
    groups = [(group, build([values[position] for position in group])) for group in positions.values()]
    return casts.interleaved([*groups, (nulls, pa.nulls(len(nulls)))])


def _from_scalars(values: list[Any], kind: type) -> pa.Array:
    if issubclass(kind, str | bytes):
        is_large = sum(map(len, filter(None, values))) > casts.LARGE_BYTES
        if issubclass(kind, str):
            return pa.array(values, pa.large_string() if is_large else pa.string())
        return pa.array(values, pa.large_binary() if is_large else pa.binary())
    if kind is bool or issubclass(kind, float):
        return pa.array(values, pa.bool_() if kind is bool else pa.float64())
    if issubclass(kind, int):
        return _from_integers(values)
    if issubclass(kind, datetime.datetime | datetime.timedelta):
        return _in_groups(values, _zone_and_fineness, _from_times)
    if issubclass(kind, datetime.time) and any(value and value.tzinfo for value in values):
        raise MisfitError("is a time of day with a zone, which Parquet cannot hold")
    if issubclass(kind, datetime.date | datetime.time | Decimal | UUID):
        return pa.array(values)
    raise MisfitError(f"is a {kind.__name__}, which no column can hold")


def _from_integers(values: list[int | None]) -> pa.Array:
    for arrow in (pa.int64(), pa.uint64()):
        try:
            return pa.array(values, arrow)
        except (OverflowError, pa.ArrowInvalid):
            continue
    raise MisfitError("is a whole number that does not fit 64 bits")


def _zone_and_fineness(value: Any) -> tuple[str, bool]:
    """Return a time's zone, and whether it has nanoseconds, which pandas adds to Python's classes."""
    nanoseconds = getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)
    return str(getattr(value, "tzinfo", None)), bool(nanoseconds)


def _from_times(values: list[Any]) -> pa.Array:
    _, has_nanoseconds = _zone_and_fineness(values[0])
    unit = "ns" if has_nanoseconds else "us"
    if isinstance(values[0], datetime.timedelta):
        return pa.array(values, pa.duration(unit))
    return pa.array(values, pa.timestamp(unit, pa.scalar(values[0]).type.tz))


def _lengths(values: list[Any]) -> pa.Array:
    return pa.array([None if value is None else len(value) for value in values], pa.int64())


def _from_lists(values: list[Any], declared: pa.DataType | None, *, is_map: bool) -> pa.Array:
    items = list(chain.from_iterable(filter(None, values)))
    is_declared_map = declared is not None and pa.types.is_map(declared)
    if is_map or is_declared_map or _are_entries(items):
        maps = [None if value is None else dict(value) for value in values]
        if sum(map(len, filter(None, maps))) < len(items):
            raise MisfitError("is a list of pairs in which a key comes twice")
        return _as_map(maps, declared)
    inner = declared.value_type if declared is not None and value_types.is_list(declared) else None
    return arrays.list_array(_lengths(values), _built(items, inner))


def _are_entries(items: Sequence[Any]) -> bool:
    """Whether items are pairs such as `("cat", 0.9)`: no list could hold them, and `dict.items` gives a map so."""
    if not all(type(item) is tuple and len(item) == 2 and type(item[0]) is str for item in items):
        return False
    return any(value is not None and not isinstance(value, str) for _, value in items)


def _from_dicts(values: list[Any], declared: pa.DataType | None) -> pa.Array:
    keys = dict.fromkeys(chain.from_iterable(filter(None, values)))
    are_names = bool(keys) and all(isinstance(key, str) for key in keys)
    if not are_names or (declared is not None and pa.types.is_map(declared)):
        return _as_map(values, declared)
    is_declared = declared is not None and pa.types.is_struct(declared)
    sizes = list(map(len, filter(None, values)))
    if not is_declared and value_types.keys_are_data(len(keys), sum(sizes) / len(sizes)):
        try:
            return _as_map(values, None)
        except MisfitError:
            if len(keys) > value_types.MOST_KEYS:
                raise
    inner = {field.name: field.type for field in declared} if declared is not None and is_declared else {}
    fields = [_built([value.get(key) if value else None for value in values], inner.get(key)) for key in keys]
    return pa.StructArray.from_arrays(fields, list(keys), mask=pa.array([value is None for value in values]))


def _as_map(values: list[Any], declared: pa.DataType | None) -> pa.Array:
    maps = list(filter(None, values))
    keys = _built(list(chain.from_iterable(maps)), None) if maps else pa.array([], pa.string())
    items = _built(list(chain.from_iterable(map(dict.values, maps))), getattr(declared, "item_type", None))
    return arrays.map_array(_lengths(values), keys, items)


def _from_arrow_values(values: list[Any]) -> pa.Array:
    if isinstance(values[0], pa.Scalar):
        return casts.in_plain_layout(pa.concat_arrays([pa.repeat(value, 1) for value in values]))
    return arrays.list_array(_lengths(values), casts.concatenated(values))


def _from_numpy_values(values: list[Any]) -> pa.Array:
    import numpy as np  # which the values have come from

    if values[0].ndim == 0:
        return from_numpy(np.array(values))
    join = np.ma.concatenate if isinstance(values[0], np.ma.MaskedArray) else np.concatenate
    return arrays.list_array(_lengths(values), from_numpy(join(values)))


def from_numpy(values: Any) -> pa.Array:
    """Copy a NumPy array, since a handler may fill its buffer again. Each further dimension is a fixed-size list."""
    flat = values.flatten()
    dtype = values.dtype
    if dtype.names:
        array = pa.StructArray.from_arrays([from_numpy(flat[name]) for name in dtype.names], dtype.names)
    elif dtype.kind in "OUS":
        array = _built(flat.tolist(), None)
    elif dtype.kind == "M" and dtype.str.endswith(("[Y]", "[M]", "[W]")):  # units that Arrow lacks
        array = pa.array(flat.astype("M8[D]", casting="safe"))
    elif dtype.kind in "Mm" and dtype.str.endswith(("[Y]", "[M]", "[W]", "[h]", "[m]", "m8[D]")):
        array = pa.array(flat.astype(f"{dtype.kind}8[s]", casting="safe"))

    else:
        array = pa.array(flat.astype(dtype.newbyteorder("="), copy=False))
    return arrays.fixed_lists(array, values.shape)
