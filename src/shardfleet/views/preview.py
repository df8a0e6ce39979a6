"""The first rows of an output, whatever it is."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any, NamedTuple

from shardfleet.output.records import Records
from shardfleet.text.files import binary_format
from shardfleet.text.units import show_size

Row = dict[str, Any]
_ROWS = 8
_SHARDS_CONSIDERED = 1000
_SHARDS_TRIED = 64
_MOST_BYTES = 4 * 1024**2


class Preview(NamedTuple):
    name: str
    rows: list[Row]


def first_rows(file: IO[bytes], name: str, count: int) -> list[Row]:
    """A table's first rows, or other text's first lines. Any other file has none."""
    if name.endswith(".parquet"):
        import pyarrow.parquet as pq  # slow to import

        with suppress(ValueError, OSError):  # a shard handler may write anything under that name
            for batch in pq.ParquetFile(file, buffer_size=1024**2, pre_buffer=False).iter_batches(count):
                return list(batch.to_pylist())
        return []
    head = file.read(_MOST_BYTES)
    if binary_format(head):
        return []
    lines = head.decode(errors="replace").split("\n", count)[:count]
    return [_row_of(line) for line in lines if line.strip()]


def _row_of(line: str) -> Row:
    with suppress(ValueError, RecursionError):
        row = json.loads(line)
        if isinstance(row, dict):
            return row
    return {"line": line}


def preview(records: Records, *, complete: bool) -> Preview | None:
    """Of one of the run's first outputs. It lists no folder, so its cost does not grow with the run."""
    naming = records.require_run().naming
    store = records.store
    names = [shard.output_name(naming) for shard in islice(records.shards(), _SHARDS_CONSIDERED)]
    present = filter(records.committed(naming).has, (sorted(names) if complete else names)[:_SHARDS_TRIED])
    for name in present:
        with suppress(FileNotFoundError):
            if naming.of_folders:
                return Preview(name, list(_files_in(records, name)))
            with store.open_ranges(name) as file:
                return Preview(name, first_rows(file, name, _ROWS))
    return None


def _files_in(records: Records, folder: str) -> Iterator[Row]:
    for entry in islice(records.store.list(folder), _ROWS):
        yield {"file": entry.name[len(folder) + 1 :], "size": show_size(entry.size)}
