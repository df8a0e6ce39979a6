"""What a call returned, as columns that the handler can no longer change."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from shardfleet.handler.rows.arrays import from_numpy
from shardfleet.model.errors import CallError
from shardfleet.model.text import one_line

Columns = dict[str, Any]  # each a list or a pyarrow.Array, all of one length
Slice = tuple[Columns, int, int]  # a start and a count
_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})
_RETURN = {
    "row": "Return a dict of new columns, or None to drop the row.",
    "batch": "Return a dict of columns, or a list with a dict or None for each item of the batch.",
}


class Results(NamedTuple):
    columns: Columns
    exceptions: Mapping[int, BaseException | None] = {}  # by position: None drops the item


def _bad(each: str, what: str) -> CallError:
    return CallError("recipe", f"The handler returned {what}.", _RETURN[each])


def _numpy(value: Any) -> Any:
    """From NumPy, torch, JAX and pandas alike."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    return value.__array__()


def _own(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, (list, tuple)):
        return list(value) if _PLAIN.issuperset(map(type, value)) else [_own(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _own(item) for key, item in value.items()}
    if hasattr(value, "__array__"):
        array = _numpy(value).copy()
        return array[()] if array.ndim == 0 else array if array.ndim == 1 else _own(list(array))
    return value.__fspath__() if hasattr(value, "__fspath__") else value


def _column(name: str, values: Any, count: int) -> Any:
    if type(values) is list and len(values) == count:
        return _own(values)
    if (
        isinstance(values, str | bytes | Mapping)
        or not hasattr(values, "__len__")
        or getattr(values, "ndim", 1) == 0
    ):
        raise _bad(
            "batch", f"one {type(values).__name__} as the column `{one_line(name)}`, for a batch of {count}"
        )
    if len(values) != count:
        raise _bad(
            "batch", f"{len(values):,} values in the column `{one_line(name)}` for a batch of {count:,}"
        )
    if isinstance(values, pa.ChunkedArray | pa.Array):
        return pa.concat_arrays(getattr(values, "chunks", [values]))
    if hasattr(values, "__array__") and (values := _numpy(values)).dtype.kind != "O" and values.size:
        return from_numpy(values)
    return _own(list(values))


def results_of(returned: Any, count: int, each: str) -> Results:
    """Raises CallError unless there is one result for each of `count` items."""
    if each == "row":
        results = _from_list([returned], each)
    elif isinstance(returned, (list, tuple)):
        if len(returned) != count:
            raise _bad(each, f"{len(returned):,} results for a batch of {count:,}")
        results = _from_list(returned, each)
    elif isinstance(returned, pa.RecordBatch | pa.Table) or hasattr(returned, "items"):
        pairs = (
            returned.items()
            if hasattr(returned, "items")
            else zip(returned.column_names, returned.columns, strict=True)
        )
        results = Results({name: _column(str(name), values, count) for name, values in pairs})
    else:
        raise _bad(each, "None" if returned is None else f"a {type(returned).__name__}")
    for name in results.columns:
        if not isinstance(name, str):
            raise _bad(each, f"a column named {name!r:.80}, which is not text")
    return results


def _from_list(results: Sequence[Any], each: str) -> Results:
    exceptions = {}
    if set(map(type, results)) != {dict}:
        for position, result in enumerate(results):
            if result is None or isinstance(result, BaseException):
                exceptions[position] = result
            elif not isinstance(result, Mapping):
                raise _bad(each, f"a {type(result).__name__} as a result")
        results = [{} if position in exceptions else result for position, result in enumerate(results)]
    names = dict.fromkeys(chain.from_iterable(results))
    return Results({name: _own([result.get(name) for result in results]) for name in names}, exceptions)


def weight_of(value: Any, depth: int = 0) -> int:
    """Roughly the bytes that a value holds on to."""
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
    if isinstance(size := len(value) if kind is bytearray else getattr(value, "nbytes", None), int):
        return 100 + size
    if hasattr(value, "getbands"):  # a Pillow image
        return int(4 * value.width * value.height)
    parts = value.values() if isinstance(value, Mapping) else getattr(value, "__dict__", {}).values()
    return 100 + sum(weight_of(part, depth + 1) for part in parts)
