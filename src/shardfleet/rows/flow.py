"""The queues between the pipeline's stages, under one lock. Each is bounded, and no user code runs in here.

read -> to fetch -> to prepare -> a shard's pool -> batches -> call -> a shard's rows -> write
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, takewhile
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from shardfleet.rows import pace
from shardfleet.rows.faults import FaultDetail, RowFault, Stage, fails_any_row
from shardfleet.rows.items import Batch, Chunk, Items, Prepared, RowSlice, ShardRows
from shardfleet.rows.results import Results
from shardfleet.tables.base import for_width

RAW_BYTES = 16 * 1024**2
READY_BYTES = 64 * 1024**2
UNWRITTEN_BYTES = 256 * 1024**2
WRITE_BYTES = 4 * 1024**2
_TURN_PATIENCE = 5.0


class FlowOptions(NamedTuple):
    batch_size: int
    slots: int
    preparers: int  # with none, a row is its own item
    sorts: bool
    retries: int
    fetchers: int = 0
    fault_detail: FaultDetail = "text"


class PassedRow(NamedTuple):
    """A row that has passed."""

    chunk: Chunk
    at: int
    values: Any


class Flow:
    def __init__(self, options: FlowOptions, discard: Callable[[Path], None]) -> None:
        self.options, self._discard = options, discard
        self.passed_row: PassedRow | None = None
        self.last_success: dict[Stage, float] = {"fetch": -math.inf, "prepare": -math.inf, "call": -math.inf}
        self.steps = self.drops = 0
        self.shards: list[ShardRows] = []
        self.on_batch: Callable[[], object] = lambda: None  # for a caller that cannot wait on a lock
        self._lock = threading.RLock()
        self._reading, self._fetching, self._preparing, self._calling, self._deciding_types = (
            threading.Condition(self._lock) for _ in range(5)
        )
        self._to_read, self._to_fetch, self._to_prepare = (
            deque[ShardRows](),
            deque[RowSlice](),
            deque[RowSlice](),
        )
        self._batches = deque[Batch]()
        self._raw_rows = self._raw_bytes = self._ready_items = self._ready_bytes = 0
        self._fetches = self._prepares = self._calls = 0
        self._rows_prepared = self._items_made = 1
        self._seconds_per_item: float | None = None
        self._ahead = pace.items_ahead(options.batch_size, options.slots, None, sorts=options.sorts)
        self._size, self._meter = (
            pace.BatchSize(options.batch_size, options.batch_size),
            pace.Meter(options.slots),
        )
        self._quiet_until = 0.0
        self._held_back = self._closed = self.serving = False

    # A shard's own thread

    def add_fetchers(self, count: int) -> None:
        """Before the first shard, which shows whether rows are files."""
        self.options = self.options._replace(fetchers=count, preparers=self.options.preparers or 1)

    def open(self, shard_rows: ShardRows) -> None:
        with self._lock:
            self._to_read.append(shard_rows)
            self._reading.notify()

    def adopt(self, shard_rows: ShardRows) -> None:
        """The handler is called, and its time measured, only while it has been given a shard."""
        with self._lock:
            self._measure()
            self.shards.append(shard_rows)
            self._calling.notify_all()
            self.on_batch()

    def probe(self) -> ShardRows:
        """Send the row that has passed through again, ahead of all others."""
        with self._lock:
            assert self.passed_row is not None
            chunk = self.passed_row.chunk
            shard_rows = ShardRows(chunk.shard_rows.shard, is_probe=True, is_read=True)
            self.admit(chunk._replace(shard_rows=shard_rows), self.passed_row.at, self.passed_row.values, {})
            return shard_rows

    def written(self, shard_rows: ShardRows, size: int) -> None:
        with self._lock:
            shard_rows.unwritten_bytes = (
                max(shard_rows.unwritten_bytes - size, 0) if shard_rows.row_slices else 0
            )
            self._reading.notify()

    def await_earlier_parts(self, shard_rows: ShardRows) -> None:
        """Of shards that finish together, the first one's types stand, whichever thread is quicker."""

        def is_its_turn() -> bool:
            earlier = takewhile(lambda other: other is not shard_rows, self.shards)
            return all(other.types_decided or other.dropped or not other.is_finished for other in earlier)

        with self._lock:
            self._deciding_types.wait_for(is_its_turn, _TURN_PATIENCE)

    def mark_types_decided(self, shard_rows: ShardRows) -> None:
        with self._lock:
            shard_rows.types_decided = True
            self._deciding_types.notify_all()

    def abort(self, shard_rows: ShardRows, error: BaseException) -> None:
        shard_rows.error = shard_rows.error or error
        self._drop(shard_rows)
        shard_rows.wake.set()

    def leave(self, shard_rows: ShardRows) -> None:
        with self._lock:
            self._measure()
            self._drop(shard_rows)
            self.shards = [other for other in self.shards if other is not shard_rows]
            shard_rows.row_slices.clear()

    def _drop(self, shard_rows: ShardRows) -> None:
        """What is still queued for it is passed over."""
        with self._lock:
            shard_rows.dropped = True
            self.drops += 1
            self._cut(shard_rows)
            self._wake_all()

    def seconds_spent(self) -> dict[str, float]:
        with self._lock:
            self._measure()
            return self._meter.drain()

    def serve(self, serving: bool) -> None:
        with self._lock:
            self.serving = serving
            self._wake_all()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for shard_rows in self.shards:
                self.abort(shard_rows, EOFError())
            self.serve(False)

    def _wake_all(self) -> None:
        for waiters in (self._reading, self._fetching, self._preparing, self._calling, self._deciding_types):
            waiters.notify_all()
        self.on_batch()

    def _await_turn(self, waiters: threading.Condition, may_go_on: Callable[[], object]) -> None:
        while (
            waiters.wait_for(may_go_on)
            and self._batches
            and (pause := self._quiet_until - time.monotonic()) > 0
        ):
            waiters.wait(pause)

    # Reading

    def next_to_read(self) -> ShardRows | None:
        with self._lock:
            self._reading.wait_for(lambda: self._to_read or self._closed)
            return None if self._closed else self._to_read[0]

    def _has_ready_room(self) -> bool:
        return not self._batches or (self._ready_items < self._ahead and self._ready_bytes < READY_BYTES)

    def _has_room_to_read(self) -> bool:
        # One slow row keeps those behind it from being written, and may itself wait for a batch to fill.
        width = max((shard_rows.width for shard_rows in self.shards), default=0)
        most = for_width(UNWRITTEN_BYTES, width, enough_for=4096)
        held_back = sum(shard_rows.unwritten_bytes for shard_rows in self.shards) > most
        if held_back != self._held_back:
            self._measure()
            self._held_back = held_back
            for shard_rows in self.shards:
                self._cut(shard_rows)
        if held_back or not self.options.preparers:
            return not held_back and self._has_ready_room()
        rows_ahead = self._ahead * self._rows_prepared / self._items_made
        return self._raw_rows < 2 * (self.options.fetchers + self.options.preparers) or (
            self._raw_rows < min(rows_ahead, pace.MOST_AHEAD) and self._raw_bytes < RAW_BYTES
        )

    def await_room(self, shard_rows: ShardRows) -> bool:
        with self._lock:
            self._await_turn(
                self._reading, lambda: shard_rows.dropped or self._closed or self._has_room_to_read()
            )
            return not (shard_rows.dropped or self._closed)

    def admit(self, chunk: Chunk, first: int, values: Any, unreadable: Mapping[int, RowFault]) -> None:
        """`values` are the chunk's rows from `first` on, and `unreadable` goes by their positions."""
        shard_rows, is_staged = chunk.shard_rows, bool(self.options.preparers)
        with self._lock:
            self._measure()
            size = 1 if is_staged or unreadable else self.options.batch_size
            edges = [0, *range(size - shard_rows.pool_items % size, len(values), size), len(values)]
            row_slices = [RowSlice(chunk, first + start, values[start:end]) for start, end in pairwise(edges)]
            shard_rows.row_slices += row_slices
            shard_rows.rows += len(values)
            shard_rows.unfinished += len(values)
            shard_rows.unwritten_bytes += len(values) * chunk.kept_bytes
            for position, fault in unreadable.items():
                self._end_items(row_slices[position], 0, 1, fault)
            row_slices = [row_slice for row_slice in row_slices if row_slice.left]
            if not is_staged:
                for row_slice in row_slices:
                    row_slice.items = row_slice.left = row_slice.count
                count = len(values) - len(unreadable)
                self._add_items(
                    shard_rows,
                    [Items(one, 0, one.values) for one in row_slices],
                    count,
                    count * chunk.row_bytes,
                )
                return
            shard_rows.unprepared += len(row_slices)
            self._raw_rows += len(row_slices)
            self._raw_bytes += len(row_slices) * chunk.row_bytes
            queue = self._to_fetch if self.options.fetchers else self._to_prepare
            (queue.extendleft if shard_rows.is_probe else queue.extend)(row_slices)
            (self._fetching if self.options.fetchers else self._preparing).notify_all()

    def finish_reading(self, shard_rows: ShardRows) -> None:
        """Then wait until the next shard is needed, and ask for it."""
        with self._lock:
            self._measure()
            self._to_read.popleft()
            shard_rows.is_read = True
            self._cut(shard_rows)
            shard_rows.wake.set()
            most = self.options.slots + 4
            self._reading.wait_for(
                lambda: (
                    shard_rows.dropped
                    or self._closed
                    or (len(self.shards) < most and self._has_room_to_read())
                )
            )
            shard_rows.wants_next_shard = True
            shard_rows.wake.set()

    # Fetching and preparing

    def next_to_fetch(self) -> RowSlice | None:
        most = self.options.fetchers + self.options.preparers
        with self._lock:
            self._fetching.wait_for(lambda: self._closed or (self._to_fetch and len(self._to_prepare) < most))
            self._fetches += 1
            return None if self._closed else self._to_fetch.popleft()

    def fetched(self, row: RowSlice, began: float, fault: RowFault | None) -> None:
        with self._lock:
            self._measure()
            self._fetches -= 1
            if fault or row.chunk.shard_rows.dropped:
                return self._end_preparing(row, fault)
            self.last_success["fetch"] = max(self.last_success["fetch"], began)
            (self._to_prepare.appendleft if row.chunk.shard_rows.is_probe else self._to_prepare.append)(row)
            return self._preparing.notify()

    def next_to_prepare(self) -> RowSlice | None:
        with self._lock:
            self._await_turn(
                self._preparing, lambda: self._closed or (self._to_prepare and self._has_ready_room())
            )
            if self._closed:
                return None
            row = self._to_prepare.popleft()
            self._prepares += 1
            row.chunk.shard_rows.in_user_code += 1
            self._fetching.notify()
            return row

    def add_item(self, row: RowSlice, item: Prepared, size: Any, weight: int) -> bool:
        """False once the row's further items are not wanted."""
        shard_rows = row.chunk.shard_rows
        with self._lock:
            if row.items:
                self._await_turn(
                    self._preparing, lambda: self._closed or shard_rows.dropped or self._has_ready_room()
                )
            else:
                weight += row.chunk.row_bytes + row.download
            row.left += 1
            self._items_made += 1
            row.items += 1
            self._add_items(shard_rows, [Items(row, row.items - 1, item, size)], 1, weight)
            return not (self._closed or shard_rows.dropped or row.faults)

    def prepared(self, row: RowSlice, began: float, fault: RowFault | None) -> None:
        with self._lock:
            if not fault and not row.chunk.shard_rows.dropped:
                self.last_success["prepare"] = max(self.last_success["prepare"], began)
            row.chunk.shard_rows.in_user_code -= 1
            self._end_preparing(row, fault)
            self._prepares -= 1

    def _end_preparing(self, row: RowSlice, fault: RowFault | None) -> None:
        shard_rows = row.chunk.shard_rows
        shard_rows.unprepared -= 1
        self._raw_rows -= 1
        self._raw_bytes -= row.chunk.row_bytes
        self._rows_prepared += 1
        self._end_items(row, 0, 1, fault)
        self._cut(shard_rows)
        self._stepped(shard_rows)
        if self._has_room_to_read():
            self._reading.notify()

    # Batching

    def _add_items(self, shard_rows: ShardRows, parts: list[Items], count: int, weight: int) -> None:
        shard_rows.pool += parts
        shard_rows.pool_items += count
        shard_rows.pool_bytes += weight
        self._cut(shard_rows)

    def _cut(self, shard_rows: ShardRows) -> None:
        size = self.options.batch_size
        is_all = shard_rows.dropped or (not shard_rows.unprepared and (shard_rows.is_read or self._held_back))
        wanted = (
            size * pace.SORTED_BATCHES if self.options.sorts and shard_rows.pool_bytes < READY_BYTES else size
        )
        if not shard_rows.pool or (shard_rows.pool_items < wanted and not is_all):
            return
        self._measure()
        if self.options.sorts:
            shard_rows.pool.sort(
                key=attrgetter("size"), reverse=True
            )  # the batch least likely to fit comes first
        batches = Batch(shard_rows, shard_rows.pool, shard_rows.pool_items, shard_rows.pool_bytes).split(size)
        rest = Batch(shard_rows, [], 0) if is_all or batches[-1].items == size else batches.pop()
        shard_rows.pool, shard_rows.pool_items, shard_rows.pool_bytes = (
            list(rest.parts),
            rest.items,
            rest.weight,
        )
        self._queue(batches, first=shard_rows.is_probe)

    def _queue(self, batches: Sequence[Batch], *, first: bool) -> None:
        if first:
            self._batches.extendleft(reversed(batches))
        else:
            self._batches.extend(batches)
        for batch in batches:
            self._ready_items += batch.items
            self._ready_bytes += batch.weight
        self._calling.notify(len(batches))
        self.on_batch()

    # Calling

    def next_batch(self, *, wait: bool) -> Batch | None:
        with self._lock:
            while self.serving:
                if not self._batches or not (self.shards or self._batches[0].shard_rows.dropped):
                    if not wait:
                        break
                    self._calling.wait()
                    continue
                self._measure()
                if batch := self._take():
                    self._calls += 1
                    batch.shard_rows.in_user_code += 1
                    seconds = batch.items * (self._seconds_per_item or 0)
                    self._quiet_until = self._meter.since + pace.quiet_seconds(seconds, self.options.slots)
                    return batch
            return None

    def _take(self) -> Batch | None:
        batch = self._batches.popleft()
        shard_rows = batch.shard_rows
        self._ready_items -= batch.items
        self._ready_bytes -= batch.weight
        if self._has_ready_room():
            (self._preparing if self.options.preparers else self._reading).notify_all()
        if batch.items > self._size.now:
            batch, *rest = batch.split(self._size.now)
            self._queue(rest, first=True)
        # A row's other items are not worth a call once one of them has failed.
        if (shard_rows.dropped or self.options.preparers) and (
            unwanted := [one for one in batch.parts if shard_rows.dropped or one.row_slice.faults]
        ):
            batch = batch.of([one for one in batch.parts if not any(one is other for other in unwanted)])
            for part in unwanted:
                self._end_items(part.row_slice, part.number, len(part.values), None)
            self._stepped(shard_rows)
        return batch if batch.items else None

    def succeeded(
        self,
        batch: Batch,
        results: Results,
        faults: dict[int, RowFault],
        weight: int,
        call: tuple[float, float],
    ) -> None:
        """`call` is when it began and ended."""
        shard_rows, (began, ended), (columns, exceptions) = batch.shard_rows, call, results
        with self._lock:
            self._end_call(shard_rows)
            self._meter.add("handler", ended - self._meter.since)
            self._meter.add("commit", self._meter.since - ended)
            self._learn_pace(shard_rows, (ended - began) / batch.items)
            if len(faults) < batch.items:
                self.last_success["call"] = max(self.last_success["call"], began)
            position = 0
            for part in [one.parts[0] for one in batch.split(1)] if exceptions else batch.parts:
                count = len(part.values)
                if position in faults:
                    self._retry_or_fail(batch.of([part]), faults[position])
                else:
                    if position not in exceptions:
                        part.row_slice.results.append((part.number, (columns, position, count)))
                    self._end_items(part.row_slice, part.number, count, None)
                position += count
            shard_rows.width = max(shard_rows.width, len(shard_rows.columns) + len(columns))
            shard_rows.unwritten_bytes += weight
            shard_rows.newly_finished_bytes += (
                weight + batch.items * batch.parts[0].row_slice.chunk.kept_bytes
            )
            self._stepped(shard_rows)

    def failed(self, batch: Batch, fault: RowFault | None) -> None:
        """With no fault, the call was cancelled."""
        with self._lock:
            self._end_call(batch.shard_rows)
            if fault is None:
                self._queue([batch], first=True)
            else:
                self._retry_or_fail(batch, fault)
            self._stepped(batch.shard_rows)

    def _end_call(self, shard_rows: ShardRows) -> None:
        self._measure()
        self._calls -= 1
        shard_rows.in_user_code -= 1

    def _learn_pace(self, shard_rows: ShardRows, seconds: float) -> None:
        options, before = self.options, self._seconds_per_item or seconds
        self._seconds_per_item = before + (seconds - before) / (4 * options.slots)
        self._ahead = pace.items_ahead(
            options.batch_size, options.slots, self._seconds_per_item, sorts=options.sorts
        )
        shard_rows.batch_size = min(shard_rows.batch_size or self._size.now, self._size.now)
        self._size.fitted()

    def _retry_or_fail(self, batch: Batch, fault: RowFault) -> None:
        is_oom = fault.cause == "oom"
        if fault.cause == "exception" and not fault.missing_key and batch.tries < self.options.retries:
            self._queue([batch._replace(tries=batch.tries + 1)], first=True)
        elif batch.items > 1 and not fails_any_row(fault):
            fit_before = batch.fit_before or (self._size.now if is_oom else None)
            if is_oom:
                self._size.did_not_fit(batch.items)
            self._queue(
                batch._replace(tries=0, fit_before=fit_before).split((batch.items + 1) // 2), first=True
            )
        else:
            if is_oom and batch.fit_before:  # this item is what did not fit
                self._size.now, batch.shard_rows.batch_size = batch.fit_before, None
            for part in batch.parts:
                self._end_items(part.row_slice, part.number, len(part.values), fault)

    # Finishing

    def _end_items(self, row_slice: RowSlice, number: int, count: int, fault: RowFault | None) -> None:
        shard_rows = row_slice.chunk.shard_rows
        if fault and (row := row_slice.row_of(number)) not in row_slice.faults:
            row_slice.faults[row], fault.row = fault, fault.row or row_slice.name(row)
            if fails_any_row(fault):
                self.abort(shard_rows, fault.raised(fault.cause, fault.error))
            shard_rows.faults.append(fault)
            shard_rows.wake.set()
        row_slice.left -= count
        if row_slice.left:
            return
        passed = (
            next((row for row in range(row_slice.count) if row not in row_slice.faults), None)
            if row_slice.faults
            else 0
        )
        if passed is not None and not shard_rows.dropped and (row_slice.items or self.passed_row is None):
            self.passed_row = PassedRow(
                row_slice.chunk, row_slice.at + passed, row_slice.values[passed : passed + 1]
            )
        row_slice.values = None
        shard_rows.unfinished -= row_slice.count
        if row_slice.file and row_slice.download:
            self._discard(row_slice.file)

    def _stepped(self, shard_rows: ShardRows) -> None:
        shard_rows.steps += 1
        self.steps += 1
        if (
            shard_rows.newly_finished_bytes > for_width(WRITE_BYTES, shard_rows.width)
            or shard_rows.is_finished
            or shard_rows.dropped
        ):
            shard_rows.newly_finished_bytes = 0
            shard_rows.wake.set()

    def _measure(self) -> None:
        self._meter.advance(time.monotonic(), self._calls, self._waiting_for() if self.shards else None)

    def _waiting_for(self) -> str:
        if self._batches or self._held_back:
            return "commit"
        is_fetching = self._to_fetch or self._fetches
        if self._to_prepare or (self._prepares and not is_fetching):
            return "prepare"
        if is_fetching or self._to_read:
            return "fetch"
        return "commit" if not self._calls and self.shards[-1].is_finished else "queue"
