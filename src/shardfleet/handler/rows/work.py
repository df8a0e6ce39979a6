"""What moves through the pipeline: a shard's work, its rows, their items, and batches of those."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardfleet.handler.rows.faults import RowFault
from shardfleet.handler.rows.results import Columns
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


class Row:
    __slots__ = ("at", "chunk", "download", "fault", "file", "left", "results", "value")

    def __init__(self, chunk: Chunk, at: int, value: Any) -> None:
        self.chunk, self.at, self.value = chunk, at, value
        self.left = 1  # its items that have no result yet, and one more until all of them are made
        self.results: list[tuple[Columns, int] | None] = []
        self.fault: RowFault | None = None
        self.file: Path | None = None
        self.download = 0  # bytes, if `file` is ours to delete

    @property
    def given(self) -> Any:
        """A copy, so that code which changes its row can be given it again."""
        if type(self.value) is not dict:
            return self.value
        return self.value.copy() if self.file is None else self.value | {"file": self.file}

    @property
    def name(self) -> str:
        chunk, place = self.chunk, self.chunk.places[self.at]
        if chunk.format in ("files", "tar"):
            return f"{chunk.path}, {place}" if chunk.format == "tar" else str(place)
        own_id = self.value.get("id") if type(self.value) is dict else None
        note = f" (id {own_id!s:.80})" if isinstance(own_id, str | int) else ""
        return f"{chunk.path}, {'row' if chunk.format == 'parquet' else 'line'} {place}{note}"


Item = tuple[Row, int, Any, Any]  # with its number in the row, its value, and its `size`


class Batch(NamedTuple):
    work: "Work"
    items: Sequence[Item]
    weight: int = 0
    tries: int = 0
    fit_before: int | None = None  # the batch size before running out of memory began to halve this one


@dataclass(eq=False)
class Work:
    """One shard in the pipeline. `Flow` changes it, and its `wake` tells the shard's own thread."""

    job: Job
    skip: int = 0  # rows that a checkpoint holds
    is_probe: bool = False
    rows: deque[Row] = field(default_factory=deque)  # in order, until they are written
    columns: dict[str, None] = field(default_factory=dict)
    pool: list[Item] = field(default_factory=list)  # not yet in a batch
    pool_bytes: int = 0
    unprepared: int = 0
    unfinished: int = 0
    unwritten_bytes: int = 0
    fresh_bytes: int = 0  # finished since its thread was last woken
    calls: int = 0  # under way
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
