"""A shard's own thread: it writes rows as they finish, decides what failed rows mean, and saves checkpoints."""

import math
import sys
import threading
import time
from collections.abc import Mapping, Sequence

from shardfleet.output.row_records import FAILED
from shardfleet.quota.handler_quota import HandlerQuota
from shardfleet.rows import faults
from shardfleet.rows.encoder import Encoder, column_names
from shardfleet.rows.faults import RowFault
from shardfleet.rows.flow import Flow
from shardfleet.rows.items import Chunk, FinishedRows, ShardRows
from shardfleet.rows.pace import WRITE_BYTES
from shardfleet.rows.results import ColumnSlice
from shardfleet.rows.spool import Origin, Segment, Spool, add_origin
from shardfleet.spec.errors import CallError
from shardfleet.spec.key_table import allowed_by
from shardfleet.spec.row_keys import ALWAYS_COUNTED
from shardfleet.spec.shard import Shard
from shardfleet.tables.base import for_width
from shardfleet.tables.value_types import MisfitError
from shardfleet.text.display import one_line
from shardfleet.text.redaction import fit_for_a_log
from shardfleet.usercode.setup import RowSetup

_TICK = 0.25
_PAUSE_PER_COLUMN = 0.002  # between writes that nothing urges, since each costs time by the column
_MOST_ROWS_AT_ONCE = 8192
_FAILURES_PRINTED = 3
_TRACEBACK_KEPT = 3000
_FAILURES_IN_A_CLUSTER = 1000


def _print_left_out(found: Sequence[RowFault]) -> None:
    for fault in found[:_FAILURES_PRINTED]:
        print(f"Left out {one_line(fault.row)}: {fault.summary}", file=sys.stderr)


def _uneven(pieces: Sequence[FinishedRows]) -> list[tuple[int, int]]:
    """The rows that did not make one output row each, as a segment lists them."""
    found = []
    position = 0
    for piece in pieces:
        row_slice, rows, results = piece
        outputs = 0
        for _, (_, _, count) in results:
            outputs += count
        if rows.start in row_slice.faults:
            found.append((position, FAILED))
        elif outputs != len(rows) == 1:
            found.append((position, outputs))
        elif outputs != len(rows):
            found += [(position + at, 0) for at, row in enumerate(piece.row_by_row()) if not row.results]
        position += len(rows)
    return found


class ShardWriter:
    def __init__(
        self,
        flow: Flow,
        shard_rows: ShardRows,
        shard: Shard,
        spool: Spool,
        encoder: Encoder,
        setup: RowSetup,
        quota: HandlerQuota,
    ) -> None:
        run = setup.run
        rows = run.rows
        self._flow = flow
        self._quota = quota
        self._is_saved = threading.Event()
        self._shard_rows = shard_rows
        self._shard = shard
        self._spool = spool
        self._encoder = encoder
        self._rows = rows
        self._listener = shard._listener
        self._failed = len(spool.failed)
        self._first_faults = [RowFault(error, "exception", row=row) for row, error in spool.failed[:1]]
        self._unconfirmed: list[RowFault] = []
        self._checkpoint_every = run.checkpoint_every
        self._checkpoint_at = time.monotonic() + run.checkpoint_every
        self._keeps_good_rows = run.is_paid and not setup.stands_alone
        self._checkpointed = spool.rows_in
        self._steps: int | None = None
        self._asked_for_next_shard = False
        self._write_at = 0.0
        self._estimated_rows: int = shard_rows.shard.fields.get("about", 0)

    def run(self) -> None:
        """Write rows as they finish, until every row of the shard is in the spool."""
        self._shard.count(**dict.fromkeys([*ALWAYS_COUNTED, *self._rows.count], 0))
        with self._quota.saver(self._is_saved):
            self._write_all()
        self._report()

    def _write_all(self) -> None:
        shard_rows = self._shard_rows
        is_finished = False
        while not is_finished:
            is_woken = self._await(shard_rows)
            is_finished = shard_rows.is_finished
            if is_woken or is_finished or time.monotonic() >= self._write_at:
                self._write_finished()
            # Checked after the write, since an error also finishes the remaining rows, with no result.
            if shard_rows.error:
                raise shard_rows.error
            has_new_rows = self._spool.rows_in > self._checkpointed
            wants_checkpoint = has_new_rows and time.monotonic() >= self._checkpoint_at
            self._check_failures(is_finished, wants_checkpoint)
            if wants_checkpoint and not is_finished and not self._unconfirmed:
                self._checkpoint()

    def _obey_the_quota(self, awaited: ShardRows) -> None:
        """Before it stops the run, it has every shard save the rows that have been paid for."""
        shard_rows = self._shard_rows
        if not self._is_saved.is_set():
            self._write_finished()
            self._collect_faults()
            if self._spool.rows_in > self._checkpointed and not shard_rows.error:
                self._checkpoint()
            self._is_saved.set()
        error = self._quota.error
        if error and not awaited.is_finished:
            raise error.with_traceback(None)

    def _await(self, shard_rows: ShardRows) -> bool:
        """Wait for news of `shard_rows`, for one tick at most. Return whether any came."""
        self._report()
        is_woken = shard_rows.wake.wait(_TICK)
        shard_rows.wake.clear()
        if self._listener.cancelled:
            raise CallError("handed_back", "The shard is no longer wanted here.")
        self._obey_the_quota(shard_rows)
        if self._shard_rows.wants_next_shard and not self._asked_for_next_shard:
            self._asked_for_next_shard = True
            self._listener.make_way()
        return is_woken

    def _report(self) -> None:
        shard_rows = self._shard_rows
        steps = self._flow.steps_for(shard_rows)
        if steps != self._steps or self._flow.waits_for_the_quota:  # which is no stall
            self._steps = steps
            read = shard_rows.skip + shard_rows.rows
            total = max(self._estimated_rows, read)
            self._shard.progress(read - shard_rows.unfinished, total or None)
        self._listener.spent(self._flow.seconds_spent)

    def _checkpoint(self) -> None:
        began = time.monotonic()
        self._shard.save_checkpoint(self._spool.path)
        now = time.monotonic()
        # Each one copies all rows so far, which must not come to hold up the card.
        self._checkpoint_at = now + max(self._checkpoint_every, 4 * (now - began))
        self._checkpointed = self._spool.rows_in

    def _write_finished(self) -> None:
        shard_rows = self._shard_rows
        while self._flow.outcomes.has_finished_rows(shard_rows):
            unwritten_rows = shard_rows.skip + shard_rows.rows - self._spool.rows_in
            bytes_per_row = max(shard_rows.unwritten_bytes // unwritten_rows, 1)
            most_bytes = 4 * for_width(WRITE_BYTES, shard_rows.width)
            enough_rows = min(most_bytes // bytes_per_row + 1, _MOST_ROWS_AT_ONCE)
            row_slices = self._flow.outcomes.take_finished(shard_rows, enough_rows)
            rows = sum(row_slice.count for row_slice in row_slices)
            self._write([piece for row_slice in row_slices for piece in row_slice.finished()])
            self._flow.written(shard_rows, bytes_per_row * rows)
            self._write_at = time.monotonic() + _PAUSE_PER_COLUMN * shard_rows.width
            if rows < enough_rows:
                return

    def _write(self, pieces: Sequence[FinishedRows]) -> None:
        """Write rows, in halves if their values share no type. A row that cannot be written by itself fails."""
        try:
            self._write_segment(pieces)
        except MisfitError as error:
            if len(pieces) == 1 and len(pieces[0].rows) == 1:
                [(row_slice, [row], _)] = pieces
                self._flow.outcomes.unwritable(row_slice, row, RowFault(str(error), row=row_slice.name(row)))
                self._write_segment(pieces[0].row_by_row())
                return
            if len(pieces) == 1:
                pieces = pieces[0].row_by_row()
            self._write(pieces[: len(pieces) // 2])
            self._write(pieces[len(pieces) // 2 :])

    def _write_segment(self, pieces: Sequence[FinishedRows]) -> None:
        kept: list[ColumnSlice] = []
        results: list[ColumnSlice] = []
        origins: list[Origin] = []
        chunks: list[Chunk] = []
        failed: list[tuple[str, str]] = []
        for row_slice, rows, outputs in pieces:
            chunk = row_slice.chunk
            if not chunks or chunk is not chunks[-1]:
                chunks.append(chunk)
            if rows.start in row_slice.faults:
                fault = row_slice.faults[rows.start]
                failed.append((fault.row, fault.summary))
            for number, result in outputs:
                _, _, count = result
                first = row_slice.at + row_slice.row_of(number)
                results.append(result)
                kept.append((chunk.kept, first, count))
                add_origin(origins, chunk.name_prefix, chunk.places[first : first + count])
        table, counts = self._encoder.encode(kept, results, [chunk.labels for chunk in chunks])
        if results and not table.num_columns:
            raise CallError(
                "recipe", "The rows have no columns.", "Return one from the handler, or `keep` one."
            )
        rows_in = sum(len(piece.rows) for piece in pieces)
        self._spool.add(Segment(rows_in, failed, column_names(results), origins, table, _uneven(pieces)))
        self._shard.count(**counts, rows_in=rows_in, rows_out=table.num_rows, rows_failed=len(failed))

    def leave_out(self, misfits: Mapping[str, str]) -> None:
        """Fail rows that are in the spool already. `misfits` gives the reason for each, by the row's name."""
        if not misfits:
            return
        for segment in self._spool.segments():
            if segment.table.num_rows:
                table = segment.only(misfits)
                counts = self._encoder.counts_of(table) | {"rows_out": table.num_rows}
                self._shard.count(**{name: -amount for name, amount in counts.items()})
        self._shard.count(rows_failed=len(misfits))
        found = [RowFault(reason, row=row) for row, reason in misfits.items()]
        self._spool.failed += [(fault.row, fault.summary) for fault in found]
        self._failed += len(found)
        if self._is_over_limit():
            raise faults.too_many([*self._first_faults, *found], self._failed, self._rows.max_failed_rows)
        _print_left_out(found)

    def _check_failures(self, is_finished: bool, wants_checkpoint: bool) -> None:
        """Raise if too many rows have failed, or if it is a stage that is broken and not the rows."""
        self._collect_faults()
        if not self._first_faults:
            return
        last_success = self._flow.outcomes.last_success
        is_over_limit = self._is_over_limit()
        self._unconfirmed = faults.unconfirmed_among(self._unconfirmed, last_success)
        if self._unconfirmed:
            stage_never_worked = not self._flow.outcomes.has_reused and any(
                last_success[fault.stage or "call"] == -math.inf for fault in self._unconfirmed
            )
            if stage_never_worked or self._flow.outcomes.passed_row is None:
                self._give_up_if_nothing_works(is_finished, is_over_limit)
                return
            must_know_now = is_finished or is_over_limit or wants_checkpoint
            if must_know_now or len(self._unconfirmed) >= faults.UNCONFIRMED_UNTIL_PROBE:
                self._probe()
                self._unconfirmed = []
        self._stop_paying_if_most_fail()
        if is_over_limit:
            raise faults.too_many(self._first_faults, self._failed, self._rows.max_failed_rows)
        if is_finished:
            self._report_first_traceback()
            _print_left_out(self._first_faults)

    def _is_over_limit(self) -> bool:
        """Paid rows are not thrown away for a few that failed. The part is committed, and the run fails at its end."""
        return self._failed > self._rows.failures_allowed_in_a_shard and not self._keeps_good_rows

    def _stop_paying_if_most_fail(self) -> None:
        outcomes = self._flow.outcomes
        failed, finished = outcomes.newly_failed_rows, outcomes.finished_rows
        is_over_limit = self._failed > self._rows.failures_allowed_in_a_shard
        if (
            self._keeps_good_rows
            and is_over_limit
            and failed >= max(finished / 2, faults.FAILURES_UNTIL_GIVING_UP)
        ):
            self._quota.gate.halt(faults.most_fail(self._first_faults[0], failed, finished))

    def _collect_faults(self) -> None:
        for fault in self._flow.outcomes.take_faults(self._shard_rows):
            self._failed += 1
            self._unconfirmed.append(fault)
            if len(self._first_faults) < faults.FAILURES_UNTIL_GIVING_UP:
                self._first_faults.append(fault)
            else:
                fault.exception = None  # it will never be shown, and may hold much memory

    def _give_up_if_nothing_works(self, is_finished: bool, is_over_limit: bool) -> None:
        """Decide about failures that no probe can confirm, since no row has passed yet."""
        if not is_finished and len(self._unconfirmed) < faults.FAILURES_UNTIL_GIVING_UP:
            return
        if error := faults.wrong_column(self._unconfirmed, self._shard_rows.columns):
            raise error
        if is_finished or is_over_limit or self._far_exceeds_share():
            raise faults.nothing_works(
                self._unconfirmed[0], "No row has succeeded yet", self._rows.max_failed_rows
            )

    def _report_first_traceback(self) -> None:
        for fault in self._first_faults:
            if fault.error != fault.summary:
                self._shard._report["row_traceback"] = (
                    fault.row,
                    fit_for_a_log(fault.error)[-_TRACEBACK_KEPT:],
                )
                return

    def _far_exceeds_share(self) -> bool:
        """Whether this shard's failures are far beyond a `max_failed_rows` that is a percentage."""
        most = self._rows.max_failed_rows
        if not isinstance(most, str):
            return False
        # The percentage is of the whole run, and bad rows may cluster in one shard.
        return self._failed > max(allowed_by(most, self._estimated_rows), _FAILURES_IN_A_CLUSTER)

    def _probe(self) -> None:
        """Send a row that passed earlier through again. Raise if it now fails, since then no row is to blame."""
        probe = self._flow.probe()
        try:
            while not probe.is_finished and not (probe.error or self._shard_rows.error):
                self._await(probe)
        finally:
            self._flow.leave(probe)
        if error := probe.error or self._shard_rows.error:
            raise error
        if probe.faults:
            fault = probe.faults[0]
            if fault.stage == "fetch":
                fault.cause = "input"

            raise faults.nothing_works(
                fault, "A row that passed earlier now fails too", self._rows.max_failed_rows
            )
