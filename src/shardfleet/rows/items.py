"""What moves through the pipeline: a shard's rows, the items made of them, and batches of those."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise, repeat
from operator import itemgetter, setitem
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shardfleet.rows.copies import copied
from shardfleet.rows.faults import RowFault
from shardfleet.rows.results import Columns, ColumnSlice
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.tables.arrays import ARROW_ERRORS
from shardfleet.tables.parts import Labels
from shardfleet.text.redaction import redact

if TYPE_CHECKING:
    from shardfleet.inputs.rows.hashes import ShardHashes
    from shardfleet.rows.reuse import ReusableRows

_UNITS = {"parquet": "row ", "arrow": "row ", "json": "record ", "tar": ""}


class Chunk(NamedTuple):
    """What the rows of one block share."""

    shard_rows: "ShardRows"
    path: str
    format: str
    places: Sequence[int | str]
    kept: Columns
    row_bytes: int
    kept_bytes: int  # of a row
    labels: Mapping[str, Labels]  # of the kept columns
    first: int  # the position of its first row in the shard

    @property
    def name_prefix(self) -> str:
        """The start of a row's name, such as `a.csv, line `. Its place in the file follows."""
        return "" if self.format == "files" else f"{self.path}, {_UNITS.get(self.format, 'line ')}"


class ColumnRows:
    """Rows that are still columns. Their dicts are made when they are needed. `nested` columns need copying."""

    __slots__ = ("_end", "_nested", "_start", "columns")

    def __init__(self, columns: dict[str, list[Any]], nested: Set[str], start: int, end: int) -> None:
        self.columns = columns
        self._nested = nested
        self._start = start
        self._end = end

    def __len__(self) -> int:
        return self._end - self._start

    def __getitem__(self, part: slice) -> "ColumnRows":
        start, end, _ = part.indices(self._end - self._start)
        return ColumnRows(self.columns, self._nested, self._start + start, self._start + end)

    def to_pylist(self) -> list[dict[str, Any]]:
        start, end = self._start, self._end
        rows: list[dict[str, Any]] = [{} for _ in range(start, end)]
        for name, column in self.columns.items():
            values = map(copied, column[start:end]) if name in self._nested else column[start:end]
            any(map(setitem, rows, repeat(name), values))  # `row[name] = value` for each row, at C's speed
        return rows


class Prepared:
    """One item, as it was when `prepare` gave it. The copy for its first call is made ahead of that call."""

    __slots__ = ("_original", "_spares")

    def __init__(self, item: Any) -> None:
        self._original = copied(item)
        self._spares = [copied(self._original)]

    def __len__(self) -> int:
        return 1

    def to_pylist(self) -> list[Any]:
        return [self._spares.pop() if self._spares else copied(self._original)]


def copies_of(values: Any) -> list[Any]:
    """Return copies of the items, so that code which changes one in place can be given it again."""
    if type(values) is list:
        return [copied(value) for value in values]
    rows: list[Any] = values.to_pylist()
    return rows


def item_at(values: Any, position: int) -> Any:
    """Return one item to describe in a message, or None if it cannot be converted."""
    if isinstance(values, Prepared):
        return values.to_pylist()[0]
    with suppress(*ARROW_ERRORS):
        return copies_of(values[position : position + 1])[0]
    return None


class PassedRow(NamedTuple):
    """A row that has passed every stage, kept so that it can be sent through again as a probe."""

    chunk: Chunk
    at: int
    values: Any


class RowSlice:
    """Consecutive rows of one chunk that finish together.

    A row that is fetched or prepared is alone in its slice, with any number of items. Other rows are their own
    items, and a slice holds a batch of them, since an object for each would cost too much.
    """

    __slots__ = ("at", "chunk", "count", "download", "faults", "file", "items", "left", "results", "values")

    def __init__(self, chunk: Chunk, at: int, values: Any) -> None:
        self.chunk = chunk
        self.at = at  # the first row's position in the chunk
        self.values = values
        self.count = len(values)
        self.items = 0
        self.left = 1  # its items that have no result yet, and one more until all of them are made
        self.results: list[tuple[int, ColumnSlice]] = []  # each with the number of its first item
        self.faults: dict[int, RowFault] = {}  # by row
        self.file: Path | None = None
        self.download = 0  # bytes, if `file` is ours to delete

    @property
    def position(self) -> int:
        """Of its first row, in the shard."""
        return self.chunk.first + self.at

    def row_of(self, item: int) -> int:
        return item if self.count > 1 else 0

    @property
    def given(self) -> dict[str, Any]:
        """A copy of the slice's only row, as `prepare` gets it."""
        row: dict[str, Any] = copies_of(self.values)[0]
        return row if self.file is None else row | {"file": self.file}

    def name(self, row: int) -> str:
        chunk = self.chunk
        name = f"{chunk.name_prefix}{chunk.places[self.at + row]}"
        if chunk.format in ("files", "tar") or self.values is None:
            return name
        value = item_at(self.values, row)
        own_id = value.get("id") if type(value) is dict else None
        return f"{name} (id {redact(str(own_id)):.80})" if isinstance(own_id, str | int) else name

    def rows_as_items(self) -> "Items":
        """Make each row its own item, for a handler with no `prepare`."""
        self.items = self.left = self.count
        return Items(self, 0, self.values)

    def first_passed_row(self) -> PassedRow | None:
        row = 0
        while row in self.faults:
            row += 1
        if row == self.count:
            return None
        return PassedRow(self.chunk, self.at + row, self.values[row : row + 1])

    def finished(self) -> list["FinishedRows"]:
        """Return the rows with their results: in one piece, or row by row if some have failed."""
        whole = FinishedRows(self, range(self.count), sorted(self.results, key=itemgetter(0)))
        return whole.row_by_row() if self.faults else [whole]


class FinishedRows(NamedTuple):
    """Consecutive rows of one slice, with their results in order."""

    row_slice: RowSlice
    rows: range
    results: Sequence[tuple[int, ColumnSlice]]  # each with the number of its first item

    def row_by_row(self) -> list["FinishedRows"]:
        """Split into single rows. A row that has failed gets no results."""
        row_slice = self.row_slice
        results: dict[int, list[tuple[int, ColumnSlice]]] = {row: [] for row in self.rows}
        for number, (columns, start, count) in self.results:
            for step in range(count):
                results[row_slice.row_of(number + step)].append((number + step, (columns, start + step, 1)))
        return [
            FinishedRows(row_slice, range(row, row + 1), () if row in row_slice.faults else found)
            for row, found in results.items()
        ]


class Items(NamedTuple):
    """Consecutive items of one slice."""

    row_slice: RowSlice
    number: int  # of the first
    values: Any  # a list, ColumnRows, Prepared or a pyarrow.RecordBatch
    size: float = 0  # by the handler's `size`


def _regrouped(parts: Sequence[Items], size: int) -> Iterator[list[Items]]:
    """Yield the items in groups of `size`, cutting a part in two where a group ends inside it."""
    waiting = list(reversed(parts))
    while waiting:
        group = []
        room = size
        while waiting and room:
            part = waiting.pop()
            if len(part.values) > room:
                waiting.append(part._replace(number=part.number + room, values=part.values[room:]))
                part = part._replace(values=part.values[:room])
            group.append(part)
            room -= len(part.values)
        yield group


class Batch(NamedTuple):
    shard_rows: "ShardRows"
    parts: Sequence[Items]
    items: int
    weight: int = 0
    tries: int = 0
    fit_before: int | None = None  # the batch size before running out of memory began to halve this one

    def of(self, parts: Sequence[Items]) -> "Batch":
        """Return a batch of some of this one's items, with their share of its weight."""
        items = sum([len(part.values) for part in parts])
        return Batch(
            self.shard_rows, parts, items, self.weight * items // self.items, self.tries, self.fit_before
        )

    def single_items(self) -> list[Items]:
        return [part for [part] in _regrouped(self.parts, 1)]

    def cut(self, items: int) -> tuple["Batch", "Batch"]:
        """Return the first so many items, and the rest."""
        first: list[Items] = []
        rest: list[Items] = []
        for part in self.parts:
            if items > 0:
                first.append(part._replace(values=part.values[:items]))
            if items < len(part.values):
                start = max(items, 0)
                rest.append(part._replace(number=part.number + start, values=part.values[start:]))
            items -= len(part.values)
        return self.of(first), self.of(rest)

    def split(self, size: int) -> list["Batch"]:
        return [self.of(parts) for parts in _regrouped(self.parts, size)]


@dataclass(eq=False)
class ShardRows:
    """One shard in the pipeline. `Flow` changes it under its lock, and sets `wake` to tell the shard's thread."""

    shard: ShardSpec
    skip: int = 0  # rows that a checkpoint holds
    is_probe: bool = False
    hashes: "ShardHashes | None" = None  # once reading has begun
    reusable: "ReusableRows | None" = None
    model_seconds: float = 0
    row_slices: deque[RowSlice] = field(default_factory=deque)  # in order, until they are written
    columns: dict[str, None] = field(default_factory=dict)
    width: int = 0  # the most columns that a row and its result have had together
    kept_types: dict[str, Any] = field(default_factory=dict)  # Arrow's, for a shard that gives no row
    skipped_lines: int = 0
    pool: list[Items] = field(default_factory=list)  # not yet in a batch
    pool_items: int = 0
    pool_bytes: int = 0
    rows: int = 0  # read so far
    unprepared: int = 0
    unfinished: int = 0
    unwritten_bytes: int = 0
    newly_finished_bytes: int = 0  # finished since its thread was last woken
    in_user_code: int = 0  # calls and prepares under way
    steps: int = 0
    batch_size: int | None = None  # the least that the card has forced
    faults: list[RowFault] = field(default_factory=list)  # that its thread has not seen yet
    is_read: bool = False
    types_decided: bool = False  # its part's types are decided
    wants_next_shard: bool = False
    dropped: bool = False
    error: BaseException | None = None
    wake: threading.Event = field(default_factory=threading.Event)

    @property
    def is_finished(self) -> bool:
        return self.is_read and not self.unfinished

    @property
    def is_next_slice_finished(self) -> bool:
        return bool(self.row_slices) and not self.row_slices[0].left

    def add_rows(self, chunk: Chunk, first: int, values: Any, size: int) -> list[RowSlice]:
        """Add rows in slices of `size`. The first is shorter if that completes a batch in the pool."""
        first_end = size - self.pool_items % size
        edges = [0, *range(first_end, len(values), size), len(values)]
        row_slices = [RowSlice(chunk, first + start, values[start:end]) for start, end in pairwise(edges)]
        self.row_slices += row_slices
        self.rows += len(values)
        self.unfinished += len(values)
        self.unwritten_bytes += len(values) * chunk.kept_bytes
        return row_slices

    def add_finished_rows(self, row_slice: RowSlice, weight: int) -> None:
        self.row_slices.append(row_slice)
        self.rows += row_slice.count
        size = weight + row_slice.count * row_slice.chunk.kept_bytes
        self.unwritten_bytes += size
        self.newly_finished_bytes += size

    def has_failed_before(self, position: int) -> bool:
        if self.reusable is None or self.hashes is None:
            return False
        return self.hashes.of(position, position + 1) in self.reusable.failed_before

    def add_to_pool(self, parts: list[Items], count: int, weight: int) -> None:
        self.pool += parts
        self.pool_items += count
        self.pool_bytes += weight
