"""The stages before the call, each on threads of its own: reading, fetching and preparing."""

import inspect
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import pyarrow as pa

from shardfleet.handler.rows.arrays import holds_bytes
from shardfleet.handler.rows.faults import RowFault, fault_from
from shardfleet.handler.rows.flow import Flow
from shardfleet.handler.rows.results import Columns, weight_of
from shardfleet.handler.rows.user_code import Code
from shardfleet.handler.rows.work import Chunk, ColumnRows, Work
from shardfleet.handler.rows.worker import PrepareError, yield_to_calls
from shardfleet.inputs.rows.named_files import FetchError, NamedFiles
from shardfleet.inputs.rows.reading import ChangedError, RowReader
from shardfleet.model.errors import CallError, DeadUrlError, StoreError, UsageError
from shardfleet.model.rows import Rows
from shardfleet.tables.base import Block, ColumnError, RowFile, Unreadable

_ROW_OVERHEAD = 400


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def _from_arrow(batch: pa.RecordBatch, rows: Rows) -> tuple[Any, Columns]:
    kept = {
        field.name: column
        for field, column in zip(batch.schema, batch.columns, strict=True)
        if rows.keeps(field.name, is_bytes_or_path=holds_bytes(field.type))
    }
    return batch if rows.batch_as == "arrow" else ColumnRows(batch.to_pydict(), 0, len(batch)), kept


def _from_dicts(values: list[Any], names: list[str], rows: Rows, file: RowFile) -> Columns:
    kept = {}
    for name in names:
        column = [value.get(name) if type(value) is dict else None for value in values]
        kinds = set(map(type, column))
        if rows.keeps(name, is_bytes_or_path=bytes in kinds or (file.format, name) == ("files", "file")):
            # The handler may change a nested value in place.
            kept[name] = column if kinds.isdisjoint((dict, list)) else pickle.loads(pickle.dumps(column))
    return kept


def _chunk_of(
    work: Work, file: RowFile, block: Block, rows: Rows, wanted: list[str] | None
) -> tuple[Chunk, Any]:
    if isinstance(values := block.rows, list):
        found: dict[str, Any] = {}
        for value in values:
            if type(value) is dict:
                found.update(value)
        if wanted and not found.keys() <= set(wanted):
            values = [
                {key: one[key] for key in wanted if key in one} if type(one) is dict else one
                for one in values
            ]
        names = [name for name in wanted or found if name in found]
        kept = _from_dicts(values, names, rows, file)
    else:
        names, (values, kept) = values.schema.names, _from_arrow(values, rows)
    work.columns |= dict.fromkeys(names)
    count = len(values)
    chunk = Chunk(
        work, file.path, file.format, block.places, kept,
        block.size // count + _ROW_OVERHEAD, weight_of(kept) // count + _ROW_OVERHEAD,
    )  # fmt: skip
    return chunk, values


def read_shards(flow: Flow, reader: RowReader, rows: Rows) -> None:
    with closing(reader):
        while work := flow.next_to_read():
            try:
                _read(flow, reader, rows, work)
            except BaseException as error:
                reader.close()
                flow.abort(work, _reading_error(error))
            flow.finish_reading(work)


def _read(flow: Flow, reader: RowReader, settings: Rows, work: Work) -> None:
    skip = work.skip
    for file, block in reader.blocks(work.job.inputs, work.job.fields):
        passed, skip = skip, max(skip - len(block.places), 0)
        if passed >= len(block.places):
            continue
        chunk, values = _chunk_of(work, file, block, settings, reader.wanted)
        values = values[passed:]
        parsed = enumerate(values if type(values) is list else ())
        unreadable = {at: RowFault(value.reason) for at, value in parsed if type(value) is Unreadable}
        if not flow.await_room(work):
            return
        flow.admit(chunk, passed, values, unreadable)


def _reading_error(error: BaseException) -> BaseException:
    if isinstance(error, FileNotFoundError):
        return CallError(
            "input", f"The input {error.filename or error} is missing.", "Restore it, or publish again."
        )
    if isinstance(error, StoreError | ChangedError):
        is_its_own = isinstance(error, ChangedError | DeadUrlError)
        return CallError("input" if is_its_own else "storage", error.cause, error.fix)
    if isinstance(error, UsageError):
        return CallError("recipe" if isinstance(error, ColumnError) else "permanent", error.cause, error.fix)
    return error


def fetch_files(flow: Flow, files: NamedFiles) -> None:
    while row := flow.next_to_fetch():
        began, fault = time.monotonic(), None
        try:
            if not row.chunk.work.dropped:
                row.file, is_ours = files.fetch(row.given, row.chunk.path)
                row.download = os.path.getsize(row.file) + 1 if is_ours else 0
        except FetchError as error:
            is_certain = error.kind == "refused"
            fault = RowFault(
                str(error),
                "exception" if error.kind != "unreachable" else error.kind,
                None if is_certain else "fetch",
            )
        except Exception as error:
            fault = fault_from(error, "fetch", None)
        flow.fetched(row, began, fault)


def prepare_rows(flow: Flow, code: Code, prepare: Callable[[Any], Iterator[Any]]) -> None:
    yield_to_calls()
    while row := flow.next_to_prepare():
        began, fault = time.monotonic(), None
        try:
            items = iter(()) if row.chunk.work.dropped else prepare(row.given)
            for item in items:
                if not flow.add_item(row, item, code.size(item), weight_of(item)):
                    break
            if inspect.isgenerator(items):
                items.close()
        except PrepareError as error:
            fault = error.fault
        except BaseException as error:
            fault = fault_from(error, "prepare", row.given)
        items = item = None  # type: ignore[assignment]  # or they would be held while this waits for room
        flow.prepared(row, began, fault)
