"""What becomes of each row: its results or its fault, kept until the shard's own thread takes them."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from shardfleet.rows import pace
from shardfleet.rows.batcher import Batcher
from shardfleet.rows.faults import RowFault, Stage, fails_any_row
from shardfleet.rows.items import Batch, PassedRow, RowSlice, ShardRows
from shardfleet.rows.results import Columns, Results
from shardfleet.tables.base import for_width


class Outcomes:
    """`lock` is the flow's. `abort` ends a shard with an error, and `discard` deletes a finished row's download."""

    def __init__(
        self,
        lock: AbstractContextManager[object],
        batcher: Batcher,
        abort: Callable[[ShardRows, BaseException], None],
        discard: Callable[[Path], None],
    ) -> None:
        self._lock = lock
        self._batcher = batcher
        self._abort = abort
        self._discard = discard
        self.passed_row: PassedRow | None = None
        # When each stage's latest successful piece of work began.
        self.last_success: dict[Stage, float] = {"fetch": -math.inf, "prepare": -math.inf, "call": -math.inf}
        self.steps = 0  # of all shards, like the next two
        self.finished_rows = 0
        self.newly_failed_rows = 0  # that had not failed in an earlier run
        self.has_reused = False  # then every stage has worked, in an earlier run

    # For a shard's own thread

    def has_finished_rows(self, shard_rows: ShardRows) -> bool:
        with self._lock:
            return shard_rows.is_next_slice_finished

    def take_finished(self, shard_rows: ShardRows, enough_rows: int) -> list[RowSlice]:
        """Take finished slices off the front of a shard's rows, until they hold `enough_rows`."""
        taken = []
        rows = 0
        with self._lock:
            while rows < enough_rows and shard_rows.is_next_slice_finished:
                row_slice = shard_rows.row_slices.popleft()
                taken.append(row_slice)
                rows += row_slice.count
        return taken

    def take_faults(self, shard_rows: ShardRows) -> list[RowFault]:
        with self._lock:
            faults = shard_rows.faults
            shard_rows.faults = []
            return faults

    def unwritable(self, row_slice: RowSlice, row: int, fault: RowFault) -> None:
        """Fail a finished row whose results cannot be written."""
        with self._lock:
            row_slice.faults[row] = fault
            row_slice.chunk.shard_rows.faults.append(fault)

    # For the flow, which holds the lock

    def add_results(self, batch: Batch, results: Results, faults: dict[int, RowFault], weight: int) -> None:
        """Give each item of a call its result. `weight` is the bytes that the results take up."""
        columns, exceptions = results
        position = 0
        for part in batch.single_items() if exceptions else batch.parts:
            count = len(part.values)
            if position in faults:
                self.retry_or_fail(batch.of([part]), faults[position])
            else:
                if position not in exceptions:
                    part.row_slice.results.append((part.number, (columns, position, count)))
                self.end_items(part.row_slice, part.number, count, None)
            position += count
        shard_rows = batch.shard_rows
        shard_rows.width = max(shard_rows.width, len(shard_rows.columns) + len(columns))
        shard_rows.unwritten_bytes += weight
        kept_bytes = batch.items * batch.parts[0].row_slice.chunk.kept_bytes
        shard_rows.newly_finished_bytes += weight + kept_bytes

    def add_old_results(self, row_slice: RowSlice, columns: Columns, outputs: int, weight: int) -> None:
        """Finish rows that need no call."""
        if row_slice.count > 1 and outputs:
            row_slice.results.append((0, (columns, 0, outputs)))
        else:
            row_slice.results += [(number, (columns, number, 1)) for number in range(outputs)]
        if self.passed_row is None and outputs:
            self.passed_row = PassedRow(row_slice.chunk, row_slice.at, row_slice.values[:1])
        self.has_reused = True
        row_slice.left = 0
        row_slice.values = None
        shard_rows = row_slice.chunk.shard_rows
        shard_rows.add_finished_rows(row_slice, weight)
        self.note_progress(shard_rows)

    def retry_or_fail(self, batch: Batch, fault: RowFault) -> None:
        if not self._batcher.retry(batch, fault):
            for part in batch.parts:
                self.end_items(part.row_slice, part.number, len(part.values), fault)

    def without_unwanted_items(self, batch: Batch) -> Batch:
        """A row's other items are not worth a call once one of them has failed."""
        is_dropped = batch.shard_rows.dropped
        unwanted = [part for part in batch.parts if is_dropped or part.row_slice.faults]
        if not unwanted:
            return batch
        wanted = batch.of([part for part in batch.parts if not (is_dropped or part.row_slice.faults)])
        for part in unwanted:
            self.end_items(part.row_slice, part.number, len(part.values), None)
        self.note_progress(batch.shard_rows)
        return wanted

    def end_items(self, row_slice: RowSlice, number: int, count: int, fault: RowFault | None) -> None:
        """Count `count` items, from `number` on, as ended. The slice's rows are finished with its last item."""
        if fault:
            self._fail_row(row_slice, row_slice.row_of(number), fault)
        row_slice.left -= count
        if row_slice.left:
            return
        shard_rows = row_slice.chunk.shard_rows
        # A row that gave no items never reached the handler, so it makes a poor probe.
        if not shard_rows.dropped and (row_slice.items or self.passed_row is None):
            self.passed_row = row_slice.first_passed_row() or self.passed_row
        row_slice.values = None
        shard_rows.unfinished -= row_slice.count
        self.finished_rows += 0 if shard_rows.dropped else row_slice.count
        if row_slice.file and row_slice.download:
            self._discard(row_slice.file)

    def _fail_row(self, row_slice: RowSlice, row: int, fault: RowFault) -> None:
        if row in row_slice.faults:
            return
        shard_rows = row_slice.chunk.shard_rows
        fault.row = fault.row or row_slice.name(row)
        fault.has_failed_before = shard_rows.has_failed_before(row_slice.position + row)
        row_slice.faults[row] = fault
        self.newly_failed_rows += not (fault.has_failed_before or shard_rows.dropped)
        if fails_any_row(fault):
            self._abort(shard_rows, fault.raised(fault.cause, fault.error))
        shard_rows.faults.append(fault)
        shard_rows.wake.set()

    def note_success(self, stage: Stage, began: float) -> None:
        self.last_success[stage] = max(self.last_success[stage], began)

    def note_progress(self, shard_rows: ShardRows) -> None:
        shard_rows.steps += 1
        self.steps += 1
        is_worth_a_write = shard_rows.newly_finished_bytes > for_width(pace.WRITE_BYTES, shard_rows.width)
        if is_worth_a_write or shard_rows.is_finished or shard_rows.dropped:
            shard_rows.newly_finished_bytes = 0
            shard_rows.wake.set()
