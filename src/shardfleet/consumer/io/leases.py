"""Asking the ledger whether a shard may start here, and for work that others have not got to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from shardfleet.consumer.io.context import ConsumerContext
from shardfleet.consumer.machine import blame, pacing
from shardfleet.consumer.machine.attempt import (
    AlreadyDone,
    Attempt,
    Deferred,
    Failed,
    Lease,
    Outcome,
    Rejected,
)
from shardfleet.consumer.machine.events import Found, Leased, Outdated
from shardfleet.consumer.machine.instructions import Begin, LookForWork
from shardfleet.handler.wire import CallRequest
from shardfleet.host.machine import make_scratch
from shardfleet.queue import message
from shardfleet.queue.ledger.consumer_ledger import Grants
from shardfleet.queue.ledger.evidence import Scene
from shardfleet.spec.errors import LedgerError, StoreError
from shardfleet.spec.failure import Fault, History
from shardfleet.spec.receipt import Counts
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec

_NEVER_TRIED = History()


def admission(
    run: Run, attempt: Attempt, verdict: str, grants: Grants, token: int, look: Callable[[], Scene]
) -> tuple[Lease | None, Outcome | None]:
    """The lease, if it got one, and how it ends, if it is not to start. With neither, it has to wait."""
    shard = attempt.shard.id
    if verdict == "wait":
        return None, None
    if verdict == "unknown":
        return None, Rejected(f"foreign: the run has no shard {shard!r:.200}")
    if verdict == "unwanted":
        return None, AlreadyDone(False)
    if verdict == "held" and attempt.source != "backup":
        return None, Deferred(blame.DEFER_DELAY)
    history = grants.histories.get(shard, _NEVER_TRIED)
    losses = grants.losses.get(shard, 0)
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
    if action == "defer" and not is_let_in:
        return lease, Deferred(delay)
    return lease, None


class Leaser:
    def __init__(self, context: ConsumerContext) -> None:
        self._context = context

    def _admit(
        self, attempts: Sequence[Attempt], token: int, seat: str, suspects: Sequence[str]
    ) -> Iterator[tuple[Attempt, Lease | None, Outcome | None]]:
        """Token 0 takes no lease."""
        context = self._context
        grants = context.ledger.begin([attempt.shard for attempt in attempts], token, peek=not token)

        def look() -> Scene:
            return context.ledger.evidence(seat, context.spec.slot, suspects).scene

        look_once = cache(look) if len(grants.histories) + len(grants.losses) > 1 else look
        for attempt, verdict in zip(attempts, grants.verdicts, strict=True):
            yield attempt, *admission(context.run, attempt, verdict, grants, token, look_once)

    def foresee(
        self, attempts: Sequence[Attempt], seat: str, suspects: Sequence[str]
    ) -> dict[Attempt, Outcome]:
        """The attempts that `begin` would put off. This takes no lease."""
        admitted = self._admit(attempts, 0, seat, suspects)
        return {attempt: outcome for attempt, _, outcome in admitted if isinstance(outcome, Deferred)}

    def begin(self, begin: Begin) -> Leased:
        return self._context.persist(lambda: self._begin(begin))

    def _begin(self, begin: Begin) -> Leased:
        context = self._context
        code_hash = context.code.version_for(begin.process)
        if code_hash is None:
            context.post(Outdated(begin.process))
            return Leased([(attempt, None, None) for attempt in begin.attempts], begin.process, "")
        results: list[tuple[Attempt, Lease | None, CallRequest | Outcome | None]] = []
        for attempt, lease, outcome in self._admit(begin.attempts, begin.token, begin.seat, begin.suspects):
            if lease and outcome is None:
                results.append((attempt, lease, self._request(begin, attempt, lease, code_hash)))
            else:
                results.append((attempt, lease, outcome))
        return Leased(results, begin.process, code_hash)

    def _request(self, begin: Begin, attempt: Attempt, lease: Lease, code_hash: str) -> CallRequest:
        context = self._context
        shard = attempt.shard
        number = context.number()
        checkpoint: Path | None = None
        counts: Counts = {}
        # The last attempt starts afresh, in case the checkpoint is what keeps failing.
        is_last_of_several = 1 < context.run.max_attempts <= lease.number
        if (attempt.inputs.checkpointed or lease.tried) and not is_last_of_several:
            folder = make_scratch(Path(attempt.folder, f".checkpoint-{number}"))
            checkpoint, counts = context.checkpoints.load(shard, code_hash, folder) or (None, {})
        # Libraries choose a format by the suffix, so the temporary name ends as the final one does.
        output = f"{begin.staging}/{number}-{shard.output_name(context.naming).rpartition('/')[2][-48:]}"
        return CallRequest(
            call=number,
            id=shard.id,
            inputs=attempt.inputs.paths,
            output=output,
            scratch=f"{context.spec.scratch}/work-{number}",
            fields=shard.fields,
            attempt=lease.number,
            oom_count=lease.history.ooms,
            checkpoint=str(checkpoint) if checkpoint else None,
            counts=counts,
            shard=shard if context.run.by_rows else None,
        )

    def look_for_work(self, look: LookForWork) -> Found:
        """A shard that waits behind a busy consumer, or else a straggler to race."""
        context = self._context
        with suppress(LedgerError, StoreError, message.InvalidMessageError):
            spare = context.ledger.spare_work(context.run.stale_after, backups=look.backups)
            if spare.waiting is not None:
                return Found(Attempt(*self._look_up(spare.waiting), None, context.new_folder(), "spare"))
            for offer, elapsed, progress in spare.stragglers:
                shard, body = self._look_up(offer)
                worth_it = pacing.worth_a_backup(
                    elapsed, progress, pacing.expected_seconds(spare.samples, shard.size)
                )
                if worth_it and shard.id not in look.in_hand and context.ledger.claim_backup(shard.id):
                    return Found(Attempt(shard, body, None, context.new_folder(), "backup"))
        return Found(None)

    def _look_up(self, offer: bytes) -> tuple[ShardSpec, bytes]:
        """A shard and its message. The offer of one that holds a secret has only its id and generation."""
        context = self._context
        offered = message.decode(context.spec.run_id, offer)
        if offered.inputs or offered.fields:
            return offered, offer
        for shard in context.records.shards():
            if (shard.id, shard.generation) == (offered.id, offered.generation):
                return shard, message.encode(context.spec.run_id, shard.in_brief(context.run.recipe))
        return offered, offer  # the ledger will refuse it
