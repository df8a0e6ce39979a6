"""A first look at a row handler's inputs: how large a shard should be, and what the columns are."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from shardfleet.inputs.rows.reading import RowReader
from shardfleet.model.errors import UsageError
from shardfleet.model.rows import Survey
from shardfleet.model.run import Run
from shardfleet.model.sampling import spread
from shardfleet.model.text import one_line
from shardfleet.storage.base import Entry
from shardfleet.storage.parallel import ordered_map
from shardfleet.tables.base import DamagedError, RowFile, Span, require_columns
from shardfleet.tables.tar import TarTable
from shardfleet.tables.text import TextTable

SHARDS_WANTED = 256
_SAMPLE_BYTES = 16 * 1024**2
_SAMPLE_ROWS = 100_000
_EXPANSION = 4  # a guess at what compressed text grows by


def per_shard_for(run: Run, rows: float) -> int:
    """A few hundred shards; with few rows, fewer shards of at least four rounds of calls."""
    items = run.rows.batch_size if run.each == "batch" else 1
    least = items * max(4, run.concurrency)
    wanted = max(least, min(16 * items, rows / 32), rows / SHARDS_WANTED)
    return run.rows.per_shard or math.ceil(wanted / items) * items


def unpacked_size(file: RowFile, size: int) -> int:
    return size * _EXPANSION if file.compression else size


class _Sample(NamedTuple):
    rows: int = 0
    size: int = 0
    example: Mapping[str, Any] = {}
    schema: Any = None


class _MixedError(Exception):
    pass


def _merged(seen: Any, value: Any) -> Any:
    """A small JSON value of a type that holds both."""
    kind = type(value)
    if value is None or kind is bytes:
        return seen
    if seen is not None and type(seen) is not kind:
        if {type(seen), kind} != {int, float}:
            raise _MixedError(f"both {json.dumps(value)[:40]} and values of another kind")
        return 0.5
    if kind is dict:
        seen = seen or {}
        for key, item in value.items():
            seen[key] = _merged(seen.get(key), item)
        return seen
    if kind is list:
        inner = seen[0] if seen else None
        for item in value[:64]:
            inner = _merged(inner, item)
        return [inner]
    return 0.5 if kind is float else kind()


def _merge_into(example: dict[str, Any], row: Mapping[str, Any], run: Run, where: str) -> None:
    for name, value in row.items():
        if type(value) is bytes:
            example.setdefault(name, b"")
        elif type(value) is not type(seen := example.get(name, ...)) or isinstance(value, dict | list):
            try:
                example[name] = _merged(None if seen in (..., b"") else seen, value)
            except (_MixedError, RecursionError) as error:
                if run.rows.keeps(name) and run.naming.suffix == ".parquet" and name not in run.rows.types:
                    raise UsageError(
                        f"The column `{one_line(name)}` of {one_line(where)} holds {error}; Parquet needs one.",
                        f'Add types = {{{json.dumps(name)} = "string"}} to [rows], or leave it out of `keep`.',
                    ) from None


def _sample(run: Run, reader: RowReader, shares: int, entry: Entry) -> _Sample:
    file, rows, size, example = reader.file(entry.name), 0, 0, dict[str, Any]()
    with suppress(DamagedError):
        table = reader.open(file)
        table.close()
        if table.columns:
            require_columns(reader.named, table.columns, file.path)
        if not isinstance(table, TextTable | TarTable):
            return _Sample(table.rows, entry.size, schema=table.schema)
        example |= dict.fromkeys(table.columns or (), "")
        for block in table.read(Span()):
            rows, size = rows + len(block.rows), size + block.size
            for row in block.rows if not table.columns else ():
                if type(row) is dict:
                    _merge_into(example, row, run, file.path)
            if size > _SAMPLE_BYTES / shares or rows > _SAMPLE_ROWS / shares or file.format != "jsonl":
                break
    return _Sample(rows, size, example)


def survey_tables(run: Run, reader: RowReader, files: Sequence[Entry]) -> Survey:
    chosen, example = spread([file for file in files if file.version] or files), dict[str, Any]()
    threads = 16 if reader.sources.remote else 1
    samples = list(ordered_map(partial(_sample, run, reader, len(chosen)), chosen, threads))
    for sample in samples:
        _merge_into(example, sample.example, run, "the input")
    if example:
        require_columns(reader.named, list(example), "the input")
    row_bytes = max(
        sum(sample.size for sample in samples) / max(sum(sample.rows for sample in samples), 1), 1
    )
    total = sum(unpacked_size(reader.file(entry.name), entry.size) for entry in files)
    return Survey(
        per_shard=per_shard_for(run, total / row_bytes),
        row_bytes=row_bytes,
        whole_below=int(1.5 * total / SHARDS_WANTED),
        example={name: value for name, value in example.items() if value != b""},
        schemas=sorted({_encoded(sample.schema) for sample in samples if sample.schema is not None}),
    )


def _encoded(schema: Any) -> str:
    return base64.b64encode(schema.remove_metadata().serialize()).decode()
