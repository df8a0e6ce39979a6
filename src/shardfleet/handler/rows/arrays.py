"""Values as Arrow arrays, and Arrow types as a run file writes them. A cast loses nothing, or fails."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shardfleet.model.errors import CallError, UsageError
from shardfleet.model.text import one_line

Types = dict[str, pa.DataType]
UNFIT = (pa.ArrowException, OverflowError, ValueError, TypeError, RecursionError)
_TOKEN = re.compile(r"\s*([<>,:]|\[\d+\]|[^\s<>,:\[]+(?:\[[a-z]+\])?)")


def parse_types(declared: Mapping[str, str]) -> Types:
    """Arrow's own spellings, and the shorter `list<float32>` and `list<float32>[384]`."""
    types = {}
    for name, text in declared.items():
        tokens = [*_TOKEN.findall(text), ""][::-1]
        try:
            types[name] = _parse(tokens)
            _expect(tokens, "")
        except (ValueError, IndexError):
            raise UsageError(
                f"`rows.types` gives `{one_line(name)}` the type {text!r:.80}, which is not one.",
                "Write such as string, int64, float32, bool, binary, timestamp[us], list<string>, "
                "list<float32>[384] or struct<code: string, at: int64>.",
            ) from None
    return types


def _expect(tokens: list[str], token: str) -> None:
    if tokens.pop() != token:
        raise ValueError(token)


def _parse(tokens: list[str]) -> pa.DataType:
    word = tokens.pop().lower()
    if word not in ("list", "large_list", "fixed_size_list", "struct"):
        return pa.type_for_alias(word)
    _expect(tokens, "<")
    fields: list[tuple[str, pa.DataType]] = []
    while not fields or (tokens[-1] == "," and tokens.pop()):
        name = (tokens.pop(), tokens.pop())[0] if tokens[-2] == ":" else ""
        fields.append((name, _parse(tokens)))
    _expect(tokens, ">")
    if word == "struct":
        return pa.struct(fields)
    [(_, inner)] = fields
    if tokens[-1].startswith("["):
        return pa.list_(inner, int(tokens.pop()[1:-1]))
    return pa.large_list(inner) if word == "large_list" else pa.list_(inner)


def type_error(name: str, problem: str, kind: object = "string") -> CallError:
    return CallError(
        "recipe",
        f"The column `{one_line(name)}` {problem}.",
        f'Add types = {{{json.dumps(name)} = "{kind}"}} to [rows] and run with --overwrite; or mend the handler.',
    )


def plain(value: Any) -> Any:
    """What JSON lacks, for `json.dumps(default=...)`."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__name__ in ("Decimal", "UUID", "PosixPath"):
        return str(value)
    raise TypeError(f"JSON has no place for {type(value).__name__}")


def _as_text(values: Iterable[Any]) -> pa.Array:
    encode = json.JSONEncoder(ensure_ascii=False, default=plain).encode
    return pa.array(
        [one if one is None or isinstance(one, str) else encode(one) for one in values], pa.string()
    )


def to_array(values: Any, declared: pa.DataType | None = None) -> pa.Array:
    """Built first and cast afterwards, since building with a type would store 1.5 as 1."""
    try:
        array = values if isinstance(values, pa.Array) else pa.array(values)
    except UNFIT:
        if declared is None or not (declared == pa.string() or declared == pa.uint64()):
            raise
        return _as_text(values) if declared == pa.string() else pa.array(values, declared)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if declared is None or array.type == declared:
        return array
    if declared == pa.string() and (pa.types.is_nested(array.type) or array is not values):
        return _as_text(array.to_pylist() if array is values else values)
    return array.cast(declared)


def from_numpy(values: Any) -> pa.Array:
    """A copy, since a handler may fill the same buffer again. Each further dimension is a list of fixed size."""
    array = pa.array(values.flatten())
    for width in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array


def widest(name: str, first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second:
        return first
    try:
        schemas = [pa.schema([("column", kind)]) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except UNFIT:
        both_lists = _is_list(first) and _is_list(second)
        advice = f"list<{second.value_type}>" if both_lists else "string"
        raise type_error(name, f"holds both {first} and {second}", advice) from None


def merged(types: Types, more: Mapping[str, pa.DataType]) -> Types:
    return types | {name: widest(name, types.get(name, kind), kind) for name, kind in more.items()}


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def cast(name: str, array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    alike = any(test(array.type) and test(kind) for test in (_is_number, _is_list))
    result = None
    with suppress(*UNFIT):
        result = array.cast(kind)
        if alike and result.cast(array.type).equals(array):
            return result
    wider = widest(name, kind, array.type)
    if wider != kind or result is None:
        advice = wider if wider != kind else "string"
        raise type_error(
            name, f"is {kind} in this run, and now holds {array.type} that would not fit", advice
        )
    return result


def closed(kind: pa.DataType) -> pa.DataType:
    """With text wherever no value has shown the type. Parquet cannot hold an object with no fields."""
    if pa.types.is_null(kind):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(closed(field.type)) for field in kind] or [("empty", pa.string())])
    if _is_list(kind) and (inner := closed(kind.value_type)) != kind.value_type:
        return pa.list_(inner)
    return kind


def holds_bytes(kind: pa.DataType) -> bool:
    children: Iterator[pa.DataType] = (kind.field(number).type for number in range(kind.num_fields))
    return any(map(holds_bytes, children)) if kind.num_fields else "binary" in str(kind)
