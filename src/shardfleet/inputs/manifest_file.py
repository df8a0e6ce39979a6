"""From a manifest's location to its rows, whether it is text, compressed text or Parquet."""

import gzip
import io
import math
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import IO, Any

from shardfleet.inputs.manifest_formats import Row, rows_of, typed_rows
from shardfleet.inputs.manifest_text import lines_in
from shardfleet.model import locations
from shardfleet.model.errors import UsageError
from shardfleet.model.rows import TableKeys
from shardfleet.model.text import one_line
from shardfleet.storage.readers import Readers
from shardfleet.tables.records import BadLine

MAX_MANIFEST_BYTES = 4 * 1024**3  # it is held in memory, since the only accent may be on the last line
_GZIP, _ZSTD, _PARQUET = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PAR1\x15"


def manifest_rows(location: str, keys: TableKeys, readers: Readers) -> Iterator[Row]:
    subject = f"The manifest {one_line(locations.shown(location))}"
    reader, name = readers.find(location)
    if not name or location.endswith("/") or os.path.isdir(location):
        raise UsageError(f"{subject} is a folder.", "To take every file in it, use `input`.")
    if (file := reader.stat(name)) is None:
        fix = "Give the path of a file. A relative path in a run file starts at that file's folder."
        raise UsageError(f"{subject} does not exist.", "Correct its URL." if reader.remote else fix)
    if file.size > MAX_MANIFEST_BYTES:
        raise _too_large(subject)
    with reader.open(name) as stream:
        data = _whole(stream, subject)
    if data.startswith(_PARQUET):
        return typed_rows(_parquet_rows(data, subject), keys)
    if data.startswith((_GZIP, _ZSTD)):
        data = _unpacked(data, subject)
    plain_name = re.sub(r"(?i)\.(gz|zstd?)$", "", locations.split(location)[1])
    return rows_of(lines_in(data, subject), plain_name, keys)


def _too_large(subject: str) -> UsageError:
    return UsageError(f"{subject} is over 4 GiB.", "Drop some columns, or divide it between runs.")


def _whole(stream: IO[bytes] | gzip.GzipFile, subject: str) -> bytes:
    data = io.BytesIO()
    while chunk := stream.read(16 * 1024**2):
        if data.tell() + data.write(chunk) > MAX_MANIFEST_BYTES:
            raise _too_large(subject)
    return data.getvalue()


@contextmanager
def _damage(subject: str) -> Iterator[None]:
    try:
        yield
    except (BadLine, UsageError):
        raise
    except (OSError, EOFError, ValueError, zlib.error) as error:
        how = one_line(str(error)).rstrip(".")[:200]
        raise UsageError(f"{subject} is cut short or damaged: {how}.", "Get the whole file again.") from None


def _arrow(subject: str) -> Any:
    if find_spec("pyarrow") is None:
        raise UsageError(
            f"{subject} needs pyarrow, which is not installed.", "Run: pip install 'shardfleet[tables]'"
        )
    import pyarrow.parquet

    return pyarrow


def _unpacked(data: bytes, subject: str) -> bytes:
    with _damage(subject):
        if data.startswith(_GZIP):
            return _whole(gzip.GzipFile(fileobj=io.BytesIO(data)), subject)
        return _whole(_arrow(subject).input_stream(io.BytesIO(data), compression="zstd"), subject)


def _parquet_rows(data: bytes, subject: str) -> Iterator[tuple[int, dict[str, Any]]]:
    arrow = _arrow(subject)
    with _damage(subject):
        batches = arrow.parquet.ParquetFile(arrow.BufferReader(data)).iter_batches(1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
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
