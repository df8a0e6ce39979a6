"""What moves through the pipeline: a shard's work, its rows, their items, and batches of those."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from operator import itemgetter, setitem
from pathlib import Path
from typing import Any, NamedTuple

from shardfleet.handler.rows.faults import RowFault
from shardfleet.handler.rows.results import Columns, Slice
from shardfleet.model.job import Job


class Chunk(NamedTuple):
    """What the rows of one block share."""

    work: "Work"
    path: str
    format: str
    places: Sequence[int | str]
    kept: Columns
    row_bytes: int
    kept_bytes: int  # of a row


class ColumnRows:
    """Rows that are still columns. Their dicts are made when they are needed, and so need no copying."""

    __slots__ = ("_columns", "_end", "_start")

    def __init__(self, columns: dict[str, list[Any]], start: int, end: int) -> None:
        self._columns, self._start, self._end = columns, start, end

    def __len__(self) -> int:
        return self._end - self._start

    def __getitem__(self, part: slice) -> "ColumnRows":
        start, end, _ = part.indices(self._end - self._start)
        return ColumnRows(self._columns, self._start + start, self._start + end)

    def to_pylist(self) -> list[dict[str, Any]]:
        start, end = self._start, self._end
        rows: list[dict[str, Any]] = [{} for _ in range(start, end)]
        for name, column in self._columns.items():
            any(map(setitem, rows, repeat(name), column[start:end]))  # the loop, in C
        return rows


def fresh(values: Any) -> list[Any]:
    """The items, with dicts of their own, so that code which changes one can be given it again."""
    if type(values) is list:
        return [value.copy() if type(value) is dict else value for value in values]
    rows: list[Any] = values.to_pylist()
    return rows


class Strip:
    """Rows that are finished together. A row that is fetched or prepared is alone in its strip, with any number of
    items. Other rows are their own items, and come a batch to a strip, since an object for each would cost too much.
    """

    __slots__ = ("at", "chunk", "count", "download", "faults", "file", "items", "left", "results", "values")

    def __init__(self, chunk: Chunk, at: int, values: Any) -> None:
        self.chunk, self.at, self.values, self.count = chunk, at, values, len(values)
        self.items = 0
        self.left = 1  # its items that have no result yet, and one more until all of them are made
        self.results: list[tuple[int, Slice]] = []  # each with the number of its first item
        self.faults: dict[int, RowFault] = {}  # by row
        self.file: Path | None = None
        self.download = 0  # bytes, if `file` is ours to delete

    def row_of(self, item: int) -> int:
        return item if self.count > 1 else 0

    @property
    def given(self) -> dict[str, Any]:
        """Its only row."""
        row: dict[str, Any] = fresh(self.values)[0]
        return row if self.file is None else row | {"file": self.file}

    def name(self, row: int) -> str:
        chunk, place = self.chunk, self.chunk.places[self.at + row]
        if chunk.format in ("files", "tar"):
            return f"{chunk.path}, {place}" if chunk.format == "tar" else str(place)
        value = None if self.values is None else fresh(self.values[row : row + 1])[0]
        own_id = value.get("id") if type(value) is dict else None
        note = f" (id {own_id!s:.80})" if isinstance(own_id, str | int) else ""
        return f"{chunk.path}, {'row' if chunk.format == 'parquet' else 'line'} {place}{note}"

    def outputs(self) -> Sequence[tuple[int, Slice]]:
        """The results of the rows that have not failed, in order."""
        results = sorted(self.results, key=itemgetter(0))
        if not self.faults:
            return results
        return [
            (number + step, (columns, start + step, 1))
            for number, (columns, start, count) in results
            for step in range(count)
            if self.row_of(number + step) not in self.faults
        ]


class Items(NamedTuple):
    """Items of one strip that follow one another."""

    strip: Strip
    number: int  # of the first
    values: Any  # a list, ColumnRows or a pyarrow.RecordBatch
    size: float = 0  # by the handler's `size`


def _regrouped(parts: Sequence[Items], size: int) -> Iterator[list[Items]]:
    waiting = list(reversed(parts))
    while waiting:
        group, room = [], size
        while waiting and room:
            part = waiting.pop()
            if len(part.values) > room:
                waiting.append(part._replace(number=part.number + room, values=part.values[room:]))
                part = part._replace(values=part.values[:room])
            group.append(part)
            room -= len(part.values)
        yield group


class Batch(NamedTuple):
    work: "Work"
    parts: Sequence[Items]
    items: int
    weight: int = 0
    tries: int = 0
    fit_before: int | None = None  # the batch size before running out of memory began to halve this one

    def of(self, parts: Sequence[Items]) -> "Batch":
        items = sum([len(part.values) for part in parts])
        return Batch(self.work, parts, items, self.weight * items // self.items, self.tries, self.fit_before)

    def split(self, size: int) -> list["Batch"]:
        return [self.of(parts) for parts in _regrouped(self.parts, size)]


@dataclass(eq=False)
class Work:
    """One shard in the pipeline. `Flow` changes it, and its `wake` tells the shard's own thread."""

    job: Job
    skip: int = 0  # rows that a checkpoint holds
    is_probe: bool = False
    strips: deque[Strip] = field(default_factory=deque)  # in order, until they are written
    columns: dict[str, None] = field(default_factory=dict)
    pool: list[Items] = field(default_factory=list)  # not yet in a batch
    pool_items: int = 0
    pool_bytes: int = 0
    rows: int = 0  # read so far
    unprepared: int = 0
    unfinished: int = 0
    unwritten_bytes: int = 0
    fresh_bytes: int = 0  # finished since its thread was last woken
    in_user_code: int = 0  # calls and prepares under way
    steps: int = 0
    batch_size: int | None = None  # the least that the card has forced
    faults: deque[RowFault] = field(default_factory=deque)  # that its thread has not seen yet
    is_read: bool = False
    makes_way: bool = False
    dropped: bool = False
    error: BaseException | None = None
    wake: threading.Event = field(default_factory=threading.Event)

    @property
    def is_finished(self) -> bool:
        return self.is_read and not self.unfinished
