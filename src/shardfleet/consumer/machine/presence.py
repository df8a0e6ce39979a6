"""A consumer among others: its heartbeat, its seat, and whether it takes work. Part of the pure state machine."""

import math

from shardfleet.consumer.machine import blame, events, failures, lifecycle, pacing
from shardfleet.consumer.machine.attempt import (
    COMMITTING,
    FETCHING,
    JUDGING,
    LEASING,
    READY,
    RUNNING,
    SETTLING,
    WAITING,
    Attempt,
    Call,
    Deferred,
)
from shardfleet.consumer.machine.events import Obstacle
from shardfleet.consumer.machine.instructions import ClaimSeat, Inspect, LookForWork, Review, Say, SendBeat
from shardfleet.consumer.machine.state import Stage, State
from shardfleet.handler import wire
from shardfleet.host.gpu.selection import room_on
from shardfleet.queue.ledger.consumer_ledger import Beat
from shardfleet.queue.ledger.evidence import SUSPECT_STREAK
from shardfleet.spec.errors import HostError, LedgerError, RefusedError, UnreachableError
from shardfleet.spec.receipt import Counts, add_counts
from shardfleet.spec.status import ENDED, UNFIT_STATES, ConsumerState, ConsumerStatus, RunState

_AWAITING_TICK = 0.01
_OFFER_AFTER = 0.2
_OFFER_AGAIN = 1.5
_MAX_OFFER_BYTES = 256 * 1024
_MIN_FREE_DISK = 256 * 1024
_HOLDING = (READY, LEASING, RUNNING, JUDGING, COMMITTING)
_WORKING = (RunState.RUNNING, RunState.PARTIAL)


def pass_time(state: State, now: float) -> None:
    """Handle and idle add up to the time since the handler first loaded; fetch and commit overlap them."""
    seconds, state.now = now - state.now, now
    phases, spent = state.phases, state.readings.spent
    if state.loads.first_loaded is not None:
        spent["handle" if phases[RUNNING] else "idle"] += seconds
    if state.backup is not None and state.backup.phase is RUNNING:
        spent["backup"] += seconds
    if phases[FETCHING]:
        spent["fetch"] += seconds
    if phases[COMMITTING]:
        spent["commit"] += seconds
    if phases[RUNNING] or phases[LEASING] or phases[READY] or phases[FETCHING] or phases[WAITING]:
        state.pace.busy_at = now
    if state.process and state.process.stage is not Stage.LOADING and state.run_state in _WORKING:
        _charge_slots(state, seconds)


def _charge_slots(state: State, seconds: float) -> None:
    phases, pace = state.phases, state.pace
    if state.run.by_rows and phases[RUNNING]:  # only the handler process knows what its calls wait for
        return
    if phases[FETCHING] and not phases[READY]:
        waiting_for = "fetch"
    else:
        waiting_for = (
            "commit" if pace.is_backed_up(len(phases[COMMITTING]) + len(phases[SETTLING])) else "queue"
        )
    state.readings.slot_time.advance(seconds, min(len(phases[RUNNING]) / pace.concurrency, 1), waiting_for)


def takes_work(state: State) -> bool:
    """Also while a handler that has loaded before is being replaced."""
    return (
        not state.obstacles
        and state.hand_back_at is None
        and state.run_state in _WORKING
        and state.loads.first_loaded is not None
        and (state.now >= state.standing.rest_until or state.trial is not None)
    )


def succeeded(state: State, attempt: Attempt, call: Call) -> None:
    pace = state.pace
    pace.changed_at = state.now
    if call.counts:
        add_counts(state.readings.counted, _new_counts(call))
    recent = call.seconds if pace.shard_seconds is None else pace.shard_seconds
    pace.shard_seconds = pacing.recent_seconds(recent, call.seconds, pace.batch)
    if not state.run.shares_process and not (state.process and state.process.queued):
        pace.batch = pacing.next_batch_size(pace.batch, pace.shard_seconds)
    # After a shard from the queue, the next delivery is probably on its way.
    state.due[LookForWork] = state.now + (0.05 if attempt.source == "queue" else 0)


def _new_counts(call: Call) -> Counts:
    return {name: amount - call.request.counts.get(name, 0) for name, amount in (call.counts or {}).items()}


def hear(state: State, event: events.Event) -> None:
    match event:
        case events.Tick():
            _tick(state, event)
        case events.Pulsed():
            _pulsed(state, event)
        case events.Found():
            state.answered(LookForWork, pacing.idle_poll_interval(state.now - state.pace.changed_at))
            put_first(state, event.attempt)
            if event.attempt and event.attempt.source == "backup":
                state.backup = event.attempt
        case events.GpuClaim():
            state.seat = event
            state.standing.suspects, state.standing.streak = list(event.suspects), len(event.suspects)
            state.hasten(SendBeat)
        case events.Inspected():
            state.answered(Inspect, 1 if event.staging else 0.25)
            state.readings.staging, state.readings.disk_free, error = event
            state.obstruct(Obstacle("disk", error, state.run.outage_patience))
        case events.Reviewed():
            state.answered(Review, 0.25 if len(state.standing.suspects) >= SUSPECT_STREAK else math.inf)
            if event.quarantine:
                state.standing.streak, state.standing.suspects, state.standing.rest_until = 0, [], 0
                _set_quarantine(state, event.quarantine)
            in_hand = [
                one for phase in (WAITING, FETCHING, READY, LEASING, RUNNING) for one in state.phases[phase]
            ]
            if not any(attempt.source == "probe" for attempt in in_hand):
                put_first(state, event.probe)
        case events.Obstacle():
            state.obstruct(event)
        case wire.Paused():
            paused(state, event)
        case events.RunChanged():
            state.hasten(SendBeat)
        case events.Stop():
            state.stops_at_a_checkpoint |= event.at_a_checkpoint
            _stop(state, event.grace)
        case events.Broke():
            is_no_news = state.stopping and isinstance(event.error, UnreachableError)
            _stop(state, 0, None if is_no_news else event.error)


def paused(state: State, pause: wire.Paused) -> None:
    state.readings.pause = (pause.reason, state.now + pause.seconds)
    state.tell(Say(pause.reason))
    state.hasten(SendBeat)


def _stop(state: State, grace: float, error: BaseException | None = None) -> None:
    state.stop(grace, error)
    state.hasten(SendBeat)
    state.hasten(Review)
    lifecycle.watch(state, -math.inf)


def put_first(state: State, attempt: Attempt | None) -> None:
    if attempt is not None:
        state.phases[WAITING][attempt] = None
        state.phases[WAITING].move_to_end(attempt, last=False)


def _set_quarantine(state: State, reason: str | None) -> None:
    state.standing.quarantine = reason
    state.obstruct(Obstacle(ConsumerState.QUARANTINED, HostError(reason) if reason else None, math.inf))


def _tick(state: State, tick: events.Tick) -> None:
    readings, loads, now = state.readings, state.loads, state.now
    readings.cards, readings.holding, readings.broker_trouble = tick.cards, tick.holding, tick.broker_trouble
    failures.note_lost_card(state)
    if loads.room and ((room_on(tick.cards) or 0) >= loads.room[0] or now >= loads.room[1]):
        loads.room = None
        state.obstruct(Obstacle("room", None))
    lifecycle.watch(state, tick.heard_until)

    # A wait runs out only once nothing is left that could still be committed.
    committing = bool(state.phases[COMMITTING]) and "commit" not in state.obstacles
    at_work = committing or any(not (one.call and one.call.saving) for one in state.phases[RUNNING])
    if tick.broker_trouble is None or state.begun:
        readings.broker_seen = now
    elif (
        isinstance(tick.broker_trouble, RefusedError)
        or now - readings.broker_seen > state.run.outage_patience
    ):
        _stop(state, 0, tick.broker_trouble)
    for (_, error, patience), since in () if at_work or state.stopping else list(state.obstacles.values()):
        if error and now - since > patience:
            _stop(state, 0, type(error)(f"{error.cause} The wait for that has run out.", error.fix))


def _pulsed(state: State, event: events.Pulsed) -> None:
    state.answered(SendBeat, pacing.heartbeat_interval(state.run.stale_after))
    if isinstance(pulse := event.pulse, LedgerError):
        state.obstruct(Obstacle("ledger", pulse, state.run.outage_patience))
        return
    state.obstruct(Obstacle("ledger", None))
    if state.seat is None and ClaimSeat not in state.asked:  # a claim lives only as long as a heartbeat
        state.ask(ClaimSeat())
    if event.seated and event.quarantine == state.standing.quarantine:
        state.standing.vetted = True
        _set_quarantine(state, pulse.quarantine)
    for shard, attempt in state.begun.items():
        if attempt.lease is None or attempt.lease.token > event.token:
            continue
        attempt.outranked = shard in pulse.outranked
        if attempt.phase is RUNNING and attempt.call:
            attempt.call.revoked = shard in pulse.revoked
        elif attempt.phase is JUDGING and (attempt.outranked or shard in pulse.revoked):
            state.end(attempt, Deferred(blame.DEFER_DELAY))
    if pulse.revoked:
        lifecycle.watch(state, -math.inf)
    state.run_state = pulse.state
    if pulse.state is None and state.loads.first_loaded:  # `run` publishes as soon as the handler has loaded
        state.answered(SendBeat, max((state.now - state.loads.first_loaded) / 10, _AWAITING_TICK))
    if pulse.state in ENDED and (state.hand_back_at is None or state.hand_back_at > state.now):
        _stop(state, 0)


def next_tick(state: State, last: float) -> float:
    """One to a heartbeat is enough while every slot is at work and nothing else waits on the clock."""
    soon, process, run = last + pacing.TICK, state.process, state.run
    if state.run_state is None and state.loads.first_loaded:  # the publish is about to come
        return min(soon, last + _AWAITING_TICK + (state.now - state.loads.first_loaded) / 10)
    if process is None or state.stopping or state.obstacles or process.queued or state.standing.streak:
        return soon
    if len(state.begun) != len(process.running) or state.has_free_slot:
        return soon
    late = last + pacing.slow_tick(run.stale_after, run.stall_timeout, run.shard_timeout)
    return max(min(state.due.get(SendBeat, 0), late + pacing.TICK), soon)  # a beat is due just after `late`


def keep_up(state: State) -> None:
    """Give the instructions that repeat, as each falls due."""
    standing, phases = state.standing, state.phases
    if state.is_due(SendBeat):
        state.ask(SendBeat(beat(state)))
    if state.is_due(Inspect) and (state.run_state in _WORKING or "disk" in state.obstacles):
        state.ask(Inspect(max(state.readings.largest_output, _MIN_FREE_DISK)))
    if (
        standing.process_cleared
        and state.is_due(Review)
        and standing.last
        and state.seat
        and not standing.quarantine
    ):
        tried = None if standing.done or state.stopping else dict(standing.tried)
        state.ask(Review(state.seat, standing.suspects, tried, standing.last))
    if (
        not (phases[WAITING] or phases[FETCHING] or phases[READY] or phases[LEASING])
        and state.is_due(LookForWork)
        and state.has_free_slot
        and takes_work(state)
        and state.process
        and state.process.stage is Stage.SERVING
    ):
        is_racing = state.backup is not None and state.backup.phase is RUNNING
        state.ask(
            LookForWork(
                state.run.races_stragglers and not standing.streak and not is_racing, set(state.begun)
            )
        )


def beat(state: State) -> Beat:
    """It states all that the consumer holds, so it also repairs a ledger that has lost something."""
    seat, standing, readings, now = state.seat, state.standing, state.readings, state.now
    calls = list(state.process.running.values()) if state.process else []
    held = [(one, one.lease) for one in state.begun.values() if one.lease and one.phase in _HOLDING]
    long = [
        (one, now - call.started) for one, call in calls if call.started and now - call.started > _OFFER_AFTER
    ]
    stragglers = []
    for attempt, age in long if state.run.races_stragglers else ():
        if attempt.lease and attempt.lease.number == 1 and now - attempt.offered > _OFFER_AGAIN:
            attempt.offered = now
            stragglers.append((attempt.shard.id, attempt.body, age))
    is_serving = state.process is not None and state.process.stage is Stage.SERVING
    return Beat(
        record=_record(state, calls),
        token=state.pace.token,
        in_hand=list(state.begun),
        running=[(one.shard.id, lease.token, one.shard.generation) for one, lease in held],
        waiting=_offers(state) if long or not is_serving else {},
        passed_over=[one.shard.id for one in state.phases[READY] if long and one.source == "spare"],
        stragglers=stragglers,
        claims=seat.claims if seat else (),
        places=seat.places if seat else (),
        quarantine=standing.quarantine,
        suspects=standing.suspects if seat else None,
        spent=readings.spent | {f"slot:{what}": n for what, n in readings.slot_time.seconds.items()},
        points=readings.trace.note(
            now, standing.done, readings.slot_time.seconds, readings.cards, is_last=state.stopping
        ),
    )


def _offers(state: State) -> dict[str, bytes]:
    """Shards that wait behind others, for idle consumers. Renewed, since a taker may have put one off."""
    offers, size = {}, 0
    waiting = [one for phase in (READY, FETCHING, WAITING) for one in state.phases[phase] if one.delivery]
    for attempt in sorted(waiting, key=lambda attempt: attempt.offered):
        if state.now - attempt.offered > _OFFER_AGAIN and size < _MAX_OFFER_BYTES:
            attempt.offered, offers[attempt.shard.id] = state.now, attempt.body
            size += len(attempt.body)
    return offers


def _record(state: State, calls: list[tuple[Attempt, Call]]) -> ConsumerStatus:
    spec, readings, standing = state.spec, state.readings, state.standing
    totals = dict(readings.counted)
    for _, call in calls:
        add_counts(totals, _new_counts(call))
    name, detail = _condition(state)
    oldest = calls[0][1] if calls else None
    return ConsumerStatus(
        id=spec.id,
        host=spec.host,
        pid=state.pid,
        pid_space=spec.pid_space,
        state=name,
        detail=detail,
        shard=oldest.request.id if oldest else None,
        shard_seconds=state.now - oldest.started if oldest and oldest.started else None,
        progress=oldest.progress if oldest else None,
        shards=[call.request.id for _, call in calls],
        shard_progress={call.request.id: call.progress for _, call in calls if call.progress is not None},
        gpus=list(readings.cards),
        rates=readings.rates.update(state.now, totals, bool(calls)),
        slot_shares=readings.slot_time.recent_shares(state.now),
        disk_free=readings.disk_free,
        load_seconds=state.loads.seconds,
        stale_after=state.run.stale_after,
        seat=state.seat.name if state.seat else None,
        slot=spec.slot,
        instance=spec.instance,
        done=standing.done,
        failed=standing.failed,
        streak=standing.streak,
        holding=max(readings.holding, sum(map(len, state.phases.values()))),
    )


def _condition(state: State) -> tuple[ConsumerState, str | None]:
    reasons = {
        who: one.error.cause for who, (one, _) in state.obstacles.items() if one.error and who != "ledger"
    }
    process, trouble = state.process, state.readings.broker_trouble
    if state.stopping:
        return ConsumerState.STOPPING, None
    reason, until = state.readings.pause
    if state.now < until and (state.run.by_rows or not state.phases[RUNNING]):
        return ConsumerState.WAITING, reason
    if state.phases[RUNNING]:
        return ConsumerState.BUSY, None
    for unfit in UNFIT_STATES:
        if unfit in reasons:
            return unfit, reasons[unfit]
    if reasons:
        return ConsumerState.WAITING, " ".join(dict.fromkeys(reasons.values()))
    if process is None or process.stage in (Stage.LOADING, Stage.ENDING):
        is_slow = process is not None and process.flagged
        return ConsumerState.LOADING, "Loading is slow; `shardfleet logs` has its stack." if is_slow else None
    if trouble is not None and state.run_state == RunState.RUNNING:
        return ConsumerState.WAITING, trouble.cause
    return ConsumerState.BUSY if state.begun else ConsumerState.IDLE, None
