"""How many of a run's shards have ended in each way, and the state that this amounts to."""

from dataclasses import dataclass, field, replace

from shardfleet.output.records import Records, StopRecord, key_of
from shardfleet.spec.status import RunState
from shardfleet.text.units import plural


@dataclass
class Tally:
    total: int = 0
    done: int = 0
    failed: int = 0
    held: int = 0
    awaited: int = 0  # the step before has not made their inputs
    source_state: RunState = RunState.COMPLETE  # of that step, if there is one
    published: int = 0
    is_trial: bool = False  # a shard has been cut short by --head
    allowed: int | None = None  # failures, by `max_failed`
    state: RunState = RunState.RUNNING

    @property
    def is_over_the_limit(self) -> bool:
        return self.allowed is not None and self.failed > self.allowed


def state_of(tally: Tally, stop: StopRecord | None) -> RunState:
    if tally.source_state == RunState.COMPLETE and not tally.awaited:
        return _own_state(tally, stop)
    if stop is not None:
        return stop.state
    own = _own_state(replace(tally, total=tally.total - tally.awaited), None)
    if own == RunState.RUNNING or tally.is_over_the_limit:
        return own
    if tally.source_state in (RunState.RUNNING, RunState.PARTIAL):
        return tally.source_state
    if tally.source_state == RunState.COMPLETE_WITH_FAILURES:
        return tally.source_state if own == RunState.COMPLETE else own
    return RunState.FAILED  # whatever stopped its source, it cannot be whole


def _own_state(tally: Tally, stop: StopRecord | None) -> RunState:
    is_settled = tally.done + tally.failed == tally.total
    is_objected_to = stop is not None and stop.state == RunState.FAILED
    if tally.done == tally.total and not is_objected_to:
        return RunState.PARTIAL if tally.is_trial else RunState.COMPLETE
    if stop is not None and stop.state != RunState.PAUSED:
        return stop.state
    if tally.is_over_the_limit or (is_settled and tally.allowed is None):
        return RunState.FAILED
    if is_settled:
        return RunState.PARTIAL if tally.is_trial else RunState.COMPLETE_WITH_FAILURES
    if stop is not None:
        return RunState.PAUSED
    return RunState.PARTIAL if tally.done + tally.failed + tally.held == tally.total else RunState.RUNNING


def reason_for(tally: Tally, stop: StopRecord | None) -> str | None:
    if tally.state == RunState.FAILED and tally.is_over_the_limit:
        return f"More shards have failed than the {tally.allowed:,} that `max_failed` allows, so the run has stopped."
    if tally.state == RunState.FAILED and stop is None and tally.source_state != RunState.COMPLETE:
        held = f", which holds back {plural(tally.awaited, 'shard')} here" if tally.awaited else ""
        return f"The step before has ended as {tally.source_state}{held}."
    return stop.reason if stop and stop.state == tally.state else None


@dataclass
class StoredTally(Tally):
    outputs: set[str] = field(default_factory=set)
    failure_keys: list[str] = field(default_factory=list)


def stored_tally(records: Records) -> StoredTally:
    """From the output alone."""
    record = records.require_run()
    naming = record.naming
    released = records.released()
    listed = records.outputs()
    failure_keys = records.failure_keys()
    tally = StoredTally(source_state=record.state_of_source)
    for shard in records.shards():
        tally.total += 1
        tally.is_trial |= record.survey is not None and shard.head is not None
        name = shard.output_name(naming)
        if name in listed:
            listed.remove(name)
            tally.outputs.add(name)
        elif shard.is_awaited:
            tally.awaited += 1
        elif failure_keys and key_of(shard.id) in failure_keys:
            tally.failure_keys.append(key_of(shard.id))
        elif released is not None and shard.id not in released:
            tally.held += 1
    tally.done = len(tally.outputs)
    tally.failed = len(tally.failure_keys)
    tally.allowed = record.allowed_failures(tally.total)
    tally.state = state_of(tally, records.stop())
    return tally
