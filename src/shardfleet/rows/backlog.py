"""The rows that have been read and still need fetching or preparing. `Flow` calls it with its lock held."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardfleet.rows import pace
from shardfleet.rows.items import Chunk, RowSlice


@dataclass
class Backlog:
    to_fetch: deque[RowSlice] = field(default_factory=deque)
    to_prepare: deque[RowSlice] = field(default_factory=deque)
    being_fetched: int = 0
    being_prepared: int = 0
    items_made: int = 1  # this and the next start at 1, so that a row is first taken to give one item
    _rows_done: int = 1
    _rows: int = 0
    _bytes: int = 0

    def add(self, chunk: Chunk, rows: Sequence[RowSlice], *, needs_fetching: bool) -> None:
        chunk.shard_rows.unprepared += len(rows)
        self._rows += len(rows)
        self._bytes += len(rows) * chunk.row_bytes
        queue = self.to_fetch if needs_fetching else self.to_prepare
        if chunk.shard_rows.is_probe:
            queue.extendleft(rows)
        else:
            queue.extend(rows)

    def add_fetched(self, row: RowSlice) -> None:
        if row.chunk.shard_rows.is_probe:
            self.to_prepare.appendleft(row)
        else:
            self.to_prepare.append(row)

    def done(self, row: RowSlice) -> None:
        """Stop counting a row that has been prepared, has failed, or is no longer wanted."""
        row.chunk.shard_rows.unprepared -= 1
        self._rows -= 1
        self._bytes -= row.chunk.row_bytes
        self._rows_done += 1

    def has_room(self, threads: int, items_ahead: int) -> bool:
        """Whether more rows are needed to keep `threads` busy, or to make `items_ahead` items."""
        if self._rows < 2 * threads:
            return True
        rows_ahead = items_ahead * self._rows_done / self.items_made
        return self._rows < min(rows_ahead, pace.MOST_AHEAD) and self._bytes < pace.RAW_BYTES

    def slowest_stage(self) -> str | None:
        """Return the stage that an idle handler is waiting for, or None if no row is here."""
        if self.to_prepare:
            return "prepare"
        if self.to_fetch or self.being_fetched:
            return "fetch"
        return "prepare" if self.being_prepared else None
