"""A shard's own thread: it writes rows as they finish, rules on those that failed, and keeps checkpoints."""

import math
import sys
import time
from collections.abc import Sequence

from shardfleet.handler.rows import faults
from shardfleet.handler.rows.encoding import Encoder, UnwritableError
from shardfleet.handler.rows.faults import RowFault
from shardfleet.handler.rows.flow import WRITE_BYTES, Flow
from shardfleet.handler.rows.spool import Spool
from shardfleet.handler.rows.work import Strip, Work
from shardfleet.host.redaction import fit_for_a_log
from shardfleet.model.errors import CallError
from shardfleet.model.rows import ALWAYS_COUNTED, Rows
from shardfleet.model.shard import Shard
from shardfleet.model.text import one_line

_TICK = 0.25
_MOST_ROWS_AT_ONCE = 8192
_FAILURES_PRINTED = 3
_TRACEBACK_KEPT = 3000


class ShardWriter:
    def __init__(
        self, flow: Flow, work: Work, shard: Shard, spool: Spool, encoder: Encoder, rows: Rows
    ) -> None:
        self._flow, self._work, self._shard, self._spool = flow, work, shard, spool
        self._encoder, self._rows, self._listener = encoder, rows, shard._listener
        self._failed = len(spool.failed)
        self._first_faults = [RowFault(error, "exception", row=row) for row, error in spool.failed[:1]]
        self._doubts: list[RowFault] = []
        self._checkpoint_at, self._checkpointed = time.monotonic() + rows.checkpoint_every, spool.rows_in
        self._steps: int | None = None
        self._made_way = False
        span = work.job.fields.get("span")
        self._total: int | None = span[3] if span else None
        self._about: int = work.job.fields.get("about", 0)

    def run(self) -> None:
        """Until every row is in the spool."""
        work = self._work
        self._shard.count(**dict.fromkeys([*ALWAYS_COUNTED, *self._rows.count], 0))
        is_finished = False
        while not is_finished:
            self._await(work)
            is_finished = work.is_finished
            self._write_finished()
            if work.error:  # looked at afterwards, since an error ends the rows that are left with no result
                raise work.error
            wants_checkpoint = (
                time.monotonic() >= self._checkpoint_at and self._spool.rows_in > self._checkpointed
            )
            self._judge(is_finished, wants_checkpoint)
            if wants_checkpoint and not is_finished and not self._doubts:
                self._checkpoint()
        self._report()

    def _await(self, work: Work) -> None:
        self._report()
        work.wake.wait(_TICK)
        work.wake.clear()
        if self._listener.cancelled:
            raise CallError("handed_back", "The shard is no longer wanted here.")
        if self._work.makes_way and not self._made_way:
            self._made_way = True
            self._listener.make_way()

    def _report(self) -> None:
        flow, work = self._flow, self._work
        steps = work.steps if flow.works[0] is work else flow.steps  # the others may be waiting their turn
        if steps != self._steps:
            self._steps = steps
            read = work.skip + work.rows
            self._shard.progress(read - work.unfinished, max(self._about, read) or None)
        self._listener.spent(flow.seconds_spent)

    def _checkpoint(self) -> None:
        began = time.monotonic()
        self._shard.save_checkpoint(self._spool.path)
        now = time.monotonic()
        # Each one copies all rows so far, which must not come to hold up the card.
        self._checkpoint_at = now + max(self._rows.checkpoint_every, 4 * (now - began))
        self._checkpointed = self._spool.rows_in

    def _write_finished(self) -> None:
        work, waiting = self._work, self._work.strips
        while waiting and not waiting[0].left:
            share = max(work.unwritten_bytes // (work.skip + work.rows - self._spool.rows_in), 1)
            most, rows, strips = min(4 * WRITE_BYTES // share + 1, _MOST_ROWS_AT_ONCE), 0, list[Strip]()
            while waiting and not waiting[0].left and rows < most:
                strips.append(waiting.popleft())
                rows += strips[-1].count
            self._write(strips, rows)
            self._flow.written(work, share * rows)
            if rows < most:
                return

    def _write(self, strips: Sequence[Strip], rows: int) -> None:
        while True:
            outputs = [
                (strip, strip.row_of(number), result)
                for strip in strips
                for number, result in strip.outputs()
            ]
            results = [result for _, _, result in outputs]
            kept = [(strip.chunk.kept, strip.at + row, result[2]) for strip, row, result in outputs]
            try:
                table, counts = self._encoder.encode(kept, results)
                break
            except UnwritableError as error:
                owners = [(strip, row + step) for strip, row, result in outputs for step in range(result[2])]
                for position, problem in error.problems.items():
                    strip, row = owners[position]
                    if row not in strip.faults:
                        strip.faults[row] = RowFault(problem, row=strip.name(row))
                        self._work.faults.append(strip.faults[row])
        names = {name: None for columns, _, _ in results for name in columns}
        failed = [(fault.row, fault.summary) for strip in strips for _, fault in sorted(strip.faults.items())]
        self._spool.add(rows, failed, list(names), table)
        rows_out = sum(count for _, _, count in results)
        self._shard.count(**counts, rows_in=rows, rows_out=rows_out, rows_failed=len(failed))
        if results and not table.num_columns:
            raise CallError(
                "recipe", "The rows have no columns.", "Return one from the handler, or `keep` one."
            )

    def _judge(self, is_finished: bool, wants_checkpoint: bool) -> None:
        flow, work, rows = self._flow, self._work, self._rows
        while work.faults:
            fault = work.faults.popleft()
            self._failed += 1
            self._doubts.append(fault)
            if len(self._first_faults) < faults.FAILURES_UNTIL_HOPELESS:
                self._first_faults.append(fault)
            else:
                fault.exception = None
        if not self._first_faults:
            return
        total = work.skip + work.rows if work.is_read else self._total or math.inf
        is_over = self._failed > rows.allowed_failures(total)
        self._doubts = doubts = faults.in_doubt(self._doubts, flow.well_at)
        if doubts and (
            flow.canary is None or any(flow.well_at[one.stage or "call"] == -math.inf for one in doubts)
        ):
            if is_finished or len(doubts) >= faults.FAILURES_UNTIL_HOPELESS:
                if error := faults.wrong_column(doubts, work.columns):
                    raise error
                if is_finished or self._failed > rows.allowed_failures(min(total, self._about)):
                    raise faults.nothing_works(doubts[0], "No row has passed in this process")
            return
        if doubts and (
            is_finished or is_over or wants_checkpoint or len(doubts) >= faults.DOUBTS_UNTIL_PROBE
        ):
            self._probe()
            self._doubts = []
        if is_over:
            raise faults.too_many(self._first_faults, self._failed, rows.max_failed_rows)
        if is_finished and (traced := [one for one in self._first_faults if one.error != one.summary]):
            self._shard._report["row_traceback"] = (
                traced[0].row,
                fit_for_a_log(traced[0].error)[-_TRACEBACK_KEPT:],
            )
        for fault in self._first_faults[:_FAILURES_PRINTED] if is_finished else ():
            print(f"Left out {one_line(fault.row)}: {fault.summary}", file=sys.stderr)

    def _probe(self) -> None:
        probe = self._flow.probe()
        try:
            while not probe.is_finished and not (probe.error or self._work.error):
                self._await(probe)
        finally:
            self._flow.leave(probe)
        if error := probe.error or self._work.error:
            raise error
        if probe.faults:
            fault = probe.faults[0]
            fault.cause = "unreachable" if fault.stage == "fetch" else fault.cause
            raise faults.nothing_works(fault, "A row that passed earlier now fails too")
