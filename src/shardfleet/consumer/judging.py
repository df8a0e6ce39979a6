"""Carrying out the blame rules: gather the facts, ask `model.blame`, record the answer."""

import logging
import time
from contextlib import suppress

from shardfleet.broker import message
from shardfleet.consumer.context import Context, Work
from shardfleet.consumer.courier import Courier
from shardfleet.consumer.fetching import Fetcher
from shardfleet.consumer.seat import Seat
from shardfleet.ledger.consumer_ledger import Evidence
from shardfleet.model import blame
from shardfleet.model.errors import LedgerError
from shardfleet.model.failure import Failure, Fault, History
from shardfleet.model.job import Job
from shardfleet.model.text import one_line
from shardfleet.model.units import show_duration

log = logging.getLogger(__name__)

_MAX_SUSPECTS = 200
_PROBES = 4


class Judge:
    def __init__(self, context: Context, courier: Courier, fetcher: Fetcher, seat: Seat) -> None:
        self.done = self.failed = self.streak = 0
        self.suspects: list[str] | None = None  # None until the seat's record has been read
        self.rest_until = 0.0
        self._context = context
        self._courier = courier
        self._fetcher = fetcher
        self._seat = seat
        self._example_seen = False
        self._next_review = 0.0
        self._last_error = ""
        self._probes: list[Job] | None = None

    def recall(self) -> None:
        """Pick up where the seat's previous consumer left off."""
        self.suspects = self._context.ledger.suspects_of(self._seat.name or "")
        self.streak = len(self.suspects)

    def _evidence(self, *more_suspects: str) -> Evidence:
        suspects = list(dict.fromkeys([*(self.suspects or ()), *more_suspects]))
        evidence = self._context.ledger.evidence(self._seat.name or "", suspects)
        self._example_seen |= blame.sets_an_example(evidence.scene.peers)
        return evidence

    def succeeded(self) -> None:
        self.done += 1
        self.streak, self.suspects = 0, []

    def postponement(self, work: Work, history: History) -> float | None:
        """How long `admits` would put the shard off, if it would."""
        admission = blame.admit(self._context.run, work.job.id, history, 0, self._evidence().scene)
        return admission.delay if admission.action == "defer" and work.source != "probe" else None

    def admits(self, work: Work, history: History, losses: int) -> bool:
        """Whether a leased shard that has been tried before starts now. If not, it is passed on."""
        context = self._context
        scene = context.persist(self._evidence).scene
        admission = blame.admit(context.run, work.job.id, history, losses, scene)
        work.attempt, work.ooms = admission.attempt, history.ooms
        if admission.action == "park":
            error = (
                f"Its consumer vanished {losses} times while running it. "
                "It may be exhausting the machine's memory, or killing its container."
            )
            self._park(work, Fault(cause="lost", error=error), history, losses)
        elif admission.action == "defer" and work.source != "probe":
            self._release(work)
            self._courier.defer(work, admission.delay)
        else:
            return True
        return False

    def _release(
        self,
        work: Work,
        history: History | None = None,
        fault: Fault | None = None,
        failure: Failure | None = None,
    ) -> None:
        context = self._context
        work.leased = False
        cause, text = (fault.cause, f"{fault.log}{fault.error}\n") if fault else (None, None)
        due = context.persist(
            lambda: context.ledger.release(
                [work.job.id], work.token, history=history, cause=cause, failure=failure, log=text
            )
        )
        context.let_go([work])
        if due:
            context.reconcile_due.set()

    def _park(self, work: Work, fault: Fault, history: History, attempts: int) -> None:
        context, job = self._context, work.job
        failure = Failure(shard=job.id, attempts=attempts, consumer=context.id, **fault.model_dump())

        def record() -> None:
            context.records.confirm(context.spec.run_id)
            if job.generation >= context.records.generations().get(job.id, 0):
                context.records.write_failure(failure)

        context.persist(record)
        self._courier.dead_letter(
            work.body, work.delivery, f"{fault.cause}: {fault.log[-2000:]}{fault.error}"
        )
        self._release(work, history, fault, failure)
        work.drop_downloads()
        log.error("Gave up on %s: %s", one_line(job.id), fault.summary)

    def faulted(self, work: Work, fault: Fault, history: History, *, card_shared: bool = False) -> bool:
        """Settle a try that gave no output. True if it was charged."""
        context, shard = self._context, work.job.id
        if not context.persist(lambda: context.ledger.holds(shard, work.token)):
            # A backup, or a consumer that was given up for dead: the lease holder's try is the one that counts.
            context.let_go([work])
            self._courier.defer(work, blame.DEFER_DELAY)
            return False
        evidence = context.persist(lambda: self._evidence(shard))
        ruling = blame.rule(context.run, fault.cause, history, evidence.scene, card_shared=card_shared)
        if fault.cause == "check" and work.checkpointed:
            context.persist(lambda: context.checkpoints.drop([shard]))
        if ruling.retry_in is None:
            self._park(work, fault, ruling.history, ruling.attempts)
        else:
            self._release(work, ruling.history, fault)
            self._courier.defer(work, ruling.retry_in)
            charge = (
                f"attempt {ruling.attempts} of {context.run.max_attempts}"
                if ruling.charged
                else "not charged"
            )
            log.warning("%s will be tried again (%s): %s", one_line(shard), charge, fault.summary)
        if ruling.charged:
            self._count_against_seat(fault, evidence.scene)
            if evidence.done == 0:
                context.persist(lambda: self._consider_recipe(shard, fault))
        return ruling.charged

    def _count_against_seat(self, fault: Fault, scene: blame.Scene) -> None:
        self.failed += 1
        self.streak += 1
        self._last_error = fault.summary
        if fault.cause != "permanent":
            self.suspects = list(scene.suspects)[:_MAX_SUSPECTS]
            if rest := blame.rest_for(scene):
                self.rest_until = time.monotonic() + rest
                log.warning(
                    "Shards keep failing here and not elsewhere; resting for %s.", show_duration(rest)
                )
        self._context.beat_now.set()

    def consider_quarantine(self, *, now: bool = False) -> None:
        seat, suspects = self._seat, self.suspects or []
        if len(suspects) < blame.SUSPECT_STREAK or seat.quarantine:
            return
        if not now and time.monotonic() < self._next_review:
            return
        self._next_review = time.monotonic() + 0.25
        with suppress(LedgerError):
            proven = self._evidence().suspects_done_elsewhere
            if blame.should_quarantine(proven, self._example_seen):
                reason = (
                    f"{seat.name} failed {len(suspects)} shards in a row, and other consumers have completed "
                    f"{proven} of them. {self._last_error}"
                ).strip()
                self._context.ledger.quarantine(seat.name or "", seat.places, suspects, reason)
                seat.quarantine = reason
                self.streak, self.suspects, self.rest_until = 0, [], 0

    def _consider_recipe(self, shard: str, fault: Fault) -> None:
        """Stop a run that fails everywhere. First try its far corners, and one shard twice: it may have begun
        with a cluster of bad files, or the handler may be merely flaky."""
        context = self._context
        evidence = self._evidence()
        if not blame.recipe_looks_broken(evidence.done, evidence.charged, evidence.scene.peers):
            return
        if self._probes is None:
            self._probes = self._spread_of_shards()
        attempts = context.ledger.attempts_on([job.id for job in self._probes])
        for position, (job, tried) in enumerate(zip(self._probes, attempts, strict=True)):
            if tried < (1 if position else min(2, context.run.max_attempts)):
                if not any(work.source == "probe" for work in self._fetcher.waiting()):
                    self._fetcher.add_first(
                        Work(job, message.encode(context.spec.run_id, job), None, "probe")
                    )
                return
        reason = (
            f"{evidence.charged} shards failed and none has succeeded, so the handler or its params are the "
            f"likely cause. The last was {shard}:\n{fault.log[-2000:]}{fault.error}"
        )
        context.records.set_stop("blocked", reason)
        context.site.ledger.set_state("blocked", reason)
        context.site.ledger.request_reconcile()
        context.run_state = "blocked"
        context.reconcile_due.set()

    def _spread_of_shards(self) -> list[Job]:
        records = self._context.records
        released = records.released()
        total = len(released) if released is not None else sum(1 for _ in records.shards())
        positions = {(total - 1) * step // _PROBES for step in range(1, _PROBES + 1)}
        jobs = (job for job in records.shards() if released is None or job.id in released)
        return [job for position, job in enumerate(jobs) if position in positions][::-1]
