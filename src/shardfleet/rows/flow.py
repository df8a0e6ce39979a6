"""Where the pipeline's threads hand rows to one another, under one lock. No user code runs in here.

read -> backlog (fetch, prepare) -> a shard's pool -> batches -> call -> a shard's finished rows -> write
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from shardfleet.rows import pace
from shardfleet.rows.backlog import Backlog
from shardfleet.rows.batcher import Batcher
from shardfleet.rows.faults import RowFault
from shardfleet.rows.items import Batch, Chunk, Items, Prepared, RowSlice, ShardRows
from shardfleet.rows.options import FlowOptions
from shardfleet.rows.outcomes import Outcomes
from shardfleet.rows.results import Columns, Results
from shardfleet.tables.base import for_width

_WAIT_FOR_EARLIER_PARTS = 5.0
_SPARE_SHARDS = 4  # that may be open beyond one for each slot


class Flow:
    """`discard` deletes a downloaded file once its row is finished."""

    def __init__(self, options: FlowOptions, discard: Callable[[Path], None]) -> None:
        self.options = options
        self.drops = 0
        self.serving = False
        self.groups_quick_rows = False  # set by a caller that can take several single rows at once
        self.on_batch: Callable[[], object] = lambda: None  # for a caller that cannot wait on a lock

        self._lock = threading.RLock()
        self._reading = threading.Condition(self._lock)
        self._fetching = threading.Condition(self._lock)
        self._preparing = threading.Condition(self._lock)
        self._calling = threading.Condition(self._lock)
        self._deciding_types = threading.Condition(self._lock)

        self._shards: list[ShardRows] = []
        self._to_read = deque[ShardRows]()
        self._backlog = Backlog()
        self._batcher = Batcher(options, self._wake_callers)
        self.outcomes = Outcomes(self._lock, self._batcher, self.abort, discard)
        self._meter = pace.Meter(options.slots)
        self._calls = 0
        self._held_calls = 0  # of those, the ones that wait for their turn in the quota
        self._quiet_until = 0.0
        self._writing_is_behind = False
        self._closed = False

    # A shard's own thread

    def add_fetchers(self, count: int) -> None:
        """Add the fetch stage. Call it before opening the first shard, which shows whether rows name files."""
        self.options = self.options._replace(fetchers=count, preparers=self.options.preparers or 1)

    def open(self, shard_rows: ShardRows) -> None:
        """Start reading and preparing a shard."""
        with self._lock:
            self._to_read.append(shard_rows)
            self._reading.notify()

    def adopt(self, shard_rows: ShardRows) -> None:
        """Mark an open shard as given to this process. Until one is, the handler is neither called nor timed."""
        with self._lock:
            self._measure()
            self._shards.append(shard_rows)
            self._calling.notify_all()
            self.on_batch()

    def probe(self) -> ShardRows:
        """Send a row that has passed through again, ahead of all others, to see whether the stages still work."""
        with self._lock:
            assert self.outcomes.passed_row is not None
            chunk, at, values = self.outcomes.passed_row
            probe = ShardRows(chunk.shard_rows.shard, is_probe=True, is_read=True)
            self.admit(chunk._replace(shard_rows=probe), at, values, {})
            return probe

    def steps_for(self, shard_rows: ShardRows) -> int:
        """Return a count that rises while a shard makes progress. Later shards wait their turn, so any step counts."""
        with self._lock:
            return shard_rows.steps if self._shards[0] is shard_rows else self.outcomes.steps

    def written(self, shard_rows: ShardRows, size: int) -> None:
        with self._lock:
            if shard_rows.row_slices:
                shard_rows.unwritten_bytes = max(shard_rows.unwritten_bytes - size, 0)
            else:
                shard_rows.unwritten_bytes = 0  # the sizes are estimates, whose errors must not add up
            self._reading.notify()

    def await_earlier_parts(self, shard_rows: ShardRows) -> None:
        """Let earlier finished shards decide their types first, so that it does not matter which thread is quicker."""

        def is_its_turn() -> bool:
            earlier = takewhile(lambda other: other is not shard_rows, self._shards)
            return all(other.types_decided or other.dropped or not other.is_finished for other in earlier)

        with self._lock:
            self._deciding_types.wait_for(is_its_turn, _WAIT_FOR_EARLIER_PARTS)

    def mark_types_decided(self, shard_rows: ShardRows) -> None:
        with self._lock:
            shard_rows.types_decided = True
            self._deciding_types.notify_all()

    def abort(self, shard_rows: ShardRows, error: BaseException) -> None:
        with self._lock:
            shard_rows.error = shard_rows.error or error
            self._drop(shard_rows)
            shard_rows.wake.set()

    def leave(self, shard_rows: ShardRows) -> None:
        with self._lock:
            self._measure()
            self._drop(shard_rows)
            self._shards = [other for other in self._shards if other is not shard_rows]
            shard_rows.row_slices.clear()

    def _drop(self, shard_rows: ShardRows) -> None:
        """Make every stage skip what is still queued for a shard."""
        shard_rows.dropped = True
        self.drops += 1
        self._batch_if_due(shard_rows)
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
            for shard_rows in self._shards:
                self.abort(shard_rows, EOFError())
            self.serve(False)

    # Waiting

    def _wake_all(self) -> None:
        for waiters in (self._reading, self._fetching, self._preparing, self._calling, self._deciding_types):
            waiters.notify_all()
        self.on_batch()

    def _wake_callers(self, batches: int) -> None:
        self._calling.notify(batches)
        self.on_batch()

    def _await_turn(self, waiters: threading.Condition, may_go_on: Callable[[], object]) -> None:
        """Wait until `may_go_on`, and then while a call that has just begun needs the GIL more."""
        while True:
            waiters.wait_for(may_go_on)
            pause = self._quiet_until - time.monotonic()
            if pause <= 0 or not self._batcher.batches:
                return
            waiters.wait(pause)

    def _is_unwanted(self, shard_rows: ShardRows) -> bool:
        return self._closed or shard_rows.dropped

    # Reading

    def next_to_read(self) -> ShardRows | None:
        with self._lock:
            self._reading.wait_for(lambda: self._to_read or self._closed)
            return None if self._closed else self._to_read[0]

    def _has_room_to_read(self) -> bool:
        self._check_unwritten_bytes()
        if self._writing_is_behind:
            return False
        if not self.options.preparers:
            return self._batcher.has_room()
        threads = self.options.fetchers + self.options.preparers
        return self._backlog.has_room(threads, self._batcher.items_ahead)

    def _check_unwritten_bytes(self) -> None:
        width = max((shard_rows.width for shard_rows in self._shards), default=0)
        most = for_width(pace.UNWRITTEN_BYTES, width, enough_for=4096)
        is_behind = sum(shard_rows.unwritten_bytes for shard_rows in self._shards) > most
        if is_behind != self._writing_is_behind:
            self._measure()
            self._writing_is_behind = is_behind
            # One slow row keeps those behind it from being written, and may itself wait for a batch to fill.
            for shard_rows in self._shards:
                self._batch_if_due(shard_rows)

    def await_room(self, shard_rows: ShardRows) -> bool:
        """Wait until more rows may be admitted. Return False if the shard is no longer wanted."""
        with self._lock:
            self._await_turn(self._reading, lambda: self._is_unwanted(shard_rows) or self._has_room_to_read())
            return not self._is_unwanted(shard_rows)

    def admit(self, chunk: Chunk, first: int, values: Any, unreadable: Mapping[int, RowFault]) -> None:
        """Take in `values`, the chunk's rows from `first` on. `unreadable` holds faults by position in `values`."""
        shard_rows = chunk.shard_rows
        needs_preparing = bool(self.options.preparers)
        with self._lock:
            self._measure()
            size = 1 if needs_preparing or unreadable else self._batcher.batch_size
            row_slices = shard_rows.add_rows(chunk, first, values, size)
            for position, fault in unreadable.items():
                self.outcomes.end_items(row_slices[position], 0, 1, fault)
            readable = [row_slice for row_slice in row_slices if row_slice.left]
            if needs_preparing:
                self._backlog.add(chunk, readable, needs_fetching=bool(self.options.fetchers))
                next_stage = self._fetching if self.options.fetchers else self._preparing
                next_stage.notify_all()
            else:
                parts = [row_slice.rows_as_items() for row_slice in readable]
                count = len(values) - len(unreadable)
                shard_rows.add_to_pool(parts, count, count * chunk.row_bytes)
                self._batch_if_due(shard_rows)

    def admit_reused(self, row_slice: RowSlice, columns: Columns, outputs: int, weight: int) -> None:
        """Take in rows that have `outputs` old results between them."""
        with self._lock:
            self.outcomes.add_old_results(row_slice, columns, outputs, weight)

    def finish_reading(self, shard_rows: ShardRows) -> None:
        """Mark a shard as read, wait until there is room for another, and have its thread ask for one."""

        def has_room_for_another() -> bool:
            return len(self._shards) < self.options.slots + _SPARE_SHARDS and self._has_room_to_read()

        with self._lock:
            self._measure()
            self._to_read.popleft()
            shard_rows.is_read = True
            self._batch_if_due(shard_rows)
            shard_rows.wake.set()
            self._reading.wait_for(lambda: self._is_unwanted(shard_rows) or has_room_for_another())
            shard_rows.wants_next_shard = True
            shard_rows.wake.set()

    # Fetching and preparing

    def next_to_fetch(self) -> RowSlice | None:
        backlog = self._backlog
        most = self.options.fetchers + self.options.preparers
        with self._lock:
            self._fetching.wait_for(
                lambda: self._closed or (backlog.to_fetch and len(backlog.to_prepare) < most)
            )
            backlog.being_fetched += 1
            return None if self._closed else backlog.to_fetch.popleft()

    def fetched(self, row: RowSlice, began: float, fault: RowFault | None) -> None:
        with self._lock:
            self._measure()
            self._backlog.being_fetched -= 1
            if fault or row.chunk.shard_rows.dropped:
                self._leave_backlog(row, fault)
            else:
                self.outcomes.note_success("fetch", began)
                self._backlog.add_fetched(row)
                self._preparing.notify()

    def next_to_prepare(self) -> RowSlice | None:
        backlog = self._backlog
        with self._lock:
            self._await_turn(
                self._preparing, lambda: self._closed or (backlog.to_prepare and self._batcher.has_room())
            )
            if self._closed:
                return None
            row = backlog.to_prepare.popleft()
            backlog.being_prepared += 1
            row.chunk.shard_rows.in_user_code += 1
            self._fetching.notify()
            return row

    def add_item(self, row: RowSlice, item: Prepared, size: Any, weight: int) -> bool:
        """Take in an item that `prepare` made of a row. Return False once the row's further items are not wanted."""
        shard_rows = row.chunk.shard_rows
        with self._lock:
            if row.items:
                self._await_turn(
                    self._preparing, lambda: self._is_unwanted(shard_rows) or self._batcher.has_room()
                )
            else:
                weight += row.chunk.row_bytes + row.download
            shard_rows.add_to_pool([Items(row, row.items, item, size)], 1, weight)
            row.items += 1
            row.left += 1
            self._backlog.items_made += 1
            self._batch_if_due(shard_rows)
            return not (self._is_unwanted(shard_rows) or row.faults)

    def prepared(self, row: RowSlice, began: float, fault: RowFault | None) -> None:
        with self._lock:
            if not fault and not row.chunk.shard_rows.dropped:
                self.outcomes.note_success("prepare", began)
            row.chunk.shard_rows.in_user_code -= 1
            self._leave_backlog(row, fault)
            self._backlog.being_prepared -= 1

    def _leave_backlog(self, row: RowSlice, fault: RowFault | None) -> None:
        shard_rows = row.chunk.shard_rows
        self._backlog.done(row)
        self.outcomes.end_items(row, 0, 1, fault)
        self._batch_if_due(shard_rows)
        self.outcomes.note_progress(shard_rows)
        if self._has_room_to_read():
            self._reading.notify()

    def _batch_if_due(self, shard_rows: ShardRows) -> None:
        if not shard_rows.pool:
            return
        reading_has_stopped = shard_rows.is_read or self._writing_is_behind
        flush = shard_rows.dropped or (reading_has_stopped and not shard_rows.unprepared)
        if flush or self._batcher.is_pool_full(shard_rows):
            self._measure()
            self._batcher.batch_pool(shard_rows, flush=flush)

    # Calling

    def next_batch(self, *, wait: bool) -> Batch | None:
        with self._lock:
            while self.serving:
                if not self._may_take_batch():
                    if not wait:
                        break
                    self._calling.wait()
                    continue
                self._measure()
                if batch := self._take_batch():
                    self._calls += 1
                    batch.shard_rows.in_user_code += 1
                    seconds = batch.items * (self._batcher.seconds_per_item or 0)
                    self._quiet_until = self._meter.since + pace.quiet_seconds(seconds, self.options.slots)
                    return batch
            return None

    def _may_take_batch(self) -> bool:
        """Batches that were made early wait for a shard to be adopted, unless they only need throwing away."""
        batches = self._batcher.batches
        if not batches:
            return False
        return bool(self._shards) or batches[0].shard_rows.dropped

    def _take_batch(self) -> Batch | None:
        """Take the next batch off the queue. Return None if none of its items is still wanted."""
        batch = self._batcher.pop()
        if self._batcher.has_room():
            previous_stage = self._preparing if self.options.preparers else self._reading
            previous_stage.notify_all()
        batch = self._batcher.shrink_to_fit(batch)
        if batch.shard_rows.dropped or self.options.preparers:
            batch = self.outcomes.without_unwanted_items(batch)
        return batch if batch.items else None

    def succeeded(
        self,
        batch: Batch,
        results: Results,
        faults: dict[int, RowFault],
        weight: int,
        began: float,
        ended: float,
    ) -> None:
        """Take in what a call returned. `faults` are the exceptions among its results, by position."""
        shard_rows = batch.shard_rows
        with self._lock:
            self._end_call(shard_rows)
            # The time since the call returned went into copying its results.
            self._meter.add("handler", ended - self._meter.since)
            self._meter.add("commit", self._meter.since - ended)
            self._batcher.note_success(batch, ended - began)
            if self.groups_quick_rows and not self.options.preparers:
                self._batcher.regroup_rows()
            shard_rows.model_seconds += (ended - began) / self.options.slots
            if len(faults) < batch.items:
                self.outcomes.note_success("call", began)
            self.outcomes.add_results(batch, results, faults, weight)
            self.outcomes.note_progress(shard_rows)

    def failed(self, batch: Batch, fault: RowFault | None) -> None:
        """Take back a batch whose call raised, or with no `fault`, one whose call was cancelled."""
        with self._lock:
            self._end_call(batch.shard_rows)
            if fault is None:
                self._batcher.queue([batch], first=True)
            else:
                self.outcomes.retry_or_fail(batch, fault)
            self.outcomes.note_progress(batch.shard_rows)

    def put_back(self, batch: Batch) -> None:
        """Take back the rows of a group that were not reached."""
        with self._lock:
            self._batcher.queue([batch], first=True)

    def note_held_calls(self, change: int) -> None:
        with self._lock:
            self._measure()
            self._held_calls += change

    @property
    def waits_for_the_quota(self) -> bool:
        return 0 < self._held_calls == self._calls

    def _end_call(self, shard_rows: ShardRows) -> None:
        self._measure()
        self._calls -= 1
        shard_rows.in_user_code -= 1

    # Timing

    def _measure(self) -> None:
        """Account for the time that has passed, before a change to what the slots are waiting for."""
        waiting_for = self._waiting_for() if self._shards else None
        self._meter.advance(time.monotonic(), self._calls, waiting_for, self._held_calls)

    def _waiting_for(self) -> str:
        """Return what an idle slot is waiting for."""
        if self._batcher.batches or self._writing_is_behind:
            return "commit"
        if stage := self._backlog.slowest_stage():
            return stage
        if self._to_read:
            return "fetch"
        return "commit" if not self._calls and self._shards[-1].is_finished else "queue"
