"""What a call returned, as columns that the handler can no longer change."""

import threading
import time
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from shardfleet.rows.copies import IMMUTABLE, copied
from shardfleet.spec.errors import CallError
from shardfleet.tables.arrays import ARROW_ERRORS
from shardfleet.tables.base import doubled
from shardfleet.tables.casts import concatenated, in_plain_layout
from shardfleet.tables.from_python import from_numpy
from shardfleet.tables.to_python import Pairs
from shardfleet.tables.value_types import MisfitError
from shardfleet.text.display import one_line
from shardfleet.text.units import plural


class Absent:
    """Marks a row that lacks a column, which is not the same as having None there."""


ABSENT = Absent()
Columns = dict[str, Any]  # each a list or a pyarrow.Array, all of one length
ColumnSlice = tuple[Columns, int, int]  # a start and a count
_PLAIN = IMMUTABLE | {Absent}
_MISSING_MARKS = ("NAType", "NaTType", "MaskedConstant")  # the classes of pandas' and NumPy's nulls
_RETURN = {
    "row": "Return a dict of new columns, or None to drop the row.",
    "batch": "Return a dict of columns, or a list with a dict or None for each item of the batch.",
}


class Results(NamedTuple):
    columns: Columns
    exceptions: Mapping[int, BaseException | None] = {}  # by position: None drops the item


def _bad_return(each: str, what: str) -> CallError:
    return CallError("recipe", f"The handler returned {what}.", _RETURN[each])


class _Waits(threading.local):
    seconds = 0.0


_waits = _Waits()


def seconds_waited_for_cards() -> float:
    """Return how long this thread has waited, in all, for results to be copied from a card."""
    return _waits.seconds


def _numpy(value: Any) -> Any:
    began = time.monotonic()
    array = _on_host(value)
    if str(getattr(value, "device", "cpu")) != "cpu":
        _waits.seconds += time.monotonic() - began
    return array


def _on_host(value: Any) -> Any:
    """Convert a NumPy, torch, CuPy or JAX array to NumPy. Floats that it lacks become float32, which is exact."""
    is_short_float = any(name in str(getattr(value, "dtype", "")) for name in ("bfloat16", "float8"))
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if "sparse" in str(getattr(value, "layout", "")):
            value = value.to_dense()
        if is_short_float:
            value = value.float()
        return value.__array__()
    if hasattr(value, "get") and hasattr(value, "__cuda_array_interface__"):  # CuPy refuses `__array__`
        value = value.get()
    is_masked = hasattr(value, "filled")
    array = value if is_masked else value.__array__()  # `__array__` would drop the mask
    return array.astype("float32") if is_short_float else array


def _is_frame(value: Any) -> bool:
    return hasattr(type(value), "columns") and (
        hasattr(value, "iloc") or hasattr(value, "__arrow_c_stream__")
    )


def _is_series(value: Any) -> bool:
    interfaces = ("iloc", "isna", "__arrow_c_stream__", "__arrow_c_array__")
    return any(hasattr(type(value), name) for name in interfaces)


def _columns_of_frame(frame: Any) -> list[tuple[Any, Any]]:
    if hasattr(frame, "iloc"):
        return list(frame.items())
    if hasattr(frame, "get_columns"):
        return [(series.name, series) for series in frame.get_columns()]
    return list(zip(frame.column_names, frame.columns, strict=True))


def _from_series(series: Any) -> Any:
    """Copy a pandas, Polars or Arrow column through Arrow, since NumPy has no nulls, time zones or nesting."""
    dtype = getattr(series, "dtype", None)
    is_pandas = hasattr(series, "isna")
    if str(dtype).lower() != "object":
        with suppress(*ARROW_ERRORS, MisfitError):  # then each value is tried by itself
            if is_pandas and type(dtype).__module__.startswith("numpy"):  # where NaN is a value
                return from_numpy(series.to_numpy())
            if is_pandas:
                series = pa.array(series)
            elif not isinstance(series, pa.Array | pa.ChunkedArray):
                series = (
                    pa.chunked_array(series) if hasattr(series, "__arrow_c_stream__") else pa.array(series)
                )
            chunks = getattr(series, "chunks", [series]) or [pa.nulls(0, series.type)]
            return concatenated([in_plain_layout(chunk) for chunk in chunks])
    if is_pandas:
        return [
            None if is_missing else _snapshot(value)
            for value, is_missing in zip(series, series.isna(), strict=True)
        ]
    return [_snapshot(value) for value in series]


def _snapshot(value: Any) -> Any:
    """Return a copy of a result in plain types, which the handler can no longer change."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, (list, tuple, Set)):
        items = list(value) if _PLAIN.issuperset(map(type, value)) else [_snapshot(item) for item in value]
        return kind(items) if kind in (tuple, Pairs) else items
    if isinstance(value, Mapping):
        return {
            _snapshot(key) if hasattr(key, "dtype") else key: _snapshot(item) for key, item in value.items()
        }
    if kind.__name__ in _MISSING_MARKS:
        return None
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if hasattr(value, "getbands"):  # a Pillow image
        return copied(value)
    if _is_frame(value):
        columns = {name: _snapshot(list(_from_series(series))) for name, series in _columns_of_frame(value)}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if _is_series(value):
        return _from_series(value)
    if hasattr(value, "__array__"):
        return _snapshot_array(_numpy(value))
    return value.__fspath__() if hasattr(value, "__fspath__") else value


def _snapshot_array(array: Any) -> Any:
    if array.dtype.kind in "OUS":
        return _snapshot(array.tolist())
    if array.ndim:
        return array.copy()
    return None if type(array[()]).__name__ in _MISSING_MARKS else array.copy()[()]


def _column(name: str, values: Any, count: int) -> Any:
    if type(values) is list and len(values) == count:
        return _snapshot(values)
    has_no_order = isinstance(values, str | bytes | Mapping | set | frozenset)
    if has_no_order or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise _bad_return(
            "batch", f"one {type(values).__name__} as the column `{one_line(name)}`, for a batch of {count}"
        )
    if len(values) != count:
        raise _bad_return(
            "batch", f"{len(values):,} values in the column `{one_line(name)}` for a batch of {count:,}"
        )
    if _is_frame(values) or _is_series(values):
        return _snapshot(values)
    if hasattr(values, "__array__"):
        values = _numpy(values)
        if values.dtype.kind != "O":
            with suppress(*ARROW_ERRORS, MisfitError):  # then each value is tried by itself
                return from_numpy(values)
    return _snapshot(list(values))


def results_of(returned: Any, count: int, each: str) -> Results:
    """Turn what a call returned into columns. Raises CallError unless it has one result for each of `count` items.

    For single rows, `returned` is a list of what `copy_of_result` gave.
    """
    if each == "row":
        results = _from_list(returned, each)
    elif isinstance(returned, (list, tuple)):
        if len(returned) != count:
            raise _bad_return(each, f"{plural(len(returned), 'result')} for a batch of {count:,}")
        results = _from_list(returned, each)
        results = results._replace(columns={name: _snapshot(one) for name, one in results.columns.items()})
    elif _is_frame(returned) or hasattr(returned, "items"):
        pairs = _columns_of_frame(returned) if _is_frame(returned) else list(returned.items())
        repeated = doubled(name for name, _ in pairs)
        if repeated is not None:
            raise _bad_return(each, f"two columns called `{one_line(str(repeated))}`")
        results = Results({name: _column(str(name), values, count) for name, values in pairs})
    else:
        what = "None" if returned is None else f"a value of type {type(returned).__name__}"
        raise _bad_return(each, what)
    for name in results.columns:
        if not isinstance(name, str):
            raise _bad_return(each, f"a column named {name!r:.80}, which is not text")
    return results


def _from_list(results: Sequence[Any], each: str) -> Results:
    exceptions = {}
    if set(map(type, results)) != {dict}:
        for position, result in enumerate(results):
            if result is None or isinstance(result, BaseException):
                exceptions[position] = result
            elif not isinstance(result, Mapping):
                raise _bad_return(each, f"a value of type {type(result).__name__} as a result")
        results = [{} if position in exceptions else result for position, result in enumerate(results)]
    names = dict.fromkeys(chain.from_iterable(results))
    return Results({name: [result.get(name, ABSENT) for result in results] for name in names}, exceptions)


def copy_of_result(result: Any) -> Any:
    """Copy what a call returned for one row, since the next call may change it."""
    if type(result) is dict:
        for value in result.values():
            if type(value) not in _PLAIN:
                break
        else:
            return result.copy()
    if isinstance(result, Mapping):
        return {name: _snapshot(value) for name, value in result.items()}
    return result


def weight_of(value: Any, depth: int = 0) -> int:
    """Estimate the bytes that a value keeps in memory."""
    kind = type(value)
    if kind in _PLAIN or depth > 4:
        return 50 + len(value) if kind is str or kind is bytes else 32
    if kind is dict:
        return 100 + sum([weight_of(part, depth + 1) for part in value.values()])
    if isinstance(value, (list, tuple)):
        if len(value) > 8 and type(value[0]) in (int, float):
            return 32 * len(value)
        sample = value if len(value) <= 8 else value[:: len(value) // 3]
        return 64 + sum([weight_of(item, depth + 1) for item in sample]) * len(value) // max(len(sample), 1)
    size = len(value) if kind is bytearray else getattr(value, "nbytes", None)
    if isinstance(size, int):
        return 100 + size
    if hasattr(value, "getbands"):  # a Pillow image
        return int(4 * value.width * value.height)
    parts = value.values() if isinstance(value, Mapping) else getattr(value, "__dict__", {}).values()
    return 100 + sum(weight_of(part, depth + 1) for part in parts)
