"""Finished rows as an Arrow table: the kept columns, then the results. Lines and tar samples are one column."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardfleet.rows.results import ABSENT, Absent, ColumnSlice
from shardfleet.spec.errors import CallError
from shardfleet.spec.run import Run
from shardfleet.tables import casts, media, tar_writing
from shardfleet.tables.arrays import ARROW_ERRORS
from shardfleet.tables.declared import parse_types
from shardfleet.tables.from_python import to_array
from shardfleet.tables.parts import Labels, labels_for
from shardfleet.tables.to_python import as_json, values_of
from shardfleet.tables.value_types import MisfitError
from shardfleet.text.display import one_line

MAX_VALUE_BYTES = 2**31 - 2**20  # a Parquet page holds whole values, and at most 2 GiB
Pieces = list[Any]  # of one column, in order: lists and pyarrow.Arrays
_to_json = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), default=as_json, allow_nan=False
).encode


def column_names(slices: Sequence[ColumnSlice]) -> list[str]:
    sources = {id(columns): columns for columns, _, _ in slices}
    return list(dict.fromkeys(chain.from_iterable(sources.values())))


def _merged(slices: Sequence[ColumnSlice]) -> list[ColumnSlice]:
    """Join the slices that follow one another in the same columns."""
    merged = list(slices[:1])
    for columns, start, count in slices[1:]:
        last_columns, last_start, last_count = merged[-1]
        if last_columns is columns and last_start + last_count == start:
            merged[-1] = (columns, last_start, last_count + count)
        else:
            merged.append((columns, start, count))
    return merged


def _gathered(slices: Sequence[ColumnSlice]) -> dict[str, Pieces]:
    """Collect each column's values from the slices, with ABSENT where a slice lacks the column."""
    slices = _merged(slices)
    gathered = {}
    for name in column_names(slices):
        values: list[Any] = []
        pieces = [values]
        for columns, start, count in slices:
            column = columns.get(name)
            if column is None:
                values += [ABSENT] * count
            elif type(column) is list:
                values += column[start : start + count]
            else:
                values = []
                pieces += [column.slice(start, count), values]
        gathered[name] = [piece for piece in pieces if len(piece)]
    return gathered


def _as_list(pieces: Pieces) -> list[Any]:
    return list(chain.from_iterable(piece if type(piece) is list else values_of(piece) for piece in pieces))


def _as_array(pieces: Pieces, declared: pa.DataType | None) -> pa.Array:
    arrays = []
    for piece in pieces:
        if type(piece) is not list:
            arrays.append(piece if declared is None else casts.cast(piece, declared))
        elif Absent in map(type, piece):
            arrays.append(to_array([None if value is ABSENT else value for value in piece], declared))
        else:
            arrays.append(to_array(piece, declared))
    return arrays[0] if len(arrays) == 1 else casts.concatenated(arrays or [pa.nulls(0)])


def _is_given(pieces: Pieces) -> list[bool]:
    is_given: list[bool] = []
    for piece in pieces:
        if type(piece) is list:
            is_given += [value is not ABSENT for value in piece]
        else:
            is_given += [True] * len(piece)
    return is_given


def _positions(mask: Sequence[bool]) -> list[int]:
    return [position for position, is_set in enumerate(mask) if is_set]


def _selected(pieces: Pieces, wanted: Sequence[bool]) -> Pieces:
    selected = []
    start = 0
    for piece in pieces:
        mask = wanted[start : start + len(piece)]
        start += len(piece)
        if type(piece) is list:
            selected.append([value for value, is_wanted in zip(piece, mask, strict=True) if is_wanted])
        else:
            selected.append(piece if all(mask) else piece.filter(pa.array(mask)))
    return selected


def _is_handed_back(results: Pieces, kept: Pieces) -> bool:
    """Whether the handler returned the input's values as it got them. They then keep their types and features."""
    if any(type(piece) is list for piece in kept):
        return False
    with suppress(MisfitError, *ARROW_ERRORS):
        returned = _as_array(results, None)
        are_lists = all(type(piece) is list for piece in results)
        given = to_array(_as_list(kept)) if are_lists else _as_array(kept, None)
        return bool(returned.equals(given))
    return False


@contextmanager
def _naming_column(name: str) -> Iterator[None]:
    """Turn a failure to convert values into a MisfitError that names their column."""
    try:
        yield
    except MisfitError as error:
        raise MisfitError(f"A value in its `{one_line(name)}` {error}.") from None
    except ARROW_ERRORS as error:
        raise MisfitError(
            f"A value in its `{one_line(name)}` cannot be written: {str(error)[:200]}."
        ) from None


def _shared_labels(name: str, labels: Sequence[Mapping[str, Labels]]) -> dict[bytes, bytes] | None:
    """Return a column's labels, if every block agrees on them."""
    found = {block.get(name, ()) for block in labels}
    return dict(found.pop()) if len(found) == 1 else None


def _as_rows(inputs: Mapping[str, Pieces], outputs: Mapping[str, Pieces], count: int) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, pieces in chain(inputs.items(), outputs.items()):
        with _naming_column(name):
            for row, value in zip(rows, _as_list(pieces), strict=True):
                if value is not ABSENT:
                    row[name] = value
    return rows


class Encoder:
    def __init__(self, run: Run) -> None:
        self.types = parse_types(run.rows.types)
        if run.llm:
            from shardfleet.llm.answers import column_types

            self.types = column_types(run.llm) | self.types
        self.as_lines = run.naming.suffix == ".jsonl"
        self.as_samples = run.naming.suffix == ".tar"
        self._media = run.rows.media
        self.labels = {name: labels_for(media.FEATURES[kind]) for name, kind in self._media.items()}
        self._counted = run.rows.count

    def encode(
        self,
        kept: Sequence[ColumnSlice],
        results: Sequence[ColumnSlice],
        labels: Sequence[Mapping[str, Labels]],
    ) -> tuple[pa.RecordBatch, dict[str, float]]:
        """Return the rows as a table, and the sums of the counted columns.

        `labels` are those of each block that the rows were read in. Raises MisfitError if the rows cannot be written
        together.
        """
        inputs = _gathered(kept)
        outputs = _gathered(results)
        if self.as_lines:
            return self._as_lines(inputs, outputs, sum(count for _, _, count in results))
        if self.as_samples:
            return self._as_samples(_as_rows(inputs, outputs, sum(count for _, _, count in results)))
        fields, columns = [], []
        for name in inputs | outputs:
            with _naming_column(name):
                column, is_kept = self._column(name, inputs.get(name), outputs.get(name))
                _require_small_values(column)
            metadata = dict(self.labels.get(name, ())) or None
            if is_kept and name not in self.types:
                metadata = _shared_labels(name, labels)
            fields.append(pa.field(name, column.type, metadata=metadata))
            columns.append(column)
        table = pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))
        return table, self.counts_of(table)

    def _column(self, name: str, kept: Pieces | None, results: Pieces | None) -> tuple[pa.Array, bool]:
        """Return an output column, and whether it is just the input's. A row with no result in it keeps its value."""
        declared = self.types.get(name)
        if name in self._media:
            kept = kept and self._as_files(name, kept, _is_given(results) if results else None)
            results = results and self._as_files(name, results, None)
        if kept is None or results is None:
            return _as_array(kept or results or [], declared), results is None
        is_given = _is_given(results)
        results = _selected(results, is_given)
        if _is_handed_back(results, _selected(kept, is_given)):
            return _as_array(kept, declared), True
        if all(is_given):
            return _as_array(results, declared), False
        stays = [not given for given in is_given]
        unchanged = _as_array(_selected(kept, stays), declared)
        changed = _as_array(results, declared)
        return casts.interleaved([(_positions(stays), unchanged), (_positions(is_given), changed)]), False

    def _as_files(self, name: str, pieces: Pieces, is_replaced: Sequence[bool] | None) -> Pieces:
        values = _as_list(pieces)
        for position, value in enumerate(values):
            if is_replaced and is_replaced[position]:
                values[position] = None
            elif value is not None and value is not ABSENT:
                values[position] = media.as_a_file(value, self._media[name])
        return [values]

    def _as_samples(self, rows: list[dict[str, Any]]) -> tuple[pa.RecordBatch, dict[str, float]]:
        keys, samples = [], []
        for row in rows:
            if tar_writing.ID not in row:
                raise CallError(
                    "recipe",
                    "A tar's samples are named by `id`, and a row has none.",
                    "Return one, or `keep` it.",
                )
            keys.append(tar_writing.key_of_sample(row[tar_writing.ID]))
            members = {}
            for name, value in row.items():
                if name != tar_writing.ID and value is not None:
                    with _naming_column(name):
                        members[name] = tar_writing.member_of(name, value, self._media.get(name))
            samples.append(tar_writing.sample_of(keys[-1], members))
        counts = {}
        for name in self._counted:
            with _naming_column(name):  # a result that is reused is its member's bytes
                values = [row.get(name) for row in rows]
                counts[name] = _sum(
                    name, to_array([json.loads(one) if type(one) is bytes else one for one in values])
                )
        columns = {
            tar_writing.ID: pa.array(keys, pa.string()),
            tar_writing.SAMPLE: pa.array(samples, pa.large_binary()),
        }
        return pa.record_batch(columns), counts

    def _as_lines(
        self, inputs: Mapping[str, Pieces], outputs: Mapping[str, Pieces], count: int
    ) -> tuple[pa.RecordBatch, dict[str, float]]:
        rows = _as_rows(inputs, outputs, count)
        counts = {}
        for name in (inputs.keys() | outputs.keys()) & {*self.types, *self._counted}:
            with _naming_column(name):
                column = to_array([row.get(name) for row in rows], self.types.get(name))
            if name in self._counted:
                counts[name] = _sum(name, column)
            if name in self.types:
                is_map = pa.types.is_map(column.type)
                for row, value in zip(rows, values_of(column), strict=True):
                    row[name] = dict(value) if is_map and value is not None else value
        return pa.record_batch({"line": pa.array(map(_line, rows), pa.large_binary())}), counts

    def counts_of(self, table: pa.RecordBatch) -> dict[str, float]:
        present = [name for name in self._counted if table.schema.get_field_index(name) >= 0]
        return {name: _sum(name, table[name]) for name in present}


def _require_small_values(column: pa.Array) -> None:
    # The first size is an upper bound, and much quicker to find.
    if column.get_total_buffer_size() <= MAX_VALUE_BYTES or column.nbytes <= MAX_VALUE_BYTES:
        return
    if len(column) == 1:
        raise MisfitError("is 2 GiB or more, which Parquet cannot hold")
    _require_small_values(column.slice(0, len(column) // 2))
    _require_small_values(column.slice(len(column) // 2))


def _sum(name: str, column: pa.Array) -> float:
    try:
        is_list = pa.types.is_nested(column.type)
        return pc.sum(pc.list_value_length(column) if is_list else column).as_py() or 0
    except ARROW_ERRORS:
        raise CallError(
            "recipe",
            f"`rows.count` has `{name}`, which holds {column.type}.",
            "Count numbers, booleans or lists.",
        ) from None


def _null_for_nan(constant: str) -> None:
    if not math.isnan(float(constant)):
        raise MisfitError("is infinite, which JSON cannot hold")


def _line(row: dict[str, Any]) -> bytes:
    with suppress(*ARROW_ERRORS):
        return f"{_to_json(row)}\n".encode()
    plain = {}  # JSON has no NaN, and UTF-8 no half of a surrogate pair
    for name, value in row.items():
        with _naming_column(name):
            plain[name] = json.loads(json.dumps(value, default=as_json), parse_constant=_null_for_nan)
    return f"{json.dumps(plain, separators=(',', ':'))}\n".encode()
