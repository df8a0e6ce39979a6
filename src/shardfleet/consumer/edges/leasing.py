"""Asking the ledger whether a shard may start here, and for work that others have not got to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from shardfleet.broker import message
from shardfleet.consumer.attempt import AlreadyDone, Attempt, Deferred, Failed, Lease, Outcome, Rejected
from shardfleet.consumer.edges.wiring import Wiring
from shardfleet.consumer.events import Found, Leased
from shardfleet.consumer.instructions import Begin, LookForWork
from shardfleet.handler.wire import Task
from shardfleet.host.machine import make_scratch
from shardfleet.ledger.consumer_ledger import Grants
from shardfleet.model import blame, pacing
from shardfleet.model.errors import LedgerError, StoreError
from shardfleet.model.failure import Fault, History
from shardfleet.model.job import Job
from shardfleet.model.receipt import Counts
from shardfleet.model.run import Run

_NEVER_TRIED = History()


def admission(
    run: Run, attempt: Attempt, verdict: str, grants: Grants, token: int, look: Callable[[], blame.Scene]
) -> tuple[Lease | None, Outcome | None]:
    """The lease, if it got one, and how it ends, if it is not to start. With neither, it has to wait."""
    shard = attempt.job.id
    if verdict == "wait":
        return None, None
    if verdict == "unknown":
        return None, Rejected(f"foreign: the run has no shard {shard!r:.200}")
    if verdict == "unwanted":
        return None, AlreadyDone(False)
    if verdict == "held" and attempt.source != "backup":
        return None, Deferred(blame.DEFER_DELAY)
    history, losses = grants.histories.get(shard, _NEVER_TRIED), grants.losses.get(shard, 0)
    if history is _NEVER_TRIED and not losses:
        return Lease(token, 1, history, tried=attempt.call is not None), None
    scene = look()
    action, number, delay = blame.admit(run, shard, history, losses, scene)
    lease = Lease(token, number, history, losses, scene.failed_elsewhere(history), True)
    if action == "park":
        error = (
            f"Its consumer vanished {losses} times while running it. "
            "It may be exhausting the machine's memory, or killing its container."
        )
        return lease, Failed(Fault(cause="lost", error=error), history, losses, None)
    is_let_in = attempt.source == "probe" or attempt.call is not None
    return lease, Deferred(delay) if action == "defer" and not is_let_in else None


class Leaser:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring

    def _admit(
        self, attempts: Sequence[Attempt], token: int, seat: str, suspects: Sequence[str]
    ) -> Iterator[tuple[Attempt, Lease | None, Outcome | None]]:
        """Token 0 takes no lease."""
        wiring = self._wiring
        grants = wiring.ledger.begin([attempt.job for attempt in attempts], token, peek=not token)

        def look() -> blame.Scene:
            return wiring.ledger.evidence(seat, wiring.spec.slot, suspects).scene

        look_once = cache(look) if len(grants.histories) + len(grants.losses) > 1 else look
        for attempt, verdict in zip(attempts, grants.verdicts, strict=True):
            yield attempt, *admission(wiring.run, attempt, verdict, grants, token, look_once)

    def foresee(
        self, attempts: Sequence[Attempt], seat: str, suspects: Sequence[str]
    ) -> dict[Attempt, Outcome]:
        """Those that `begin` would put off."""
        admitted = self._admit(attempts, 0, seat, suspects)
        return {attempt: outcome for attempt, _, outcome in admitted if isinstance(outcome, Deferred)}

    def begin(self, begin: Begin) -> Leased:
        def results() -> list[tuple[Attempt, Lease | None, Task | Outcome | None]]:
            return [
                (attempt, lease, self._task(begin, attempt, lease) if lease and outcome is None else outcome)
                for attempt, lease, outcome in self._admit(
                    begin.attempts, begin.token, begin.seat, begin.suspects
                )
            ]

        return Leased(self._wiring.persist(results), begin.process)

    def _task(self, begin: Begin, attempt: Attempt, lease: Lease) -> Task:
        wiring, job, number = self._wiring, attempt.job, self._wiring.number()
        checkpoint: Path | None = None
        counts: Counts = {}
        # The last attempt starts afresh, in case the checkpoint is what keeps failing.
        if (attempt.inputs.checkpointed or lease.tried) and not 1 < wiring.run.max_attempts <= lease.number:
            folder = make_scratch(Path(attempt.folder, f".checkpoint-{number}"))
            checkpoint, counts = wiring.checkpoints.load(job, begin.code_hash, folder) or (None, {})
        # Libraries choose a format by the suffix, so the temporary name ends as the final one does.
        output = f"{begin.staging}/{number}-{job.output_name(wiring.naming).rpartition('/')[2][-48:]}"
        return Task(
            number, job.id, attempt.inputs.paths, output, f"{wiring.spec.scratch}/work-{number}", job.fields,
            lease.number, lease.history.ooms, str(checkpoint) if checkpoint else None, counts,
            job if wiring.run.by_rows else None,
        )  # fmt: skip

    def look_for_work(self, look: LookForWork) -> Found:
        """A shard that waits behind a busy consumer, or else a straggler to race."""
        wiring = self._wiring
        with suppress(LedgerError, StoreError, message.InvalidMessageError):
            spare = wiring.ledger.spare_work(wiring.run.stale_after, backups=look.backups)
            if spare.waiting is not None:
                return Found(Attempt(*self._look_up(spare.waiting), None, wiring.new_folder(), "spare"))
            for offer, elapsed, progress in spare.stragglers:
                job, body = self._look_up(offer)
                worth_it = pacing.worth_a_backup(
                    elapsed, progress, pacing.expected_seconds(spare.samples, job.size)
                )
                if worth_it and job.id not in look.in_hand and wiring.ledger.claim_backup(job.id):
                    return Found(Attempt(job, body, None, wiring.new_folder(), "backup"))
        return Found(None)

    def _look_up(self, offer: bytes) -> tuple[Job, bytes]:
        """A shard and its message. The offer of one that holds a secret has only its id and generation."""
        wiring = self._wiring
        offered = message.decode(wiring.spec.run_id, offer)
        if offered.inputs or offered.fields:
            return offered, offer
        for job in wiring.records.shards():
            if (job.id, job.generation) == (offered.id, offered.generation):
                return job, message.encode(wiring.spec.run_id, job.in_brief(wiring.run.recipe))
        return offered, offer  # the ledger will refuse it
