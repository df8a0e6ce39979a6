"""From a manifest's location to its rows, whether it is text, compressed text or Parquet."""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from shardfleet.inputs.listing import ListingWarnings
from shardfleet.inputs.manifest.formats import Row, text_rows, typed_rows
from shardfleet.spec.errors import UsageError
from shardfleet.spec.row_keys import TableKeys
from shardfleet.storage.disk import DiskStore
from shardfleet.storage.readers import Readers
from shardfleet.tables.base import RowFile, Span, Unreadable
from shardfleet.tables.formats import open_table, plain_suffix
from shardfleet.tables.records import BadLine
from shardfleet.tables.text_file import TextFile
from shardfleet.text import locations
from shardfleet.text.display import one_line

MAX_MANIFEST_BYTES = 4 * 1024**3
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_PARQUET = b"PAR1\x15"


def manifest_rows(
    location: str, keys: TableKeys, readers: Readers, warnings: ListingWarnings
) -> Iterator[Row]:
    """A manifest may have any name, so its first bytes say what it is."""
    with _local_copy(location, readers) as path:
        store = DiskStore(str(path.parent))
        with store.open(path.name) as stream:
            head = stream.read(len(_PARQUET))
        compression = next((name for mark, name in _COMPRESSIONS.items() if head.startswith(mark)), None)
        file = RowFile(store, path.name, "lines", compression, locations.shown(location))
        if head == _PARQUET:
            yield from typed_rows(_parquet_rows(file._replace(format="parquet"), keys), keys)
            return
        suffix = plain_suffix(locations.split(location)[1])
        table, rows = text_rows(TextFile(file, keys.encoding), suffix, keys)
        yield from rows
        warnings.skipped_lines += table.skipped_lines


@contextmanager
def _local_copy(location: str, readers: Readers) -> Iterator[Path]:
    """It is read more than once, which on a server would be slow, and might meet two versions."""
    subject = f"The manifest {one_line(locations.shown(location))}"
    reader, name = readers.find(location)
    if not name or location.endswith("/") or os.path.isdir(location):
        raise UsageError(f"{subject} is a folder.", "To take every file in it, use `input`.")
    file = reader.stat(name)
    if file is None:
        fix = "Give the path of a file. A relative path in a run file starts at that file's folder."
        raise UsageError(f"{subject} does not exist.", "Correct its URL." if reader.remote else fix)
    if file.size > MAX_MANIFEST_BYTES:
        raise UsageError(f"{subject} is over 4 GiB.", "Drop some columns, or divide it between runs.")
    if not reader.remote:
        yield Path(location)
        return
    with tempfile.TemporaryDirectory(prefix="shardfleet-") as folder:
        copy = Path(folder, "manifest")
        reader.download(name, copy)
        yield copy


def _parquet_rows(file: RowFile, keys: TableKeys) -> Iterator[tuple[int, dict[str, Any]]]:
    from shardfleet.tables.to_python import rows_of  # pyarrow is slow to import

    with closing(open_table(file, keys)) as table:
        rows = (row for block in table.read(Span()) for row in rows_of(block.rows))
        for number, row in enumerate(rows, 1):
            if isinstance(row, Unreadable):
                raise BadLine(number, f"i{row.reason[1:]}", "Mend the value, or drop its column.")
            yield number, {name: _as_json(value, number, name) for name, value in row.items()}


def _as_json(value: Any, row: int, column: str) -> Any:
    if isinstance(value, bytes):
        raise BadLine(
            row,
            f"its `{one_line(column)}` holds bytes.",
            'Drop that column, or use a row handler (`each = "row"`).',
        )
    if isinstance(value, dict):
        return {key: _as_json(item, row, column) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item, row, column) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
