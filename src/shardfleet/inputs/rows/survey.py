"""A first look at a row handler's tables: how large a shard should be, and whether its columns are there."""

import math
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from shardfleet.inputs.rows import hive
from shardfleet.inputs.rows.reader import RowReader
from shardfleet.spec.iterables import spread
from shardfleet.spec.row_keys import Survey
from shardfleet.spec.run import Run
from shardfleet.storage.base import Entry
from shardfleet.storage.parallel import ordered_map
from shardfleet.tables.base import DamagedError, RowFile, Span, require_columns

SHARDS_WANTED = 256
_LEAST_FOR_A_PROMPT = 32
_SAMPLE_BYTES = 16 * 1024**2
_SAMPLE_ROWS = 100_000
_EXPANSION = 4  # a guess at what compressed text grows by


def per_shard_for(run: Run, rows: float, consumers: int | None = None) -> int:
    """A few hundred shards; with few rows, fewer shards of at least four rounds of calls.

    A step's may be smaller, since a pipeline takes one shard of each step to fill, and again to drain.
    A lone consumer has no work to share out, so it is spared the cost of many tiny shards.
    """
    items = run.rows.batch_size if run.each == "batch" else 1
    rounds, fewest_shards = (2, 128) if run.step else (4, 32)
    # The concurrency of [llm] is only an upper limit, and many shards are open at once.
    least = items * max(rounds, min(run.concurrency, _LEAST_FOR_A_PROMPT) if run.llm else run.concurrency)
    wanted = max(least, min(16 * items, rows / fewest_shards), rows / SHARDS_WANTED)
    if consumers == 1:
        wanted = max(wanted, _rows_for_one_consumer(rows))
    return run.rows.per_shard or math.ceil(wanted / items) * items


def _rows_for_one_consumer(rows: float) -> float:
    """About 64 shards, of 128 to 50,000 rows. There are a dozen at least, since ten failures show a broken handler."""
    comfortable = min(max(rows / 64, 128), 50_000)
    return min(comfortable, rows / 12)


def unpacked_size(file: RowFile, size: int) -> int:
    return size * _EXPANSION if file.compression else size


class _Sample(NamedTuple):
    rows: float = 0
    size: int = 0
    keys: Collection[str] = ()  # of its rows, if the file states no columns


def _sample(reader: RowReader, shares: int, entry: Entry) -> _Sample:
    """Read the start of one file, of `shares` that are sampled together."""
    file = reader.file(entry.name, among_tables=True)
    partition = reader.partition_of(entry.name)
    rows = size = 0
    keys: dict[str, Any] = {}
    with suppress(DamagedError), closing(reader.open(file, limit=_SAMPLE_BYTES / shares)) as table:
        if table.columns:
            require_columns(reader.named, [*table.columns, *partition], file.path)
        if table.rows is not None:
            return _Sample(table.rows, entry.size)
        for block in table.read(Span()):
            rows += len(block.rows)
            size += block.size
            if not table.columns:
                for row in block.rows:
                    if type(row) is dict:
                        keys.update(row)
            has_enough = size > _SAMPLE_BYTES / shares or rows > _SAMPLE_ROWS / shares
            if has_enough or file.format not in ("json", "jsonl"):
                break
    return _Sample(rows, size, [*keys, *partition] if keys else ())


def survey_tables(run: Run, reader: RowReader, files: Sequence[Entry], consumers: int | None) -> Survey:
    chosen = spread([file for file in files if file.version] or files)
    threads = 16 if reader.sources.remote else 1
    samples = list(ordered_map(partial(_sample, reader, len(chosen)), chosen, threads))
    if keys := dict.fromkeys(key for sample in samples for key in sample.keys):
        require_columns(reader.named, keys, "the input")
    sampled_bytes = sum(sample.size for sample in samples)
    sampled_rows = sum(sample.rows for sample in samples)
    row_bytes = max(sampled_bytes / max(sampled_rows, 1), 1)
    total = sum(unpacked_size(reader.file(entry.name, among_tables=True), entry.size) for entry in files)
    return Survey(
        per_shard=per_shard_for(run, total / row_bytes, consumers),
        row_bytes=row_bytes,
        whole_below=int(1.5 * total / SHARDS_WANTED),
        hive_numbers=hive.numeric_keys(reader.partition_of(file.name) for file in files),
    )
