"""The file that holds a shard's finished rows until its output is written. It is also the shard's checkpoint.

It is a series of segments: the lengths of a JSON note and of an Arrow IPC stream, and then those two.
"""

import json
import shutil
import struct
from array import array
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from shardfleet.output.row_records import FAILED
from shardfleet.spec.errors import newer_format
from shardfleet.tables import parts
from shardfleet.tables.value_types import TableType

VERSION = 1
_LENGTHS = struct.Struct("!QQ")

# The prefix that some rows' names share, and the place in its input file that each output row came from.
Origin = tuple[str, Sequence[int | str]]


def add_origin(origins: list[Origin], name_prefix: str, places: Sequence[int | str]) -> None:
    """Places that follow one another stay a range, since listing them would cost more than the rows do."""
    last = origins[-1][1] if origins and origins[-1][0] == name_prefix else None
    if isinstance(last, range) and isinstance(places, range) and last.stop == places.start:
        origins[-1] = (name_prefix, range(last.start, places.stop))
    elif isinstance(places, range) and len(places) > 1:
        origins.append((name_prefix, places))
    elif isinstance(last, list):
        last += places
    else:
        origins.append((name_prefix, list(places)))


def _range_as_json(places: range) -> dict[str, int]:
    return {"start": places.start, "stop": places.stop}


def _range_from_json(places: Any) -> Sequence[int | str]:
    return range(places["start"], places["stop"]) if isinstance(places, dict) else places


class Segment(NamedTuple):
    """Rows that were written together, in the types that they came with."""

    rows_in: int
    failed: Sequence[tuple[str, str]]
    results: Sequence[str]  # the columns that the handler returned
    origins: Sequence[Origin]
    table: pa.RecordBatch
    # The input rows that did not make one output row each: the position, and how many or FAILED. Format 2 has None.
    uneven: Sequence[tuple[int, int]] | None

    def outputs(self) -> "array[int]":
        """How many output rows each input row made."""
        outputs = array("i", [1]) * self.rows_in
        for position, count in self.uneven or ():
            outputs[position] = count
        return outputs

    def row_names(self) -> list[str]:
        """Return the name of the input row behind each output row."""
        return [f"{name_prefix}{place}" for name_prefix, places in self.origins for place in places]

    def only(self, rows: Collection[str]) -> pa.RecordBatch:
        return self.table.filter(pa.array([name in rows for name in self.row_names()], pa.bool_()))

    def without(self, rows: Collection[str]) -> pa.RecordBatch:
        if not rows or not self.table.num_rows:
            return self.table
        return self.table.filter(pa.array([name not in rows for name in self.row_names()]))


class SpoolSummary(NamedTuple):
    """The column types of some consecutive segments, and how many values each column has there."""

    types: TableType
    value_counts: dict[str, int]


class Spool:
    def __init__(self, path: Path, checkpoint: Path | None) -> None:
        self.path = path
        self.rows_in = self.rows_out = 0
        self.failed: list[tuple[str, str]] = []
        self.results: dict[str, None] = {}
        self.summaries: list[SpoolSummary] = []
        self._outputs = array("i")
        self._knows_outputs = True
        if checkpoint is None:
            path.touch()
            return
        shutil.copyfile(checkpoint, path)
        for segment in self.segments():
            self._take_in(segment)

    def _take_in(self, segment: Segment) -> None:
        table = segment.table
        columns = zip(table.schema.names, table.columns, strict=True)
        counts = {name: len(column) - column.null_count for name, column in columns}
        types = parts.types_in(table)
        if self.summaries and self.summaries[-1].types == types:  # as most are, so memory does not grow
            before = self.summaries.pop().value_counts
            counts = {name: count + before[name] for name, count in counts.items()}
        self.summaries.append(SpoolSummary(types, counts))
        self.rows_in += segment.rows_in
        self.rows_out += table.num_rows
        self.failed += segment.failed
        self._outputs += segment.outputs()
        self._knows_outputs &= segment.uneven is not None
        self.results |= dict.fromkeys(segment.results)

    def add(self, segment: Segment) -> None:
        """Append a segment. Raises MisfitError, and adds nothing, if Parquet lacks one of its types."""
        self._take_in(segment)
        note = {
            "format": VERSION,
            "rows": segment.rows_in,
            "failed": segment.failed,
            "results": segment.results,
            "origins": segment.origins,
            "uneven": segment.uneven,
        }
        text = json.dumps(note, default=_range_as_json).encode()
        measured = pa.MockOutputStream()  # which spares a copy in memory
        _write_stream(measured, segment.table)
        with self.path.open("ab") as file:
            file.writelines([_LENGTHS.pack(len(text), measured.size()), text])
            _write_stream(file, segment.table)

    def segments(self) -> Iterator[Segment]:
        rows_out = 0
        with self.path.open("rb") as file:
            while lengths := file.read(_LENGTHS.size):
                text_length, body_length = _LENGTHS.unpack(lengths)
                text = file.read(text_length)
                body = file.read(body_length)

                note: dict[str, Any] = json.loads(text)
                if note["format"] > VERSION:
                    raise newer_format("A checkpoint", note["format"], VERSION)
                table = _one_batch(pa.ipc.open_stream(body).read_all())
                numbered = [("output row ", range(rows_out, rows_out + table.num_rows))]
                stored = note.get("origins", numbered)  # format 2 kept none
                origins = [(name_prefix, _range_from_json(places)) for name_prefix, places in stored]
                rows_out += table.num_rows
                failed = [(row, error) for row, error in note["failed"]]
                yield Segment(note["rows"], failed, note["results"], origins, table, note.get("uneven"))

    def outputs(self, left_out: Collection[str]) -> "array[int] | None":
        """How many output rows each input row made, if that is known. The rows named in `left_out` have failed."""
        if not self._knows_outputs:
            return None
        outputs = self._outputs[:]
        if left_out:
            names = (name for segment in self.segments() for name in segment.row_names())
            for position, count in enumerate(self._outputs):
                if any(name in left_out for name in list(islice(names, max(count, 0)))):
                    outputs[position] = FAILED
        return outputs

    def write_lines(self, output: Path) -> None:
        with output.open("wb") as file:
            for segment in self.segments():
                if segment.table.num_rows:
                    file.writelines(segment.table["line"].to_pylist())


def _write_stream(sink: Any, table: pa.RecordBatch) -> None:
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_batch(table)


def _one_batch(table: pa.Table) -> pa.RecordBatch:
    if batches := table.combine_chunks().to_batches():
        [batch] = batches
        return batch
    return parts.no_rows(table.schema)
