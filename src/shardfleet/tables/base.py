"""What the readers of every format have in common."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import IO, Any, NamedTuple

from shardfleet.model.errors import UsageError
from shardfleet.model.rows import Format
from shardfleet.model.text import one_line, some_of, suggestion
from shardfleet.storage.base import Reader

MAX_ROW_BYTES = 256 * 1024**2  # of a tar's sample
MAX_LINE_CHARACTERS = 64 * 1024**2
BLOCK_ROWS = 4096
BLOCK_BYTES = 2 * 1024**2
_FORMATS: dict[str, Format] = {
    ".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv", ".tar": "tar",
}  # fmt: skip
_COMPRESSIONS = {".gz": "gzip", ".tgz": "gzip", ".zst": "zstd", ".zstd": "zstd"}


class DamagedError(UsageError):
    """A file that cannot be read to its end. That fails its shard, and not the publish."""


class ColumnError(UsageError):
    """The run file names a column that is not there."""


class Unreadable(NamedTuple):
    """In the place of a row."""

    reason: str


class Block(NamedTuple):
    """Rows that follow one another in one file."""

    rows: Any  # a pyarrow.RecordBatch, or a list of dicts and Unreadables
    places: Sequence[int | str]  # of each row in its file
    size: int


class Span(NamedTuple):
    """A part of a file: bytes of text and of a tar, rows of Parquet."""

    start: int = 0
    end: int | None = None
    line: int = 1  # at `start`
    rows: int | None = None


class RowFile(NamedTuple):
    store: Reader
    path: str
    format: Format

    @property
    def compression(self) -> str | None:
        return (
            _COMPRESSIONS.get(posixpath.splitext(self.path)[1].lower()) if self.format != "parquet" else None
        )

    def damaged(self, how: object) -> DamagedError:
        return DamagedError(
            f"{one_line(self.path)} is cut short or damaged: {one_line(str(how)).rstrip('.')[:300]}.",
            "Get the whole file again, or leave it out of `input`.",
        )

    @contextmanager
    def stream(self, start: int = 0) -> Iterator[IO[bytes]]:
        with self.store.open(self.path, start) as raw:
            if self.compression is None:
                yield raw
                return
            import pyarrow as pa  # which, unlike zstandard, notices a file that is cut short

            try:
                yield pa.input_stream(raw, compression=self.compression, buffer_size=256 * 1024)
            except OSError as error:
                if error.errno is None:
                    raise self.damaged(error) from None
                raise


def format_of(name: str) -> Format:
    stem, suffix = posixpath.splitext(name.lower())
    if suffix in _COMPRESSIONS:
        suffix = ".tar" if suffix == ".tgz" else posixpath.splitext(stem)[1]
    return _FORMATS.get(suffix, "files")


def require_pyarrow() -> None:
    if find_spec("pyarrow") is None:
        raise UsageError(
            "Row handlers need pyarrow, which is not installed.", "Run: pip install 'shardfleet[tables]'"
        )


def require_columns(wanted: Mapping[str, str], found: Sequence[str], where: str) -> None:
    """`wanted` gives the key that names each column."""
    for name, key in wanted.items():
        if name not in found:
            raise ColumnError(
                f"`{key}` names the column `{one_line(name)}`, and {one_line(where)} has {some_of(found, 30)}.",
                advice_on(name, found),
            )


def advice_on(name: str, found: Sequence[str]) -> str:
    alike = [other for other in found if other.strip().lower() == name.strip().lower()]
    nearest = f"Did you mean `{alike[0]}`?" if alike else suggestion(name, found)
    return one_line(nearest) or "Correct the name. A CSV file with no header needs `names` in [table]."


def in_blocks(rows: Iterator[tuple[int | str, Any, int]]) -> Iterator[Block]:
    """From each row's place, value, and the position at which it ends."""
    values: list[Any] = []
    places: list[int | str] = []
    start = end = 0
    for place, value, end in rows:
        values.append(value)
        places.append(place)
        if len(values) >= BLOCK_ROWS or end - start >= BLOCK_BYTES:
            yield Block(values, places, end - start)
            values, places, start = [], [], end
    if values:
        yield Block(values, places, end - start)


def cut_every(ends: Iterator[tuple[int, int]], per_shard: int) -> Iterator[Span]:
    """From the position and the line that follow each row. The last span runs to the file's end, whatever is there."""
    start, line, rows, cut = 0, 1, 0, (0, 1)
    try:
        for after in ends:
            if rows == per_shard:
                yield Span(start, cut[0], line, rows)
                (start, line), rows = cut, 0
            rows, cut = rows + 1, after
    except DamagedError:
        yield Span(start, None, line, None)
    else:
        yield Span(start, None, line, rows)
