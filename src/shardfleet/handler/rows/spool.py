"""A shard's finished rows, before the run's types are known. The same file is its checkpoint.

It is a series of segments: the lengths of a JSON note and of an Arrow IPC stream, and then those two.
"""

import json
import shutil
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardfleet.handler.rows import arrays
from shardfleet.handler.rows.arrays import Types
from shardfleet.model.errors import newer_format

VERSION = 1
_LENGTHS = struct.Struct("!QQ")
_GROUP_BYTES = 32 * 1024**2
_GROUP_ROWS = 32 * 1024


class Spool:
    def __init__(self, path: Path, checkpoint: Path | None) -> None:
        self.path = path
        self.rows_in = self.rows_out = 0
        self.failed: list[tuple[str, str]] = []
        self.types: Types = {}
        self.results: dict[str, None] = {}  # the columns that the handler has returned
        if checkpoint is None:
            path.touch()
            return
        shutil.copyfile(checkpoint, path)
        for note, table in self._segments():
            self._take_in(note, table)

    def _take_in(self, note: Mapping[str, Any], table: pa.Table) -> None:
        self.rows_in += note["rows"]
        self.rows_out += table.num_rows
        self.failed += map(tuple, note["failed"])
        self.results |= dict.fromkeys(note["results"])
        self.types = arrays.merged(self.types, {field.name: field.type for field in table.schema})

    def add(
        self, rows_in: int, failed: Sequence[tuple[str, str]], results: Sequence[str], table: pa.Table
    ) -> None:
        note = {"format": VERSION, "rows": rows_in, "failed": failed, "results": results}
        self._take_in(note, table)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        text, body = json.dumps(note).encode(), sink.getvalue()
        with self.path.open("ab") as file:
            file.writelines([_LENGTHS.pack(len(text), len(body)), text, body])

    def _segments(self) -> Iterator[tuple[dict[str, Any], pa.Table]]:
        with self.path.open("rb") as file:
            while lengths := file.read(_LENGTHS.size):
                text, body = map(file.read, _LENGTHS.unpack(lengths))
                if (note := json.loads(text))["format"] > VERSION:
                    raise newer_format("A checkpoint", note["format"], VERSION)
                yield note, pa.ipc.open_stream(body).read_all()

    def _tables(self) -> Iterator[pa.Table]:
        return (table for _, table in self._segments() if table.num_rows)

    def write_lines(self, output: Path) -> None:
        with output.open("wb") as file:
            for table in self._tables():
                file.writelines(table["line"].to_pylist())

    def write_parquet(self, output: Path, types: Types) -> None:
        """With no rows it has no row group, which is the one form that every reader opens."""
        schema, group = pa.schema(types), list[pa.Table]()
        # A dictionary of numbers such as embeddings costs more than all the rest of the writing.
        texts = [name for name, kind in types.items() if "string" in str(kind) and not kind.num_fields]
        with pq.ParquetWriter(output, schema, use_dictionary=texts) as writer:
            size = rows = 0
            for table in self._tables():
                group.append(_conformed(table, schema))
                size, rows = size + table.nbytes, rows + table.num_rows
                if size > _GROUP_BYTES or rows > _GROUP_ROWS:
                    writer.write_table(pa.concat_tables(group))
                    group, size, rows = [], 0, 0
            if group:
                writer.write_table(pa.concat_tables(group))


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = [
        arrays.cast(field.name, table[field.name].combine_chunks(), field.type)
        if field.name in table.column_names
        else pa.nulls(table.num_rows, field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)
