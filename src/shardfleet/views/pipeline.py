"""A pipeline's status, from those of its steps. No I/O."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from shardfleet.spec.receipt import add_counts
from shardfleet.spec.run import Run
from shardfleet.spec.status import MAX_FAILURES_SHOWN, RunState, RunStatus, ShardTally

# A pipeline has the first of these that any of its steps has.
_STATES = (
    RunState.PAUSED,
    RunState.RUNNING,
    RunState.INCOMPLETE,
    RunState.BLOCKED,
    RunState.CANCELLED,
    RunState.FAILED,
    RunState.PARTIAL,
    RunState.COMPLETE_WITH_FAILURES,
    RunState.COMPLETE,
)


def as_one_status(run: Run, statuses: Sequence[RunStatus]) -> RunStatus:
    """Give it a status for each of the run's `served_runs`."""
    if not run.steps:
        return statuses[0]
    return status_of_steps(run.name, run.output_location, dict(zip(run.step_runs, statuses, strict=True)))


def status_of_steps(name: str, output: str, steps: Mapping[str, RunStatus]) -> RunStatus:
    state = _state_of(list(steps.values()))
    whole = RunStatus(name=name, output=output, state=state, steps=dict(steps))
    whole.run_id = next(iter(steps.values())).run_id
    whole.bottleneck = bottleneck_among(steps)
    shards: Counter[str] = Counter()
    retries: Counter[str] = Counter()
    for step_name, step in steps.items():
        shards.update(step.shards.model_dump())
        retries.update(step.retries)
        add_counts(whole.counts, step.counts)
        add_counts(whole.spent, step.spent)
        whole.consumers += step.consumers
        whole.events += step.events
        whole.failures += [
            one.model_copy(update={"shard": f"{step_name}/{one.shard}"}) for one in step.failures
        ]
        whole.restarts += step.restarts
        whole.dead_letters += step.dead_letters
        whole.backups += step.backups
        whole.backup_seconds += step.backup_seconds
    whole.shards = ShardTally(**shards)
    whole.retries = dict(retries)
    whole.events.sort(key=lambda event: event.at)
    del whole.failures[MAX_FAILURES_SHOWN:]
    reasons = (f"{one}: {step.reason}" for one, step in steps.items() if step.reason and step.state == state)
    whole.reason = next(reasons, None) if not whole.failures or state != RunState.FAILED else None
    whole.eta_seconds = _eta_of(whole)
    standings = [step.pool for step in steps.values() if step.pool]
    whole.pool = min(standings, key=lambda standing: standing.wait is None, default=None)
    return whole


def _state_of(steps: Sequence[RunStatus]) -> RunState:
    states = {step.state for step in steps}
    if states == {RunState.UNPUBLISHED}:
        return RunState.UNPUBLISHED
    if RunState.UNPUBLISHED in states:
        states.add(RunState.INCOMPLETE)
    return next(state for state in _STATES if state in states)


def bottleneck_among(steps: Mapping[str, RunStatus]) -> str | None:
    """The step that takes longest, on all the cards or the consumers that it could have."""
    unfinished = {name: step for name, step in steps.items() if not step.ended}
    seconds = {
        name: each * step.shards.total / step.seats
        for name, step in (unfinished or steps).items()
        if (each := step.seconds_a_shard)
    }
    return max(seconds, key=seconds.__getitem__, default=None)


def _eta_of(whole: RunStatus) -> float | None:
    """Steps on cards take turns with those, and each of the others has its own consumers."""
    if whole.state != RunState.RUNNING:
        return 0 if whole.state == RunState.COMPLETE else None
    on_cards = on_cores = 0.0
    for step in (step for step in whole.steps.values() if not step.ended):
        each = step.seconds_a_shard
        if each is None:
            return None
        seconds = each * (step.shards.total - step.shards.done - step.shards.failed) / step.seats
        if step.consumers and not any(consumer.gpus for consumer in step.consumers):
            on_cores = max(on_cores, seconds)
        else:
            on_cards += seconds
    return max(on_cards, on_cores)


def with_steps_together(statuses: Iterable[RunStatus]) -> list[RunStatus]:
    """The runs that the servers know, with the steps of each pipeline as one."""
    found: dict[str, RunStatus | None] = {}  # in their order; None stands for a pipeline
    steps: dict[str, list[RunStatus]] = defaultdict(list)  # by the pipeline's output
    for status in statuses:
        if status.step is None:
            found[status.run_id or ""] = status
        else:
            steps[posixpath.dirname(status.output)].append(status)
            found[posixpath.dirname(status.output)] = None
    return [status or _pipeline_of(key, steps[key]) for key, status in found.items()]


def _pipeline_of(output: str, statuses: Sequence[RunStatus]) -> RunStatus:
    """A step that was begun afresh has left its earlier run behind. The servers list the later one last."""
    steps = {status.step.name: status for status in statuses if status.step}
    in_order = dict(sorted(steps.items(), key=lambda item: item[1].step.position if item[1].step else 0))
    name, first = next(iter(in_order.items()))
    return status_of_steps(first.name.removesuffix(f"/{name}"), output, in_order)
