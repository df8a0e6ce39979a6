"""What the readers of every format have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from shardfleet.spec.errors import UsageError
from shardfleet.spec.row_keys import Format
from shardfleet.storage.base import Reader
from shardfleet.text.display import one_line, some_of, suggestion

MAX_ROW_BYTES = 256 * 1024**2  # of a tar's sample
MAX_LINE_CHARACTERS = 64 * 1024**2
BLOCK_ROWS = 4096
BLOCK_BYTES = 2 * 1024**2


def for_width(size: int, columns: int, *, enough_for: int = 256) -> int:
    """Scale up a buffer's size for rows of more than `enough_for` columns.

    Each column of a batch has a fixed cost, so time would grow with the square of the columns if wider rows came in
    ever shorter batches.
    """
    return size * max(columns, enough_for) // enough_for


def rows_in_a_block(rows: int, size: int, columns: int, batch_rows: int) -> int:
    """Return how many rows to read at a time from a table of so many rows, bytes and columns."""
    return min(max(BLOCK_ROWS, batch_rows), for_width(BLOCK_BYTES, columns) * rows // max(size, 1) + 1)


class DamagedError(UsageError):
    """A file that cannot be read to its end. That fails its shard, and not the publish."""


class ColumnError(UsageError):
    """The run file names a column that is not there."""


class Unreadable(NamedTuple):
    """Takes the place of a row that could not be read."""

    reason: str  # a sentence that begins with "It"


class Block(NamedTuple):
    """Rows that follow one another in one file."""

    rows: Any  # a pyarrow.RecordBatch, or a list of dicts and Unreadables
    places: Sequence[int | str]  # of each row in its file
    size: int


class Span(NamedTuple):
    """A part of a file: bytes of text and of a tar, rows of Parquet and of Arrow."""

    start: int = 0
    end: int | None = None
    line: int = 1  # at `start`
    rows: int | None = None


class RowFile(NamedTuple):
    store: Reader
    path: str
    format: Format
    compression: str | None = None  # as pyarrow names it
    alias: str | None = None  # what to call it, if it is a copy
    batch_rows: int = 0  # how many the handler takes at once

    @property
    def name(self) -> str:
        return one_line(self.alias or self.path)

    def damaged(self, how: object) -> DamagedError:
        return DamagedError(
            f"{self.name} is cut short or damaged: {one_line(str(how)).rstrip('.')[:300]}.",
            "Get the whole file again, or leave it out of the run.",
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


class Table(ABC):
    """A file that is open to be read as rows."""

    columns: list[str] | None = None  # if the file states them
    rows: int | None = None  # if the file states them
    skipped_lines = 0  # so far: titles, blank lines and repeated headers

    @abstractmethod
    def cut(self, per_shard: int) -> Iterator[Span]:
        """Yield spans of about `per_shard` rows that together hold every row."""

    @abstractmethod
    def read(self, span: Span) -> Iterator[Block]:
        """Yield a span's rows. Raises UsageError if the rest of the file cannot be read."""

    @property
    def settled_keys(self) -> dict[str, Any]:
        """The [table] keys that took the whole file to tell. A reader of one span has to be given them."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Most formats hold nothing open between reads."""


def doubled(names: Iterable[str]) -> str | None:
    """The first name that is there more than once."""
    return next((name for name, times in Counter(names).items() if times > 1), None)


def require_columns(wanted: Mapping[str, str], found: Collection[str], where: str) -> None:
    """Raise ColumnError unless every wanted column is found. `wanted` maps each to the key that names it."""
    present = set(found)
    for name, key in wanted.items():
        if name not in present:
            raise ColumnError(
                f"`{key}` names the column `{one_line(name)}`, and {one_line(where)} has {some_of(list(found), 30)}.",
                advice_on(name, found),
            )


def advice_on(name: str, found: Collection[str]) -> str:
    alike = [other for other in found if other.strip().lower() == name.strip().lower()]
    nearest = f"Did you mean `{alike[0]}`?" if alike else suggestion(name, found)
    return one_line(nearest) or "Correct the name. A CSV file with no header needs `names` in [table]."


def in_blocks(rows: Iterator[tuple[int | str, Any, int]]) -> Iterator[Block]:
    """Group rows into blocks. Each row comes as its place, its value, and the position at which it ends."""
    values: list[Any] = []
    places: list[int | str] = []
    start = end = 0
    for place, value, end in rows:
        values.append(value)
        places.append(place)
        if len(values) >= BLOCK_ROWS or end - start >= BLOCK_BYTES:
            yield Block(values, places, end - start)
            values = []
            places = []
            start = end
    if values:
        yield Block(values, places, end - start)


def cut_every(ends: Iterator[tuple[int, int]], per_shard: int) -> Iterator[Span]:
    """Yield spans of `per_shard` rows, given the position and the line number that follow each row.

    The last span runs to the file's end, whatever is there.
    """
    start = end = 0
    start_line = end_line = 1
    rows = 0
    try:
        for position, line in ends:
            if rows == per_shard:
                yield Span(start, end, start_line, rows)
                start, start_line = end, end_line
                rows = 0
            rows += 1
            end, end_line = position, line
    except DamagedError:
        yield Span(start, None, start_line, None)
    else:
        yield Span(start, None, start_line, rows)
