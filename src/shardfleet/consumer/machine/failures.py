"""A failed call: diagnosed, then held until there is evidence of whose fault it was. Part of the pure state machine.

`model.blame` says what a charge would be, and `model.proof` whether the process can be believed.
"""

import math
from collections.abc import Sequence

from shardfleet.consumer.machine import blame, events
from shardfleet.consumer.machine.attempt import (
    FETCHING,
    JUDGING,
    LEASING,
    READY,
    RUNNING,
    WAITING,
    Attempt,
    Call,
    Care,
    Case,
    Deferred,
    Failed,
    HandedBack,
)
from shardfleet.consumer.machine.events import Obstacle
from shardfleet.consumer.machine.instructions import Diagnose, Inspect, Review, Say, SendBeat, Subscribe
from shardfleet.consumer.machine.state import Stage, State
from shardfleet.consumer.machine.unconfirmed import kind_of
from shardfleet.host.gpu.selection import is_shared, room_on
from shardfleet.queue.ledger.evidence import Scene
from shardfleet.spec.errors import HostError
from shardfleet.spec.failure import Fault
from shardfleet.spec.gpu import Gpu
from shardfleet.spec.status import ConsumerState
from shardfleet.text.units import show_duration

STOPPED = HandedBack(Fault(cause="handed_back", error="The consumer was told to stop."))
EXCUSED = ("terminated", "sidecar", "gpu_lost")
_NEEDS_PROOF = ("exception", "no_output", "crash", "timeout", "stall", "oom")
_PROOF_PATIENCE = 2.0  # or `retry_delay`, for a failure that does not park its shard
_IDLE_PATIENCE = 0.5  # for another shard to come and give the proof
_MOST_HELD = 256
_CALM_ROUNDS = 50  # after which earlier deaths of a full process are forgotten
_MAX_SUSPECTS = 200


def open_case(state: State, attempt: Attempt, fault: Fault, *, called: bool = True) -> None:
    state.move(attempt, JUDGING)
    attempt.case = Case(fault, attempt.call.process if attempt.call and called else None)


def awaits_diagnosis(state: State) -> bool:
    return any(attempt.case and not attempt.case.ruling for attempt in state.phases[JUDGING])


def care_for(state: State, attempt: Attempt) -> Care:
    """What a shard's past asks for."""
    lease, run = attempt.lease, state.run
    assert lease is not None
    # Every shard of a consumer that vanishes has a loss, so beside others one loss says little.
    if lease.history.alone or lease.losses >= 1 + run.shares_process:
        return Care.ALONE
    # With no other shard to give the proof, a last attempt is made where its failure would need none.
    # The row pipeline brings its own proof.
    is_last = 1 < run.max_attempts <= lease.number and _keeps_state(state) and not run.by_rows
    if is_last and not any(state.phases[phase] for phase in (WAITING, FETCHING, READY, RUNNING)):
        is_all = len(state.phases[LEASING]) == 1
        if is_all and not state.unconfirmed.is_bad_input(attempt.shard.id, None, elsewhere=lease.elsewhere):
            return Care.AFRESH
    return Care.NONE


def _keeps_state(state: State) -> bool:
    """A command starts anew for each shard."""
    return state.run.command is None or state.run.sidecar is not None


def diagnosed(state: State, event: events.Diagnosed) -> None:
    attempt, scene = event.attempt, event.scene
    case, lease = attempt.case, attempt.lease
    if attempt.phase is not JUDGING or case is None or lease is None:
        return
    state.readings.cards = event.cards
    note_lost_card(state)
    if scene is None:  # a backup, or we were given up for dead: the lease holder's try is the one that counts
        state.end(attempt, Deferred(blame.DEFER_DELAY))
        return
    signalled = case.process is not None and case.process == state.loads.signalled
    cause = "terminated" if signalled and event.cause != "gpu_lost" else event.cause
    case.fault = fault = case.fault.model_copy(update={"cause": cause})
    if shared := cause == "oom" and state.process is None and is_shared(event.cards):
        wait_for_room(state, event.cards)
    if cause == "storage":
        state.readings.staging = None
        state.hasten(Inspect)
    case.ruling = ruling = blame.rule(state.run, cause, lease.history, scene, card_shared=shared)
    if not ruling.charged:
        state.end(attempt, HandedBack(fault, ruling.history, ruling.retry_in or 0))
        return

    if attempt.care is not Care.NONE and cause in blame.PROCESS_ENDING:
        state.pace.upsets, ruling.history.alone = 0, True  # it needs no company to fail, and gets none
    shard, case.kind = attempt.shard.id, kind_of(fault, attempt.shard)
    fresh = case.process is not None and attempt.call is not None and attempt.call.fresh
    again = cause in blame.PROCESS_ENDING and lease.number > 1  # so in a second process
    needs_proof = cause in _NEEDS_PROOF and _keeps_state(state) and not fresh and not again
    _count_against_seat(state, attempt, fault, scene, process_cleared=not needs_proof)
    if not needs_proof:
        if attempt.care is Care.AFRESH:
            state.unconfirmed.prove(shard, case.kind)
        elif fresh:
            state.unconfirmed.proven[shard] = (
                case.kind
            )  # but no guide to others: it may be what breaks the process
        _charge(state, attempt)
    elif not _is_present(state, case):
        state.unconfirmed.earlier.add(shard)
    else:
        state.unconfirmed.failed(shard, case.kind, attempt.since, elsewhere=lease.elsewhere)
        if state.trial is None and state.unconfirmed.wants_fresh_process(case.kind):
            _put_on_trial(state, attempt)


def _is_present(state: State, case: Case) -> bool:
    return state.process is not None and state.process.number == case.process


def _count_against_seat(
    state: State, attempt: Attempt, fault: Fault, scene: Scene, *, process_cleared: bool
) -> None:
    standing = state.standing
    standing.process_cleared |= process_cleared and standing.streak > 0
    standing.failed += 1
    standing.streak += 1
    standing.last = (attempt.shard.id, fault)
    if not standing.done and len(standing.tried) < 10_000 and attempt.lease:
        standing.tried[attempt.shard.id] = attempt.lease.number
    if fault.cause not in ("permanent", "input"):
        standing.suspects = list(scene.suspects)[:_MAX_SUSPECTS]
        if standing.process_cleared and (rest := blame.rest_for(scene)):
            standing.rest_until = state.now + rest
            state.tell(Say(f"Shards keep failing here and not elsewhere; resting for {show_duration(rest)}."))
    state.hasten(SendBeat)
    state.hasten(Review)


def succeeded(state: State, attempt: Attempt, call: Call) -> None:
    standing, unconfirmed, pace = state.standing, state.unconfirmed, state.pace
    standing.done += 1
    state.loads.room_patience = 1
    if standing.streak:
        standing.streak, standing.suspects, standing.process_cleared = 0, [], False
    pace.calm += 1
    if pace.calm > _CALM_ROUNDS * pace.concurrency:
        pace.upsets = 0
    if attempt is state.trial:
        unconfirmed.mended(state.trial_kind)
        _excuse_held(state)
        state.trial = None
    if unconfirmed.unproven or unconfirmed.earlier or unconfirmed.proven:
        unconfirmed.succeeded(attempt.shard.id, call.started or state.now)


def settled(state: State) -> None:
    """The ledger now has the charge, which may be the one that shows the recipe to be broken."""
    state.hasten(Review)


def weigh(state: State) -> None:
    """Look at each open case in the light of all that is now known."""
    if not state.phases[JUDGING]:
        return
    held = []
    for attempt in list(state.phases[JUDGING]):
        assert attempt.case and attempt.lease and state.seat
        if state.stopping:  # nobody's: schedulers signal every process at once
            state.end(attempt, STOPPED)
        elif attempt.case.ruling is not None:
            held.append(attempt)
        elif not attempt.case.asked and not (state.process and state.process.stage is Stage.ENDING):
            attempt.case.asked = True
            request = attempt.call.request if attempt.call else None
            suspects = [*dict.fromkeys([*state.standing.suspects, attempt.shard.id])]
            state.tell(
                Diagnose(attempt, attempt.case.fault, attempt.lease.token, request, state.seat, suspects)
            )
    patience = max(_PROOF_PATIENCE, state.run.retry_delay)
    if state.trial is None:
        _weigh_held(state, held, patience)
    elif state.trial.phase is RUNNING and state.now - state.trial.since > patience:
        _excuse_held(state)  # it has not failed as they did, and others could be working on them


def _weigh_held(state: State, held: Sequence[Attempt], patience: float) -> None:
    no_proof_coming = state.now - state.pace.busy_at > _IDLE_PATIENCE or len(held) >= _MOST_HELD
    unproven_last = []
    for attempt in held:
        case, lease = attempt.case, attempt.lease
        assert case and case.ruling and lease
        hopeless = no_proof_coming or not _is_present(state, case)
        if state.unconfirmed.is_bad_input(attempt.shard.id, case.kind, elsewhere=lease.elsewhere):
            _charge(state, attempt)
        elif case.ruling.retry_in is None:
            unproven_last += [attempt] if hopeless else []
        elif hopeless or state.standing.process_cleared or state.now - attempt.since > patience:
            _charge(state, attempt)  # a charge that parks nothing can do without proof
    if unproven_last:
        _put_on_trial(state, unproven_last[-1])  # the first may be what broke the process
    elif state.pace.window and not any(state.phases[phase] for phase in (WAITING, FETCHING, READY, LEASING)):
        _make_room(state)


def _make_room(state: State) -> None:
    """Deliveries that wait for proof must not keep out the shard that would give it."""
    cases = [
        one.case for one in state.phases[JUDGING] if one.case and one.case.ruling and not one.case.made_room
    ]
    if cases and state.has_free_slot:
        for case in cases:
            case.made_room = True
        state.tell(Subscribe(state.pace.window))


def _put_on_trial(state: State, attempt: Attempt) -> None:
    assert attempt.case is not None
    state.tell(Say("Trying a failed shard in a fresh handler process, in case this one is broken."))
    state.trial, state.trial_kind = attempt, attempt.case.kind
    state.again(attempt, Care.AFRESH)


def _excuse_held(state: State) -> None:
    for attempt in list(state.phases[JUDGING]):
        if attempt.case and attempt.case.ruling:
            state.end(attempt, HandedBack(attempt.case.fault))


def _charge(state: State, attempt: Attempt) -> None:
    assert attempt.case and attempt.case.ruling
    history, attempts, _, delay = attempt.case.ruling
    if delay is None:
        state.unconfirmed.forget(attempt.shard.id)
    else:
        delay = max(delay - (state.now - attempt.since), 0)
    state.end(attempt, Failed(attempt.case.fault, history, attempts, delay))


def note_lost_card(state: State) -> bool:
    lost = state.lost_card
    error = HostError(f"GPU {lost.index} ({lost.uuid}) is lost.") if lost else None
    state.obstruct(Obstacle(ConsumerState.DOWN, error, math.inf))
    return lost is not None


def wait_for_room(state: State, cards: Sequence[Gpu]) -> None:
    """Stay off a shared card until it has more room. Try now and then anyway: other shards may fit."""
    loads, total = state.loads, max(card.memory_total or 0 for card in cards)
    loads.room_patience = min(loads.room_patience * 2, 120, max(state.run.oom_patience / 4, 1))
    loads.room = (
        (room_on(cards) or 0) + total // 20,
        state.now + loads.room_patience * state.random.uniform(0.75, 1),
    )
    state.obstruct(Obstacle("room", HostError("Waiting for a neighbour to free GPU memory."), math.inf))
