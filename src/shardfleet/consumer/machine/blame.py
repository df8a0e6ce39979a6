"""Who is at fault when a shard fails, and what happens next."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from shardfleet.queue.ledger.evidence import SUSPECT_STREAK, Peer, ProgressTally, Scene
from shardfleet.spec import backoff
from shardfleet.spec.errors import BLOCKS_THE_RUN, Cause
from shardfleet.spec.failure import Charge, History
from shardfleet.spec.run import Run

BROKEN_RECIPE_FAILURES = 10
MAX_RETRY_DELAY = 600.0
DEFER_DELAY = 1.0
_HURTS_OTHERS = ("crash", "oom", "gpu_error")
PROCESS_ENDING = (*_HURTS_OTHERS, "timeout", "stall")
_FEW_LEFT = 100


class Admission(NamedTuple):
    action: Literal["start", "defer", "park"]
    attempt: int
    delay: float = 0


class Ruling(NamedTuple):
    history: History
    attempts: int
    charged: bool
    retry_in: float | None  # None parks the shard


def max_losses(run: Run) -> int:
    return max(5, run.max_attempts + 2)


def admit(run: Run, shard: str, history: History, losses: int, scene: Scene) -> Admission:
    """Whether a shard that has been tried before should start on this seat now."""
    charges = scene.charges(history)
    attempt = len(charges) + 1
    if losses >= max_losses(run):
        return Admission("park", attempt)
    if scene.now < history.not_before:
        return Admission("defer", attempt, history.not_before - scene.now)
    if scene.host in history.refused_by and scene.has_other_host(history.refused_by):
        return Admission("defer", attempt, DEFER_DELAY)
    failed_on = {charge.seat for charge in charges}
    if scene.seat in failed_on and any(peer.seat not in failed_on for peer in scene.peers):
        # Others get the first chance, and the last attempt too unless this seat has succeeded since.
        waited = scene.now - history.not_before
        distrusted = shard in scene.suspects and (scene.doubted or attempt >= run.max_attempts)
        if distrusted or waited < run.stale_after:
            return Admission("defer", attempt, DEFER_DELAY / 4 if waited < 5 else DEFER_DELAY)
    return Admission("start", attempt)


def rule(run: Run, cause: Cause, history: History, scene: Scene, *, card_shared: bool = False) -> Ruling:
    """Charge or excuse one fault."""
    charges = scene.charges(history)
    history = history.model_copy(update={"charges": charges, "ooms": history.ooms + (cause == "oom")})
    if cause in ("handed_back", "gpu_lost"):
        return Ruling(history, len(charges), charged=False, retry_in=0)
    if cause in BLOCKS_THE_RUN:
        return Ruling(history, len(charges), charged=False, retry_in=DEFER_DELAY)

    if cause in ("terminated", "sidecar") and history.interruptions < max_losses(run):
        # If it keeps happening, the shard may be what brings it about.
        update = {
            "interruptions": history.interruptions + 1,
            "alone": history.alone or history.interruptions > 0,
        }
        return Ruling(history.model_copy(update=update), len(charges), charged=False, retry_in=0)

    if cause == "input":
        history = history.model_copy(update={"refused_by": sorted({*history.refused_by, scene.host})})
        if scene.has_other_host(history.refused_by):
            return Ruling(history, len(charges), charged=False, retry_in=0)

    if cause == "storage" or (cause == "oom" and card_shared):
        since = history.excused_since or scene.now
        if scene.now - since < (run.oom_patience if cause == "oom" else run.outage_patience):
            delay = min(max(DEFER_DELAY, (scene.now - since) / 10), 30)
            history = history.model_copy(update={"excused_since": since, "not_before": scene.now + delay})
            return Ruling(history, len(charges), charged=False, retry_in=delay)

    charges = [*charges, Charge(seat=scene.seat, at=scene.now)]
    delay = backoff.delay(len(charges) - 1, run.retry_delay, max(MAX_RETRY_DELAY, run.retry_delay))
    alone = history.alone or cause in _HURTS_OTHERS
    history = history.model_copy(update={"charges": charges, "not_before": scene.now + delay, "alone": alone})
    spent = cause == "permanent" or len(charges) >= run.max_attempts
    # A doubted seat never has the only word on a shard.
    second_opinion = scene.doubted and cause != "permanent" and {c.seat for c in charges} == {scene.seat}
    return Ruling(
        history, len(charges), charged=True, retry_in=None if spent and not second_opinion else delay
    )


def rest_for(scene: Scene) -> float:
    """How long a doubted seat leaves the queue to the others."""
    return backoff.delay(len(scene.suspects) - SUSPECT_STREAK, 0.25, 30) if scene.doubted else 0


def sets_an_example(peers: Sequence[Peer]) -> bool:
    """Whether some peer mostly succeeds. If none does, the handler is flaky and no seat is to blame."""
    return any(peer.done > 2 * peer.failed for peer in peers)


def should_quarantine(suspects_done_elsewhere: int, example_seen: bool) -> bool:
    return example_seen and suspects_done_elsewhere >= SUSPECT_STREAK


def recipe_looks_broken(tally: ProgressTally, failed_here: int, peers: Sequence[Peer]) -> bool:
    """For a consumer that has had no success. A peer that has not failed yet may be about to have one.

    Outputs from before say nothing for today's code. But what is left beside them may be just the bad inputs.
    """
    return (
        max(tally.charged, failed_here) >= BROKEN_RECIPE_FAILURES
        and all(peer.streak and not peer.done for peer in peers)
        and (not tally.done or tally.left > max(min(tally.done, _FEW_LEFT), tally.retried))
    )
