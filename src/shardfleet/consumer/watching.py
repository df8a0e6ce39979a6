"""Following a batch of shards through the handler process, and ending it if one of them goes wrong."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardfleet.consumer.context import Context, Work
from shardfleet.consumer.handler_process import HandlerExitError, HandlerProcess
from shardfleet.consumer.seat import Seat
from shardfleet.model.errors import LedgerError
from shardfleet.model.failure import Cause, Fault
from shardfleet.model.run import Run
from shardfleet.model.text import printable, without_passwords
from shardfleet.model.units import show_duration

BATCH_DEADLINE = 0.25  # after this, shards of a batch that have not started give up their leases
_TICK = 0.1
_LOG_KEPT = 8 * 1024
_ERROR_KEPT = 16 * 1024


def overdue(run: Run, elapsed: float, since_progress: float | None) -> tuple[Cause, str] | None:
    if run.shard_timeout is not None and elapsed > run.shard_timeout:
        return (
            "timeout",
            f"Timed out: still running after shard_timeout ({show_duration(run.shard_timeout)}).",
        )
    if since_progress is not None and since_progress > run.stall_timeout:
        return "stall", f"Stalled: no progress for stall_timeout ({show_duration(run.stall_timeout)})."
    return None


class Watch:
    def __init__(
        self,
        context: Context,
        seat: Seat,
        process: HandlerProcess,
        on_done: Callable[[Sequence[Work]], None],
        on_unstarted: Callable[[Sequence[Work]], None],
    ) -> None:
        self._context = context
        self._seat = seat
        self._process = process
        self._on_done = on_done
        self._on_unstarted = on_unstarted
        self._left: deque[Work] = deque()
        self._done: list[Work] = []
        self._last_progress: float | None = None
        self._log_start = context.tail.written

    def follow(self, works: Sequence[Work], tasks: Sequence[dict[str, Any]]) -> tuple[Work, Fault] | None:
        """Returns the shard that ended the batch, if one did."""
        deadline = time.monotonic() + BATCH_DEADLINE
        self._left.extend(works)
        self._process.send("run", works[0].token, deadline, tasks)
        self._start_next()
        fault = None
        while self._left and fault is None:
            looked_at = time.monotonic()
            try:
                messages = self._process.receive(_TICK)
            except HandlerExitError as ending:
                fault = self._death(str(ending))
                break
            for message in messages:
                fault = self._hear(*message) or fault
            if not messages and looked_at > deadline:
                self._return_unstarted(keep=1)
            if looked_at > deadline:
                self._hand_on()
            if self._left and fault is None:
                fault = self._interruption()
        self._hand_on()
        self._context.current = None
        if fault is None:
            return None
        self._return_unstarted(keep=1)
        return self._left[0], fault

    def _start_next(self) -> None:
        self._last_progress = None
        self._context.current = self._left[0] if self._left else None
        if self._left:
            self._left[0].started = time.monotonic()

    def _hand_on(self) -> None:
        if self._done:
            self._process.pump.drain()
            text = self._context.tail.since(self._log_start, _LOG_KEPT)
            for work in self._done:
                work.log = text
            self._on_done(self._done)
            self._done = []

    def _return_unstarted(self, keep: int) -> None:
        if unstarted := [self._left.pop() for _ in range(len(self._left) - keep)]:
            self._on_unstarted(unstarted[::-1])

    def _hear(self, kind: str, *details: Any) -> Fault | None:
        if kind == "stopped_early":
            if self._left and details[0] == self._left[0].token:
                self._return_unstarted(keep=0)
            return None
        if not self._left:
            return None
        work = self._left[0]
        if kind == "done":
            work.seconds, work.counts = round(details[0], 6), details[1]
            self._done.append(self._left.popleft())
            self._start_next()
        elif kind == "fault":
            return self._fault(*details)
        elif kind == "progress":
            self._last_progress, work.progress = time.monotonic(), details[0]
        elif kind == "counts":
            work.counts = details[0]
        elif kind == "checkpoint":
            self._keep_checkpoint(work, Path(details[0]), details[1])
            self._process.send("kept")
        return None

    def _keep_checkpoint(self, work: Work, file: Path, counts: dict[str, float]) -> None:
        context = self._context
        holder = not work.outranked  # while Redis is away, go by the last heartbeat
        if "ledger" not in context.obstacles:
            with suppress(LedgerError):
                holder = context.ledger.holds(work.job.id, work.token)
                context.ledger.pardon_losses(work.job.id)

        def save() -> None:
            context.records.confirm(context.spec.run_id)
            context.checkpoints.save(work.job, self._process.code_hash, file, counts)

        if holder:
            work.checkpointed = True
            context.persist(save)
        if self._last_progress is not None:
            self._last_progress = time.monotonic()

    def _fault(self, cause: Cause, error: str) -> Fault:
        self._process.pump.drain()
        if len(error) > _ERROR_KEPT:
            error = f"{error[: _ERROR_KEPT // 2]}\n[...]\n{error[-_ERROR_KEPT // 2 :]}"
        text = self._context.tail.since(self._log_start, _LOG_KEPT)
        ended = text if text.endswith("\n") or not text else f"{text}\n"
        return Fault(cause=cause, error=without_passwords(printable(error)), log=ended)

    def _death(self, ending: str) -> Fault:
        # Schedulers send SIGTERM to every process at once; ours may be a moment behind the handler's.
        preempted = self._process.was_terminated and self._context.stopping.wait(1)
        self._process.close()
        if preempted:
            return self._fault("handed_back", "The consumer was told to stop.")
        return self._fault("crash", f"The handler process {ending}.")

    def _interruption(self) -> Fault | None:
        context, work, now = self._context, self._left[0], time.monotonic()
        since_progress = None if self._last_progress is None else now - self._last_progress
        verdict: tuple[Cause, str]
        if work.revoked:
            verdict = "handed_back", "The shard was settled elsewhere."
        elif now >= context.hand_back_at:
            verdict = "handed_back", "The consumer was told to stop."
        elif card := self._seat.lost_card():
            verdict = "gpu_lost", f"GPU {card.index} ({card.uuid}) was lost."
        elif late := overdue(context.run, now - work.started, since_progress):
            verdict = late
            self._process.dump_stack()
        else:
            return None
        self._process.close()
        return self._fault(*verdict)
