"""The consumer's state machine. Read down, it is one shard's way from delivery to ack.

`step` is pure: it reads no clock and does no I/O. What it leaves to others: `judging` rules on failures, `hosting`
loads and replaces the handler process, and `presence` keeps the heartbeat and the seat.
"""

from collections.abc import Iterable, Sequence
from itertools import islice, takewhile

from shardfleet.consumer.machine import events, failures, lifecycle, pacing, presence
from shardfleet.consumer.machine.attempt import (
    COMMITTING,
    FETCHING,
    LEASING,
    READY,
    RUNNING,
    SETTLING,
    WAITING,
    AlreadyDone,
    Attempt,
    Call,
    Care,
    Committed,
    Deferred,
    Failed,
    HandedBack,
    Inputs,
    Outcome,
    Rejected,
)
from shardfleet.consumer.machine.blame import DEFER_DELAY
from shardfleet.consumer.machine.instructions import (
    Begin,
    Commit,
    Discard,
    Exit,
    Fetch,
    Instruction,
    KeepCheckpoint,
    Send,
    Settle,
    Settlement,
    Subscribe,
)
from shardfleet.consumer.machine.state import Process, Stage, State
from shardfleet.handler import wire
from shardfleet.queue.ledger.run_ledger import Finished
from shardfleet.spec.failure import Failure, Fault

COMMIT_PATIENCE = 5.0  # past the grace period, for outputs that are finished
_LOCAL_CHUNK = 512
_TWIN = Deferred(DEFER_DELAY)  # a second message for a shard that we have begun comes round again later


def step(state: State, event: events.Event, now: float) -> list[Instruction]:
    presence.pass_time(state, now)
    match event:
        case events.Arrived():
            _arrived(state, event)
        case events.Fetched():
            _fetched(state, event)
        case events.Leased():
            _leased(state, event)
        case events.Heard():
            _heard(state, event)
        case events.Stored():
            _stored(state, event)
        case events.Settled():
            _settled(state, event)
        case events.Diagnosed():
            failures.diagnosed(state, event)
        case (
            events.CheckpointKept()
            | events.Overdue()
            | events.Outdated()
            | events.Signalled()
            | events.Died()
            | events.Unloaded()
        ):
            lifecycle.hear(state, event)
        case _:
            presence.hear(state, event)
    _advance(state)
    instructions, state.instructions = state.instructions, []
    return instructions


def _advance(state: State) -> None:
    """Whatever the event was, do all that can now be done."""
    failures.weigh(state)
    lifecycle.tend(state)
    if presence.takes_work(state):
        presence.put_first(state, state.first)
        state.first = None
        _fetch(state)
        _begin(state)
    else:
        _hand_back(state)
    _commit(state)
    if state.endings:
        state.tell(Settle([_settlement(state, *ending) for ending in state.endings]))
        state.endings = []
    presence.keep_up(state)
    if state.hand_back_at is None or state.process is not None:
        return
    if not any(state.phases.values()) or state.now > state.hand_back_at + COMMIT_PATIENCE:
        state.tell(Exit(state.error))


# WAITING: delivered, with no lease. Idle consumers may take it meanwhile.


def _arrived(state: State, event: events.Arrived) -> None:
    for attempt in (*event.attempts, *(attempt for attempt, _ in event.invalid)):
        state.phases[WAITING][attempt] = None
    for attempt, reason in event.invalid:
        state.end(attempt, Rejected(reason))


def _hand_back(state: State) -> None:
    """Give up all that has not started."""
    if state.pace.window:
        state.pace.window = 0
        state.tell(Subscribe(0))
    for phase in (READY, FETCHING, WAITING):
        for attempt in list(state.phases[phase]):
            state.end(attempt, HandedBack())


# FETCHING: is it done already? If not, get its inputs, while the handler works on an earlier shard.


def _fetch(state: State) -> None:
    pace = state.pace
    if (window := pacing.window(pace.batch, pace.concurrency + pace.overlap, pace.downloads)) != pace.window:
        pace.window = window
        state.tell(Subscribe(window))
    if not state.phases[WAITING] or Fetch in state.asked:
        return
    ahead = max(pace.batch, pace.concurrency) - len(state.phases[READY]) if pace.downloads else _LOCAL_CHUNK
    attempts = []
    for attempt in list(islice(state.phases[WAITING], max(ahead, 0))):
        if attempt.shard.id in state.begun:
            state.end(attempt, _TWIN)
        else:
            state.move(attempt, FETCHING)
            attempts.append(attempt)
    if attempts:
        assert state.seat is not None
        state.ask(Fetch(attempts, state.seat.name, state.standing.suspects))


def _fetched(state: State, event: events.Fetched) -> None:
    state.answered(Fetch)
    for attempt, result in event.results:
        if attempt.phase is not FETCHING:  # it was handed back meanwhile
            state.tell(Discard(folder=attempt.folder))
        elif isinstance(result, Inputs):
            attempt.inputs = result
            state.pace.downloads |= result.copied
            state.move(attempt, READY)
            if attempt.care is not Care.NONE:
                state.phases[READY].move_to_end(attempt, last=False)
        else:
            state.end(attempt, result)


# READY, then LEASING: once the process has room, ask the ledger for the lease.


def _begin(state: State) -> None:
    process, ready, pace = state.process, state.phases[READY], state.pace
    if not ready or process is None or Begin in state.asked or not (room := _room(state, process)):
        return
    backlog = len(state.phases[COMMITTING]) + len(state.phases[SETTLING])
    if pace.is_backed_up(backlog) or state.now < pace.lease_after:
        return
    if state.readings.staging is None or failures.awaits_diagnosis(state):
        return
    neediest = max(ready, key=lambda attempt: attempt.care)
    if neediest.care is Care.NONE:
        chosen: Iterable[Attempt] = islice(ready, room)
    elif _suits(state, process, neediest):
        chosen = [neediest]
    else:
        if neediest.care is Care.AFRESH and process.used:
            process.stage = Stage.DRAINING
            lifecycle.tend(state)
        return
    attempts = []
    for attempt in list(chosen):
        if state.begun.setdefault(attempt.shard.id, attempt) is attempt:
            state.move(attempt, LEASING)
            attempts.append(attempt)
        else:
            state.end(attempt, _TWIN)
    if attempts:
        assert state.seat is not None
        pace.token += 1
        staging, seat, suspects = state.readings.staging, state.seat.name, state.standing.suspects
        state.ask(Begin(attempts, pace.token, process.number, staging, seat, suspects))


def _room(state: State, process: Process) -> int:
    """How many shards the process can be given now. One slot takes a batch of very short ones."""
    if process.stage is not Stage.SERVING or process.abandoned:
        return 0
    if not process.running:
        return max(state.pace.batch, state.pace.concurrency)
    oldest, _ = next(iter(process.running.values()))
    return max(state.pace.concurrency - process.slots_taken, 0) if oldest.care is Care.NONE else 0


def _suits(state: State, process: Process, attempt: Attempt) -> bool:
    """One that may take the whole consumer down must not take finished outputs with it either."""
    is_empty = not process.running and not state.phases[COMMITTING]
    return is_empty and not (attempt.care is Care.AFRESH and process.used)


def _leased(state: State, event: events.Leased) -> None:
    state.answered(Begin)
    granted: list[tuple[Attempt, wire.CallRequest]] = []
    for attempt, lease, result in event.results:
        attempt.lease = lease or attempt.lease
        if result is None:
            state.pace.lease_after = state.now + 0.1
            state.again(attempt)
        elif not isinstance(result, wire.CallRequest):
            state.end(attempt, result)
        elif attempt.inputs.fault:
            failures.open_case(state, attempt, attempt.inputs.fault, called=False)
        else:
            attempt.care = max(attempt.care, failures.care_for(state, attempt))
            granted.append((attempt, result))

    process, starting = state.process, []
    if process and process.number == event.process and presence.takes_work(state):
        starting = list(takewhile(lambda one: one[0].care is Care.NONE, granted[: _room(state, process)]))
        if granted and not starting and _room(state, process) and _suits(state, process, granted[0][0]):
            starting = granted[:1]
        _start(state, process, starting, event.code_hash)
    for attempt, _ in reversed(granted[len(starting) :]):
        state.again(attempt)


# RUNNING: in the handler process. `hosting` watches it there, for timeouts, lost races and deaths.


def _start(
    state: State, process: Process, starting: Sequence[tuple[Attempt, wire.CallRequest]], code_hash: str
) -> None:
    for attempt, request in starting:
        state.move(attempt, RUNNING)
        attempt.call = Call(request, process.number, code_hash, checkpointed=request.checkpoint is not None)
        process.queued.append((attempt, attempt.call))
        if state.pace.concurrency > 1:
            state.tell(Send(wire.Start([request], 0)))
            _run_next(state, process)
    if starting and state.pace.concurrency == 1:
        process.deadline = state.now + pacing.BATCH_DEADLINE
        state.tell(Send(wire.Start([request for _, request in starting], process.deadline)))
        _run_next(state, process)


def _run_next(state: State, process: Process) -> None:
    attempt, call = process.queued.popleft()
    call.started, call.fresh, call.crowded = state.now, not process.used, bool(process.running)
    for _, other in islice(process.running.values(), 1):  # any others have had company already
        other.fresh, other.crowded = False, True
    process.running[call.request.call] = (attempt, call)
    process.used = True


def _heard(state: State, event: events.Heard) -> None:
    for report in event.reports:
        process = state.process
        if process is None or process.number != event.process or process.stage is Stage.ENDING:
            return
        process.heard_at = state.now
        if isinstance(report, (wire.Loaded, wire.LoadFailed, wire.SidecarDied)):
            lifecycle.reported(state, process, report)
        elif isinstance(report, wire.Spent):
            state.readings.slot_time.add(report.seconds)
        elif isinstance(report, wire.Paused):
            presence.paused(state, report)
        elif report.call in process.running:
            _reported(state, process, report, *process.running[report.call])
        else:
            lifecycle.reported_by_stray(state, process, report)
    if event.memory is not None:
        lifecycle.mind_memory(state, event.memory)


def _reported(state: State, process: Process, report: wire.Report, attempt: Attempt, call: Call) -> None:
    match report:
        case wire.Done():
            call.seconds, call.counts, call.log = report.seconds, report.counts, report.log
            call.report = report.report
            call.output = call.request.output + (wire.SEALED if report.sealed else "")
            del process.running[report.call]
            process.finished.append(attempt)
            failures.succeeded(state, attempt, call)
            presence.succeeded(state, attempt, call)
            if process.queued:
                _run_next(state, process)
            else:
                lifecycle.end_batch(state, process)
            lifecycle.drop_read_ahead(state, process)
        case wire.Raised():
            lifecycle.failed(
                state, process, attempt, Fault(cause=report.cause, error=report.error, log=report.log)
            )
        case wire.Skipped():
            process.queued.appendleft(process.running.pop(report.call))
            lifecycle.end_batch(state, process)
        case wire.MadeWay():
            call.made_way = True
            state.pace.overlap = max(state.pace.overlap, len(process.running))
        case wire.Progressed():
            call.progress, call.progressed_at = report.fraction, state.now
        case wire.Counted():
            call.counts = report.counts
        case wire.SaveCheckpoint():
            assert attempt.lease is not None
            call.checkpointed, call.saving = True, call.saving + 1
            holder, ask_ledger = not attempt.outranked, "ledger" not in state.obstacles
            state.tell(
                KeepCheckpoint(
                    report,
                    attempt.shard,
                    attempt.lease.token,
                    call.process,
                    call.code_hash,
                    holder,
                    ask_ledger,
                )
            )


# JUDGING, if it gave no output: see `judging`. It ends as Failed or HandedBack, or is READY again.
# COMMITTING: all that has finished since the last commit began is made durable together.


def _commit(state: State) -> None:
    if state.phases[COMMITTING] and Commit not in state.asked:
        calls = [(one, one.call) for one in islice(state.phases[COMMITTING], _LOCAL_CHUNK) if one.call]
        gpu = state.seat.name if state.seat and state.spec.gpus_each else None
        models = dict.fromkeys(card.name for card in state.readings.cards if card.name)
        state.ask(Commit(calls, gpu, ", ".join(models) or None))


def _stored(state: State, event: events.Stored) -> None:
    state.answered(Commit)
    state.readings.largest_output = max(state.readings.largest_output, event.largest)
    for attempt, outcome in event.results:
        state.end(attempt, outcome)


# SETTLING: `edges.settling.settle` carries this out. Unless it says otherwise, the lease is released and the
# delivery is acked.


def _settlement(state: State, attempt: Attempt, outcome: Outcome) -> Settlement:
    shard = attempt.shard
    match outcome:
        case Committed(call):
            return Settlement(
                attempt,
                outcome,
                Finished(shard.id, shard.generation, call.counts, call.seconds, shard.size, call.log),
            )
        case AlreadyDone(found):
            return Settlement(attempt, outcome, Finished(shard.id, shard.generation) if found else None)
        case HandedBack(fault=None):
            return Settlement(attempt, outcome, give_back=True)
        case Failed(fault, retry_in=None):
            failure = Failure(
                shard=shard.id, attempts=outcome.attempts, consumer=state.spec.id, **fault.model_dump()
            )
            reason = f"{fault.cause}: {fault.log[-2000:]}{fault.error}"
            return Settlement(attempt, outcome, failure=failure, dead_letter=reason)
        case Deferred() | HandedBack() | Failed():
            return Settlement(attempt, outcome, retry_in=outcome.retry_in)
        case Rejected(reason):
            return Settlement(attempt, outcome, dead_letter=reason)


def _settled(state: State, event: events.Settled) -> None:
    for attempt in event.attempts:
        del state.phases[SETTLING][attempt]
        if state.begun.get(attempt.shard.id) is attempt:
            del state.begun[attempt.shard.id]
        if attempt.case is not None:
            failures.settled(state)
