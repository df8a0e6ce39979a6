"""The stages before the call, each on threads of its own: reading, fetching and preparing."""

import inspect
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import pyarrow as pa

from shardfleet.inputs.rows.hashes import ShardHashes, seen_columns
from shardfleet.inputs.rows.named_file import FetchError
from shardfleet.inputs.rows.reader import ChangedError, RowReader
from shardfleet.rows.faults import RowFault, fault_from
from shardfleet.rows.flow import Flow
from shardfleet.rows.items import Chunk, ColumnRows, Prepared, RowSlice, ShardRows
from shardfleet.rows.named_files import NamedFiles
from shardfleet.rows.results import ABSENT, Columns, weight_of
from shardfleet.rows.reuse import ReusableRows, Stretch, stretches
from shardfleet.rows.user_code import RowCode
from shardfleet.rows.worker import PrepareError, lower_priority
from shardfleet.spec.errors import CallError, DeadUrlError, StoreError, UsageError
from shardfleet.spec.row_keys import RowKeys
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.tables.arrays import holds_bytes
from shardfleet.tables.base import Block, ColumnError, RowFile, Unreadable
from shardfleet.tables.casts import in_plain_layout
from shardfleet.tables.parts import labels_in
from shardfleet.tables.to_python import columns_of
from shardfleet.tables.value_types import MisfitError

_ROW_OVERHEAD = 400


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def _kept_of_batch(batch: pa.RecordBatch, rows: RowKeys) -> Columns:
    return {
        field.name: in_plain_layout(column)
        for field, column in zip(batch.schema, batch.columns, strict=True)
        if rows.keeps(field.name, is_bytes_or_path=holds_bytes(field.type))
    }


def _rows_of_batch(batch: pa.RecordBatch) -> tuple[ColumnRows, dict[int, Unreadable]]:
    columns, unreadable = columns_of(batch)
    nested = {field.name for field in batch.schema if _may_be_changed(field.type)}
    return ColumnRows(columns, nested, 0, len(batch)), unreadable


def _may_be_changed(arrow: pa.DataType) -> bool:
    if pa.types.is_dictionary(arrow):
        return _may_be_changed(arrow.value_type)
    return bool(pa.types.is_nested(arrow)) or isinstance(arrow, pa.BaseExtensionType)


def _kept_of_dicts(values: list[Any], names: list[str], rows: RowKeys, file: RowFile) -> Columns:
    kept = {}
    for name in names:
        column = [value.get(name, ABSENT) if type(value) is dict else ABSENT for value in values]
        is_path = file.format == "files" and name == "file"
        if rows.keeps(name, is_bytes_or_path=is_path or bytes in map(type, column)):
            kept[name] = column
    return kept


def _only_keys(row: dict[str, Any], wanted: list[str]) -> dict[str, Any]:
    return {key: row[key] for key in wanted if key in row}


def _only_wanted(values: list[Any], wanted: list[str] | None) -> tuple[list[Any], list[str]]:
    """Return the rows with just the `wanted` columns, in that order, and the names of those that any row has."""
    found: dict[str, Any] = {}
    for value in values:
        if type(value) is dict:
            found.update(value)
    if wanted:
        values = [_only_keys(value, wanted) if type(value) is dict else value for value in values]
    return values, [name for name in wanted or found if name in found]


def _chunk_of(
    shard_rows: ShardRows, file: RowFile, block: Block, rows: RowKeys, reader: RowReader, first: int
) -> tuple[Chunk, Any, dict[int, Unreadable]]:
    """Return what a block's rows share, the rows, and by position those that cannot be given to the handler."""
    values: Any
    if isinstance(block.rows, list):
        values, names = _only_wanted(block.rows, reader.wanted)
        kept = _kept_of_dicts(values, names, rows, file)
        if reader.hides_columns:
            values = [_only_keys(row, reader.seen_among(row)) if type(row) is dict else row for row in values]
        labels = {}
        unreadable = {at: value for at, value in enumerate(values) if type(value) is Unreadable}
    else:
        names = block.rows.schema.names
        kept = _kept_of_batch(block.rows, rows)
        labels = labels_in(block.rows.schema)
        values, unreadable = seen_columns(block.rows, reader), {}
        if rows.batch_as != "arrow":
            values, unreadable = _rows_of_batch(values)
    shard_rows.columns |= dict.fromkeys(names)
    if not shard_rows.kept_types:
        shard_rows.kept_types = {name: getattr(column, "type", pa.null()) for name, column in kept.items()}
    count = len(values)
    chunk = Chunk(
        shard_rows,
        file.path,
        file.format,
        block.places,
        kept,
        row_bytes=block.size // count + _ROW_OVERHEAD,
        kept_bytes=weight_of(kept) // count + _ROW_OVERHEAD,
        labels=labels,
        first=first,
    )
    return chunk, values, unreadable


def read_shards(
    flow: Flow, reader: RowReader, run: Run, reusable_for: Callable[[ShardSpec], ReusableRows | None]
) -> None:
    with closing(reader):
        while shard_rows := flow.next_to_read():
            try:
                shard_rows.reusable = reusable_for(shard_rows.shard)
                _read(flow, reader, run, shard_rows)
            except BaseException as error:
                reader.close()
                flow.abort(shard_rows, _reading_error(error))
            flow.finish_reading(shard_rows)


def _read(flow: Flow, reader: RowReader, run: Run, shard_rows: ShardRows) -> None:
    shard = shard_rows.shard
    reusable = shard_rows.reusable
    hashes = shard_rows.hashes = ShardHashes(run, reader, shard)
    for file, block in reader.blocks(shard.inputs, shard.fields):
        first = len(hashes)
        chunk, values, unreadable = _chunk_of(shard_rows, file, block, run.rows, reader, first)
        hashes.add(file, block, values.columns if isinstance(values, ColumnRows) and not unreadable else None)
        count = len(values)
        skipped = min(max(shard_rows.skip - first, 0), count)  # a checkpoint holds these
        if reusable:
            hashes.add_files(first + count)  # the fetch stage does that for the others
            parts = list(stretches(reusable.take(hashes.of(first, first + count)), skipped))
        else:
            parts = [Stretch(skipped, count, None)] if skipped < count else []
        if parts and not flow.await_room(shard_rows):
            return
        for part in parts:
            _admit(flow, chunk, part, values[part.start : part.end], unreadable)
    shard_rows.skipped_lines = reader.skipped_lines


def _admit(flow: Flow, chunk: Chunk, part: Stretch, values: Any, unreadable: dict[int, Unreadable]) -> None:
    if part.old is None:
        inside = range(part.start, part.end)
        faults = {at - part.start: RowFault(row.reason) for at, row in unreadable.items() if at in inside}
        flow.admit(chunk, part.start, values, faults)
        return
    columns = part.columns() if part.old.outputs else {}
    flow.admit_reused(RowSlice(chunk, part.start, values), columns, part.old.outputs, weight_of(columns))


def _reading_error(error: BaseException) -> BaseException:
    if isinstance(error, FileNotFoundError):
        return CallError(
            "input", f"The input {error.filename or error} is missing.", "Restore it, or publish again."
        )
    if isinstance(error, StoreError | ChangedError):
        is_its_own = isinstance(error, ChangedError | DeadUrlError)
        return CallError("input" if is_its_own else "storage", error.cause, error.fix)
    if isinstance(error, MisfitError):
        return CallError(
            "permanent", f"A value of the input {error}.", "Leave its column out of `keep` in [rows]."
        )
    if isinstance(error, UsageError):
        return CallError("recipe" if isinstance(error, ColumnError) else "permanent", error.cause, error.fix)
    return error


def fetch_files(flow: Flow, files: NamedFiles) -> None:
    while row := flow.next_to_fetch():
        began = time.monotonic()
        fault = None
        try:
            shard_rows = row.chunk.shard_rows
            if not shard_rows.dropped:
                if shard_rows.hashes:
                    shard_rows.hashes.add_file(row.position)
                row.file, is_copy = files.fetch(row.given, row.chunk.path)
                if is_copy:
                    row.download = os.path.getsize(row.file) + 1  # never 0, which would mean "not a copy"
        except FetchError as error:
            fault = RowFault(
                str(error),
                cause="input" if error.kind == "unreachable" else "exception",
                stage=None if error.kind == "refused" else "fetch",
            )
        except Exception as error:
            fault = fault_from(error, "fetch", None, flow.options.fault_detail)
        flow.fetched(row, began, fault)


def prepare_rows(flow: Flow, code: RowCode, prepare: Callable[[Any], Iterator[Any]]) -> None:
    lower_priority()
    while row := flow.next_to_prepare():
        began = time.monotonic()
        fault = None
        try:
            items = iter(()) if row.chunk.shard_rows.dropped else prepare(row.given)
            try:
                for item in items:
                    if not flow.add_item(row, Prepared(item), code.size(item), 2 * weight_of(item)):
                        break
            finally:
                if inspect.isgenerator(items):
                    items.close()
        except PrepareError as error:
            fault = error.fault
        except BaseException as error:
            fault = fault_from(error, "prepare", row.given, flow.options.fault_detail)
        # They would otherwise stay in memory while this thread waits for room.
        items = item = None  # type: ignore[assignment]

        flow.prepared(row, began, fault)
