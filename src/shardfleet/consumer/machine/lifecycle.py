"""The handler process: when to load it, watch its calls, and replace it. Part of the pure state machine."""

import math
import signal
from collections.abc import Sequence

from shardfleet.consumer.machine import events, failures, pacing
from shardfleet.consumer.machine.attempt import COMMITTING, READY, Attempt, Call, Care, HandedBack
from shardfleet.consumer.machine.events import Obstacle
from shardfleet.consumer.machine.instructions import (
    Discard,
    DumpStack,
    KeepCheckpoint,
    Load,
    Say,
    Send,
    SendBeat,
    Unload,
)
from shardfleet.consumer.machine.load_faults import (
    LoadTrouble,
    ends_as,
    load_trouble,
    unfitness_in,
    worth_another_load,
)
from shardfleet.consumer.machine.state import Process, Stage, State
from shardfleet.handler import wire
from shardfleet.host.gpu.selection import is_shared
from shardfleet.host.machine import has_outgrown
from shardfleet.host.processes import ending_of
from shardfleet.spec import backoff
from shardfleet.spec.errors import Cause, StoppedError
from shardfleet.spec.failure import Fault, summary_of
from shardfleet.spec.gpu import Gpu
from shardfleet.spec.grace import close_patience
from shardfleet.spec.status import ConsumerState
from shardfleet.text.units import plural, show_duration, show_size

SLOW_LOAD = 600.0
UPSETS_UNTIL_LOWERED = 3
_CANCEL_PATIENCE = 1.0
_SHORT_LIFE = 60.0
_NO_LOADING = {ConsumerState.DOWN, ConsumerState.QUARANTINED, "room", "load"}


def tend(state: State) -> None:
    process = state.process
    unwanted = state.stopping or not _NO_LOADING.isdisjoint(state.obstacles)
    if process is None:
        if not unwanted and state.seat and state.standing.vetted and not failures.awaits_diagnosis(state):
            state.loads.count += 1
            state.process = Process(state.loads.count, state.now)
            state.tell(Load(state.loads.count, state.spec.variables | dict(state.seat.variables)))
    elif process.running or process.stage is Stage.ENDING:
        return
    elif process.abandoned:
        # A thread cannot be stopped, so it ends with the process, once the other calls are done.
        oldest = min(since for _, since in process.abandoned.values())
        if not process.cancellable or state.now - oldest > _CANCEL_PATIENCE:
            unload(state, process)
    elif unwanted or process.stage is Stage.DRAINING:
        in_good_order = process.stage is not Stage.LOADING and state.lost_card is None
        unload(state, process, close_patience(state.run.grace) if in_good_order else 0)


def unload(state: State, process: Process, patience: float = 0) -> None:
    process.stage = Stage.ENDING
    state.tell(Unload(patience))


def hear(
    state: State,
    event: events.CheckpointKept
    | events.Overdue
    | events.Outdated
    | events.Signalled
    | events.Died
    | events.Unloaded,
) -> None:
    if (process := state.process) is None:
        return
    match event:
        case events.Unloaded():
            _unloaded(state, process, event.cards)
        case events.Signalled():
            state.loads.signalled = event.process
            if event.process == process.number and process.stage is Stage.SERVING:
                process.stage = Stage.DRAINING
        case events.Outdated() if event.process == process.number and process.stage is Stage.SERVING:
            process.stage = Stage.DRAINING
        case events.Died() if event.process == process.number and process.stage is not Stage.ENDING:
            cause: Cause = "terminated" if event.code == -signal.SIGTERM else "crash"
            fault = Fault(cause=cause, error=f"The handler process {ending_of(event.code)}.", log=event.log)
            _lose(state, process, fault, killed=event.code is None or event.code < 0)
        case events.CheckpointKept() if event.call in process.running:
            _checkpoint_kept(state, process, *process.running[event.call])
        case events.Overdue() if event.call in process.running:
            _overdue(state, process, *process.running[event.call], event.fault)


# Loading


def reported(
    state: State, process: Process, report: wire.Loaded | wire.LoadFailed | wire.SidecarDied
) -> None:
    match report:
        case wire.Loaded():
            process.cancellable = report.cancellable
            process.stage = Stage.DRAINING if state.loads.signalled == process.number else Stage.SERVING
            process.since = state.pace.changed_at = state.now
            state.loads.seconds = report.seconds
            state.loads.first_loaded = state.loads.first_loaded or state.now
            state.hasten(SendBeat)
        case wire.LoadFailed():
            state.loads.failure = (report, False)
            unload(state, process)
        case wire.SidecarDied():
            _lose(state, process, Fault(cause="sidecar", error=report.reason), killed=True)


def _unloaded(state: State, process: Process, cards: Sequence[Gpu]) -> None:
    loads, state.process, state.readings.cards = state.loads, None, cards
    state.unconfirmed.process_ended()
    for request, _ in process.abandoned.values():
        state.tell(Discard(request))
    if loads.failure is None:
        loads.failures, loads.failing_since = 0, None
        return
    (failure, killed), loads.failure = loads.failure, None
    if state.stopping or failures.note_lost_card(state):
        return
    shared = is_shared(cards)
    trouble = load_trouble(failure, killed=killed, card_shared=shared)
    loads.failures += 1
    loads.failing_since = loads.failing_since or state.now
    if not worth_another_load(state.run, trouble, loads.failures, state.now - loads.failing_since, shared):
        state.stop(0, ends_as(trouble, failure))
        return
    delay = backoff.delay(loads.failures - 1, 1, 60) * state.random.uniform(0.5, 1)
    loads.not_before = state.now + delay
    summary = summary_of(failure.cause.partition(":\n")[2] or failure.cause)
    reason = f"Loading the handler failed, and will be tried again: {summary}"
    state.obstruct(Obstacle("load", StoppedError(reason), math.inf))
    if trouble is LoadTrouble.MEMORY and shared:
        failures.wait_for_room(state, cards)


def _watch_load(state: State, process: Process) -> None:
    seconds, limit = state.now - process.since, state.run.load_timeout
    if limit is not None and seconds > limit:
        state.tell(DumpStack())
        cause = f"The handler was still loading after load_timeout ({show_duration(limit)})."
        state.loads.failure = (
            wire.LoadFailed(cause, "Its stack is in the log. Mend it, or allow it longer.", True),
            False,
        )
        unload(state, process)
    elif limit is None and seconds > SLOW_LOAD and not process.flagged:
        process.flagged = True
        state.tell(
            Say(
                f"The handler has been loading for {show_duration(seconds)}. Its stack is in the log.",
                "slow_load",
            )
        )
        state.tell(DumpStack())


def mind_memory(state: State, memory: int) -> None:
    if (process := state.process) and process.stage is Stage.SERVING:
        process.baseline_memory = process.baseline_memory or memory
        if has_outgrown(memory, process.baseline_memory, state.run.max_memory, state.spec.memory_share):
            state.tell(Say(f"Replacing the handler process, which has grown to {show_size(memory)}."))
            process.stage = Stage.DRAINING


# Calls that do not end by themselves


def watch(state: State, heard_until: float) -> None:
    """Times are compared with `heard_until`, so that a pause of our own is not held against the handler."""
    if "load" in state.obstacles and state.now >= state.loads.not_before:
        state.obstruct(Obstacle("load", None))
    for attempt in list(state.phases[READY]):
        if attempt.lease and attempt.care is Care.NONE and state.now - attempt.since > pacing.BATCH_DEADLINE:
            state.end(attempt, HandedBack())  # a shard that waits holds no lease
    if (process := state.process) is None or process.stage is Stage.ENDING:
        return
    if process.stage is Stage.LOADING:
        _watch_load(state, process)
    if process.running and (card := state.lost_card):
        _lose(state, process, Fault(cause="gpu_lost", error=f"GPU {card.index} ({card.uuid}) was lost."))
    if heard_until > process.deadline:
        end_batch(state, process)
    for attempt, call in [] if process.queued else list(process.running.values()):
        if state.hand_back_at is not None and state.now >= state.hand_back_at:
            _abandon(state, process, call)
            state.end(attempt, failures.STOPPED)
        elif call.revoked:
            _abandon(state, process, call)
            state.end(
                attempt, HandedBack(Fault(cause="handed_back", error="The shard was settled elsewhere."))
            )
        elif not call.overdue and not call.saving and (fault := _lateness(state, call, heard_until)):
            call.overdue = True
            state.tell(DumpStack(call.request.call, fault))


def _lateness(state: State, call: Call, now: float) -> Fault | None:
    run = state.run
    if run.shard_timeout is not None and now - (call.started or now) > run.shard_timeout:
        error = f"Timed out: still running after shard_timeout ({show_duration(run.shard_timeout)})."
        return Fault(cause="timeout", error=error)
    if now - (call.progressed_at or now) > run.stall_timeout:
        error = f"Stalled: no progress for stall_timeout ({show_duration(run.stall_timeout)})."
        return Fault(cause="stall", error=error)
    return None


def _overdue(state: State, process: Process, attempt: Attempt, call: Call, fault: Fault) -> None:
    # If the whole process has gone quiet, any of its calls may be what holds up the rest.
    late_since = (call.started if fault.cause == "timeout" else call.progressed_at) or state.now
    in_doubt = (
        len(process.running) + len(process.abandoned) > 1 and process.heard_at < (late_since + state.now) / 2
    )
    _abandon(state, process, call)
    if in_doubt:
        state.again(attempt, Care.ALONE)
    else:
        failures.open_case(state, attempt, fault)


def _checkpoint_kept(state: State, process: Process, attempt: Attempt, call: Call) -> None:
    call.saving -= 1
    call.progressed_at = call.progressed_at and state.now
    if state.stops_at_a_checkpoint and not call.saving:
        _abandon(state, process, call)
        state.end(attempt, failures.STOPPED)
        drop_read_ahead(state, process)


def drop_read_ahead(state: State, process: Process) -> None:
    """A consumer that is to give way does not go on to the shards of rows that it has begun to read.

    Their first calls may be under way, so where calls are paid for, each is left to reach a checkpoint.
    """
    if state.stops_at_a_checkpoint and state.run.by_rows and not state.run.is_paid:
        for attempt, call in list(process.running.values()):
            _abandon(state, process, call)
            state.end(attempt, failures.STOPPED)


def _abandon(state: State, process: Process, call: Call) -> None:
    del process.running[call.request.call]
    end_batch(state, process)
    process.abandoned[call.request.call] = (call.request, state.now)
    if process.cancellable:
        state.tell(Send(wire.Cancel(call.request.call)))


def reported_by_stray(state: State, process: Process, report: wire.Report) -> None:
    if isinstance(report, wire.SaveCheckpoint):  # it waits for an answer
        state.tell(KeepCheckpoint(report, None, 0, process.number, "", False, False))
    elif isinstance(report, wire.Done | wire.Raised) and report.call in process.abandoned:
        state.tell(Discard(process.abandoned.pop(report.call)[0]))


def end_batch(state: State, process: Process) -> None:
    """What has finished goes to its commit, and what has not started is ready again."""
    for attempt in process.finished:
        state.move(attempt, COMMITTING)
    process.finished = []
    while process.queued:
        state.again(process.queued.pop()[0])


# Failures


def failed(state: State, process: Process, attempt: Attempt, fault: Fault) -> None:
    call = attempt.call
    assert call is not None
    if error := unfitness_in(fault, has_succeeded=state.standing.done > 0 or bool(process.finished)):
        end_batch(state, process)
        state.stop(0, error)
        watch(state, -math.inf)  # which hands every shard back, with its attempts intact
        return
    if fault.cause in ("gpu_error", "sidecar"):  # every later call would fail too
        _lose(state, process, fault)
        return
    del process.running[call.request.call]
    end_batch(state, process)
    if fault.cause == "handed_back":  # the process was started without the model, and needs it after all
        process.stage = Stage.DRAINING
        state.tell(Discard(call.request))
        state.again(attempt)
        return
    if fault.cause == "oom" and call.crowded:
        state.tell(Discard(call.request))
        _try_each_alone(state, [attempt], fault)
        return
    failures.open_case(state, attempt, fault)
    if fault.cause == "oom" and state.readings.cards and not process.running:
        unload(state, process)  # with our process gone, whatever still fills the card is a neighbour's


def _lose(state: State, process: Process, fault: Fault, *, killed: bool = False) -> None:
    """The process is dead, or as good as."""
    if process.stage is Stage.LOADING or (not process.used and state.now - process.since < _SHORT_LIFE):
        advice = "`shardfleet try` runs it in the foreground."
        state.loads.failure = (
            wire.LoadFailed(f"While loading: {fault.error}", advice, False, fault.log),
            killed,
        )
    end_batch(state, process)
    unload(state, process)
    running, process.running = list(process.running.values()), {}
    excused = fault.cause in failures.EXCUSED or state.loads.signalled == process.number
    if len(running) + len(process.abandoned) > 1 and not excused:
        process.abandoned |= {call.request.call: (call.request, state.now) for _, call in running}
        _try_each_alone(state, [attempt for attempt, _ in running], fault)
        return
    for attempt, _ in running:
        failures.open_case(state, attempt, fault)


def _try_each_alone(state: State, attempts: Sequence[Attempt], fault: Fault) -> None:
    pace = state.pace
    pace.upsets += all(attempt.care is Care.NONE for attempt in state.phases[READY])  # once for each crowd
    pace.calm = 0
    for attempt in reversed(attempts):
        state.again(attempt, Care.ALONE)
    state.tell(Say(f"Trying {plural(len(attempts), 'shard')} again alone (not charged): {fault.summary}"))
    if pace.upsets >= UPSETS_UNTIL_LOWERED and pace.concurrency > 1:
        pace.upsets, pace.concurrency = 0, pace.concurrency // 2
        text = (
            f"Lowered concurrency to {pace.concurrency}: the handler keeps failing with several shards at once, "
            f"and with none alone. {fault.summary}"
        )
        state.tell(Say(text, "concurrency"))
