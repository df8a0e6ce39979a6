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
from shardfleet.rows.faults import Kept, RowFault, Stage, is_not_about_rows
from shardfleet.rows.results import Results
from shardfleet.rows.work import Batch, Chunk, Items, Prepared, RowSlice, ShardRows
from shardfleet.tables.base import for_width

RAW_BYTES = 16 * 1024**2
READY_BYTES = 64 * 1024**2
UNWRITTEN_BYTES = 256 * 1024**2
WRITE_BYTES = 4 * 1024**2
_TURN_PATIENCE = 5.0


class Shape(NamedTuple):
    batch_size: int
    slots: int
    preparers: int  # with none, a row is its own item
    sorts: bool
    retries: int
    fetchers: int = 0
    keeps: Kept = "text"


class Canary(NamedTuple):
    """A row that has passed."""

    chunk: Chunk
    at: int
    values: Any


class Flow:
    def __init__(self, shape: Shape, discard: Callable[[Path], None]) -> None:
        self.shape, self._discard = shape, discard
        self.canary: Canary | None = None
        self.well_at: dict[Stage, float] = {"fetch": -math.inf, "prepare": -math.inf, "call": -math.inf}
        self.steps = self.drops = 0
        self.works: list[ShardRows] = []
        self.on_batch: Callable[[], object] = lambda: None  # for a caller that cannot wait on a lock
        self._lock = threading.RLock()
        self._reading, self._fetching, self._preparing, self._calling, self._ruling = (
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
        self._ahead = pace.items_ahead(shape.batch_size, shape.slots, None, sorts=shape.sorts)
        self._size, self._meter = pace.BatchSize(shape.batch_size, shape.batch_size), pace.Meter(shape.slots)
        self._quiet_until = 0.0
        self._held_back = self._closed = self.serving = False

    # A shard's own thread

    def add_fetchers(self, count: int) -> None:
        """Before the first shard, which shows whether rows are files."""
        self.shape = self.shape._replace(fetchers=count, preparers=self.shape.preparers or 1)

    def open(self, work: ShardRows) -> None:
        with self._lock:
            self._to_read.append(work)
            self._reading.notify()

    def adopt(self, work: ShardRows) -> None:
        """The handler is called, and its time measured, only while it has been given a shard."""
        with self._lock:
            self._measure()
            self.works.append(work)
            self._calling.notify_all()
            self.on_batch()

    def probe(self) -> ShardRows:
        """Send the row that has passed through again, ahead of all others."""
        with self._lock:
            assert self.canary is not None
            chunk = self.canary.chunk
            work = ShardRows(chunk.work.shard, is_probe=True, is_read=True)
            self.admit(chunk._replace(work=work), self.canary.at, self.canary.values, {})
            return work

    def written(self, work: ShardRows, size: int) -> None:
        with self._lock:
            work.unwritten_bytes = max(work.unwritten_bytes - size, 0) if work.strips else 0
            self._reading.notify()

    def await_earlier_parts(self, work: ShardRows) -> None:
        """Of shards that finish together, the first one's types stand, whichever thread is quicker."""

        def is_its_turn() -> bool:
            earlier = takewhile(lambda other: other is not work, self.works)
            return all(other.is_ruled_on or other.dropped or not other.is_finished for other in earlier)

        with self._lock:
            self._ruling.wait_for(is_its_turn, _TURN_PATIENCE)

    def ruled_on(self, work: ShardRows) -> None:
        with self._lock:
            work.is_ruled_on = True
            self._ruling.notify_all()

    def abort(self, work: ShardRows, error: BaseException) -> None:
        work.error = work.error or error
        self._drop(work)
        work.wake.set()

    def leave(self, work: ShardRows) -> None:
        with self._lock:
            self._measure()
            self._drop(work)
            self.works = [other for other in self.works if other is not work]
            work.strips.clear()

    def _drop(self, work: ShardRows) -> None:
        """What is still queued for it is passed over."""
        with self._lock:
            work.dropped = True
            self.drops += 1
            self._cut(work)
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
            for work in self.works:
                self.abort(work, EOFError())
            self.serve(False)

    def _wake_all(self) -> None:
        for waiters in (self._reading, self._fetching, self._preparing, self._calling, self._ruling):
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
        width = max((work.width for work in self.works), default=0)
        most = for_width(UNWRITTEN_BYTES, width, enough_for=4096)
        held_back = sum(work.unwritten_bytes for work in self.works) > most
        if held_back != self._held_back:
            self._measure()
            self._held_back = held_back
            for work in self.works:
                self._cut(work)
        if held_back or not self.shape.preparers:
            return not held_back and self._has_ready_room()
        rows_ahead = self._ahead * self._rows_prepared / self._items_made
        return self._raw_rows < 2 * (self.shape.fetchers + self.shape.preparers) or (
            self._raw_rows < min(rows_ahead, pace.MOST_AHEAD) and self._raw_bytes < RAW_BYTES
        )

    def await_room(self, work: ShardRows) -> bool:
        with self._lock:
            self._await_turn(self._reading, lambda: work.dropped or self._closed or self._has_room_to_read())
            return not (work.dropped or self._closed)

    def admit(self, chunk: Chunk, first: int, values: Any, unreadable: Mapping[int, RowFault]) -> None:
        """`values` are the chunk's rows from `first` on, and `unreadable` goes by their positions."""
        work, is_staged = chunk.work, bool(self.shape.preparers)
        with self._lock:
            self._measure()
            size = 1 if is_staged or unreadable else self.shape.batch_size
            edges = [0, *range(size - work.pool_items % size, len(values), size), len(values)]
            strips = [RowSlice(chunk, first + start, values[start:end]) for start, end in pairwise(edges)]
            work.strips += strips
            work.rows += len(values)
            work.unfinished += len(values)
            work.unwritten_bytes += len(values) * chunk.kept_bytes
            for position, fault in unreadable.items():
                self._end_items(strips[position], 0, 1, fault)
            strips = [strip for strip in strips if strip.left]
            if not is_staged:
                for strip in strips:
                    strip.items = strip.left = strip.count
                count = len(values) - len(unreadable)
                self._add_items(
                    work, [Items(one, 0, one.values) for one in strips], count, count * chunk.row_bytes
                )
                return
            work.unprepared += len(strips)
            self._raw_rows += len(strips)
            self._raw_bytes += len(strips) * chunk.row_bytes
            queue = self._to_fetch if self.shape.fetchers else self._to_prepare
            (queue.extendleft if work.is_probe else queue.extend)(strips)
            (self._fetching if self.shape.fetchers else self._preparing).notify_all()

    def finish_reading(self, work: ShardRows) -> None:
        """Then wait until the next shard is needed, and ask for it."""
        with self._lock:
            self._measure()
            self._to_read.popleft()
            work.is_read = True
            self._cut(work)
            work.wake.set()
            most = self.shape.slots + 4
            self._reading.wait_for(
                lambda: work.dropped or self._closed or (len(self.works) < most and self._has_room_to_read())
            )
            work.makes_way = True
            work.wake.set()

    # Fetching and preparing

    def next_to_fetch(self) -> RowSlice | None:
        most = self.shape.fetchers + self.shape.preparers
        with self._lock:
            self._fetching.wait_for(lambda: self._closed or (self._to_fetch and len(self._to_prepare) < most))
            self._fetches += 1
            return None if self._closed else self._to_fetch.popleft()

    def fetched(self, row: RowSlice, began: float, fault: RowFault | None) -> None:
        with self._lock:
            self._measure()
            self._fetches -= 1
            if fault or row.chunk.work.dropped:
                return self._end_preparing(row, fault)
            self.well_at["fetch"] = max(self.well_at["fetch"], began)
            (self._to_prepare.appendleft if row.chunk.work.is_probe else self._to_prepare.append)(row)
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
            row.chunk.work.in_user_code += 1
            self._fetching.notify()
            return row

    def add_item(self, row: RowSlice, item: Prepared, size: Any, weight: int) -> bool:
        """False once the row's further items are not wanted."""
        work = row.chunk.work
        with self._lock:
            if row.items:
                self._await_turn(
                    self._preparing, lambda: self._closed or work.dropped or self._has_ready_room()
                )
            else:
                weight += row.chunk.row_bytes + row.download
            row.left += 1
            self._items_made += 1
            row.items += 1
            self._add_items(work, [Items(row, row.items - 1, item, size)], 1, weight)
            return not (self._closed or work.dropped or row.faults)

    def prepared(self, row: RowSlice, began: float, fault: RowFault | None) -> None:
        with self._lock:
            if not fault and not row.chunk.work.dropped:
                self.well_at["prepare"] = max(self.well_at["prepare"], began)
            row.chunk.work.in_user_code -= 1
            self._end_preparing(row, fault)
            self._prepares -= 1

    def _end_preparing(self, row: RowSlice, fault: RowFault | None) -> None:
        work = row.chunk.work
        work.unprepared -= 1
        self._raw_rows -= 1
        self._raw_bytes -= row.chunk.row_bytes
        self._rows_prepared += 1
        self._end_items(row, 0, 1, fault)
        self._cut(work)
        self._stepped(work)
        if self._has_room_to_read():
            self._reading.notify()

    # Batching

    def _add_items(self, work: ShardRows, parts: list[Items], count: int, weight: int) -> None:
        work.pool += parts
        work.pool_items += count
        work.pool_bytes += weight
        self._cut(work)

    def _cut(self, work: ShardRows) -> None:
        size = self.shape.batch_size
        is_all = work.dropped or (not work.unprepared and (work.is_read or self._held_back))
        wanted = size * pace.SORTED_BATCHES if self.shape.sorts and work.pool_bytes < READY_BYTES else size
        if not work.pool or (work.pool_items < wanted and not is_all):
            return
        self._measure()
        if self.shape.sorts:
            work.pool.sort(key=attrgetter("size"), reverse=True)  # the batch least likely to fit comes first
        batches = Batch(work, work.pool, work.pool_items, work.pool_bytes).split(size)
        rest = Batch(work, [], 0) if is_all or batches[-1].items == size else batches.pop()
        work.pool, work.pool_items, work.pool_bytes = list(rest.parts), rest.items, rest.weight
        self._queue(batches, first=work.is_probe)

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
                if not self._batches or not (self.works or self._batches[0].work.dropped):
                    if not wait:
                        break
                    self._calling.wait()
                    continue
                self._measure()
                if batch := self._take():
                    self._calls += 1
                    batch.work.in_user_code += 1
                    seconds = batch.items * (self._seconds_per_item or 0)
                    self._quiet_until = self._meter.since + pace.quiet_seconds(seconds, self.shape.slots)
                    return batch
            return None

    def _take(self) -> Batch | None:
        batch = self._batches.popleft()
        work = batch.work
        self._ready_items -= batch.items
        self._ready_bytes -= batch.weight
        if self._has_ready_room():
            (self._preparing if self.shape.preparers else self._reading).notify_all()
        if batch.items > self._size.now:
            batch, *rest = batch.split(self._size.now)
            self._queue(rest, first=True)
        # A row's other items are not worth a call once one of them has failed.
        if (work.dropped or self.shape.preparers) and (
            unwanted := [one for one in batch.parts if work.dropped or one.strip.faults]
        ):
            batch = batch.of([one for one in batch.parts if not any(one is other for other in unwanted)])
            for part in unwanted:
                self._end_items(part.strip, part.number, len(part.values), None)
            self._stepped(work)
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
        work, (began, ended), (columns, exceptions) = batch.work, call, results
        with self._lock:
            self._end_call(work)
            self._meter.add("handler", ended - self._meter.since)
            self._meter.add("commit", self._meter.since - ended)
            self._learn_pace(work, (ended - began) / batch.items)
            if len(faults) < batch.items:
                self.well_at["call"] = max(self.well_at["call"], began)
            position = 0
            for part in [one.parts[0] for one in batch.split(1)] if exceptions else batch.parts:
                count = len(part.values)
                if position in faults:
                    self._retry_or_fail(batch.of([part]), faults[position])
                else:
                    if position not in exceptions:
                        part.strip.results.append((part.number, (columns, position, count)))
                    self._end_items(part.strip, part.number, count, None)
                position += count
            work.width = max(work.width, len(work.columns) + len(columns))
            work.unwritten_bytes += weight
            work.fresh_bytes += weight + batch.items * batch.parts[0].strip.chunk.kept_bytes
            self._stepped(work)

    def failed(self, batch: Batch, fault: RowFault | None) -> None:
        """With no fault, the call was cancelled."""
        with self._lock:
            self._end_call(batch.work)
            if fault is None:
                self._queue([batch], first=True)
            else:
                self._retry_or_fail(batch, fault)
            self._stepped(batch.work)

    def _end_call(self, work: ShardRows) -> None:
        self._measure()
        self._calls -= 1
        work.in_user_code -= 1

    def _learn_pace(self, work: ShardRows, seconds: float) -> None:
        shape, before = self.shape, self._seconds_per_item or seconds
        self._seconds_per_item = before + (seconds - before) / (4 * shape.slots)
        self._ahead = pace.items_ahead(
            shape.batch_size, shape.slots, self._seconds_per_item, sorts=shape.sorts
        )
        work.batch_size = min(work.batch_size or self._size.now, self._size.now)
        self._size.fitted()

    def _retry_or_fail(self, batch: Batch, fault: RowFault) -> None:
        is_oom = fault.cause == "oom"
        if fault.cause == "exception" and not fault.missing_key and batch.tries < self.shape.retries:
            self._queue([batch._replace(tries=batch.tries + 1)], first=True)
        elif batch.items > 1 and not is_not_about_rows(fault):
            fit_before = batch.fit_before or (self._size.now if is_oom else None)
            if is_oom:
                self._size.did_not_fit(batch.items)
            self._queue(
                batch._replace(tries=0, fit_before=fit_before).split((batch.items + 1) // 2), first=True
            )
        else:
            if is_oom and batch.fit_before:  # this item is what did not fit
                self._size.now, batch.work.batch_size = batch.fit_before, None
            for part in batch.parts:
                self._end_items(part.strip, part.number, len(part.values), fault)

    # Finishing

    def _end_items(self, strip: RowSlice, number: int, count: int, fault: RowFault | None) -> None:
        work = strip.chunk.work
        if fault and (row := strip.row_of(number)) not in strip.faults:
            strip.faults[row], fault.row = fault, fault.row or strip.name(row)
            if is_not_about_rows(fault):
                self.abort(work, fault.raised(fault.cause, fault.error))
            work.faults.append(fault)
            work.wake.set()
        strip.left -= count
        if strip.left:
            return
        passed = (
            next((row for row in range(strip.count) if row not in strip.faults), None) if strip.faults else 0
        )
        if passed is not None and not work.dropped and (strip.items or self.canary is None):
            self.canary = Canary(strip.chunk, strip.at + passed, strip.values[passed : passed + 1])
        strip.values = None
        work.unfinished -= strip.count
        if strip.file and strip.download:
            self._discard(strip.file)

    def _stepped(self, work: ShardRows) -> None:
        work.steps += 1
        self.steps += 1
        if work.fresh_bytes > for_width(WRITE_BYTES, work.width) or work.is_finished or work.dropped:
            work.fresh_bytes = 0
            work.wake.set()

    def _measure(self) -> None:
        self._meter.advance(time.monotonic(), self._calls, self._waiting_for() if self.works else None)

    def _waiting_for(self) -> str:
        if self._batches or self._held_back:
            return "commit"
        is_fetching = self._to_fetch or self._fetches
        if self._to_prepare or (self._prepares and not is_fetching):
            return "prepare"
        if is_fetching or self._to_read:
            return "fetch"
        return "commit" if not self._calls and self.works[-1].is_finished else "queue"
