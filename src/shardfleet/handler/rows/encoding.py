"""Finished rows as an Arrow table: the kept columns, then the results. JSON Lines are one column of text."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardfleet.handler.rows import arrays
from shardfleet.handler.rows.arrays import UNFIT
from shardfleet.handler.rows.results import Columns, Slice
from shardfleet.model.errors import CallError
from shardfleet.model.run import Run

_to_json = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), default=arrays.plain, allow_nan=False
).encode


class UnwritableError(Exception):
    """Some rows hold a value that no column could. `problems` has their positions."""

    def __init__(self, problems: dict[int, str]) -> None:
        self.problems = problems


def _blame_values(values: Iterable[Any], convert: Callable[[Any], object], what: str) -> None:
    problems = {}
    for position, value in enumerate(values):
        try:
            convert(value)
        except UNFIT as error:
            problems[position] = f"{what} cannot be written: {str(error)[:200]}"
    if problems:
        raise UnwritableError(problems)


def _merged(slices: Sequence[Slice]) -> list[Slice]:
    merged = [slices[0]]
    for columns, start, count in slices[1:]:
        before, since, length = merged[-1]
        if before is columns and since + length == start:
            merged[-1] = (columns, since, length + count)
        else:
            merged.append((columns, start, count))
    return merged


class Encoder:
    def __init__(self, run: Run) -> None:
        self.types = arrays.parse_types(run.rows.types)
        self.as_lines = run.naming.suffix == ".jsonl"
        self._counted = run.rows.count

    def encode(self, kept: Sequence[Slice], results: Sequence[Slice]) -> tuple[pa.Table, dict[str, float]]:
        """And the sums of the counted columns."""
        columns = self._gather(kept) | self._gather(results)
        for name in columns if not self.as_lines else columns.keys() & {*self.types, *self._counted}:
            columns[name] = self._typed(name, columns[name])
        counts = {name: _sum(name, columns[name]) for name in self._counted if name in columns}
        if self.as_lines:
            return pa.table(
                {"line": pa.array(_lines(columns, sum(count for _, _, count in results)), pa.large_binary())}
            ), counts
        return pa.table(columns), counts

    def _gather(self, slices: Sequence[Slice]) -> Columns:
        sources = list({id(columns): columns for columns, _, _ in slices}.values())
        gathered = {}
        for name in dict.fromkeys(name for columns in sources for name in columns):
            having = [columns for columns in sources if name in columns]
            if self.as_lines or all(type(columns[name]) is list for columns in having):
                gathered[name] = values = list[Any]()
                for columns, start, count in slices:
                    part = columns[name][start : start + count] if name in columns else [None] * count
                    values += part if isinstance(part, list) else part.to_pylist()
            else:
                gathered[name] = self._joined(name, slices)
        return gathered

    def _joined(self, name: str, slices: Sequence[Slice]) -> pa.Array:
        parts, position = [], 0
        for columns, start, count in _merged(slices):
            try:
                parts.append(
                    self._typed(name, columns[name][start : start + count])
                    if name in columns
                    else pa.nulls(count)
                )
            except UnwritableError as error:
                raise UnwritableError({position + at: text for at, text in error.problems.items()}) from None
            position += count
        kind = parts[0].type
        for other in {part.type for part in parts}:
            kind = arrays.widest(name, kind, other)
        return pa.concat_arrays([arrays.cast(name, part, kind) for part in parts])

    def _typed(self, name: str, values: Any) -> pa.Array:
        declared = self.types.get(name)
        try:
            return arrays.to_array(values, declared)
        except UNFIT as error:
            if type(values) is list:
                alone = declared if declared in (pa.string(), pa.uint64()) else None
                _blame_values(values, lambda value: arrays.to_array([value], alone), f"Its `{name}`")
            if declared is None:
                raise arrays.type_error(name, f"holds values of several kinds ({str(error)[:200]})") from None
            raise CallError(
                "recipe",
                f"The column `{name}` does not fit {declared}, its type in `rows.types`: {str(error)[:200]}.",
                "Give it a wider type in `types` and run with --overwrite; or mend the handler.",
            ) from None


def _sum(name: str, column: pa.Array) -> float:
    try:
        is_list = pa.types.is_nested(column.type)
        return pc.sum(pc.list_value_length(column) if is_list else column).as_py() or 0
    except UNFIT:
        raise CallError(
            "recipe",
            f"`rows.count` has `{name}`, which holds {column.type}.",
            "Count numbers, booleans or lists.",
        ) from None


def _without_nan(value: Any) -> Any:
    return json.loads(json.dumps(value, default=arrays.plain), parse_constant=lambda _: None)


def _line(row: dict[str, Any]) -> bytes:
    try:
        return f"{_to_json(row)}\n".encode()
    except ValueError:  # JSON has no NaN, and UTF-8 no half of a surrogate pair
        return f"{json.dumps(_without_nan(row), separators=(',', ':'))}\n".encode()


def _lines(columns: Columns, count: int) -> list[bytes]:
    lists = [column if type(column) is list else column.to_pylist() for column in columns.values()]
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)] or [{}] * count
    try:
        return [_line(row) for row in rows]
    except UNFIT:
        _blame_values(rows, _line, "It")
        raise
