"""A run's status in words, for the terminal, the page, notebooks and notifications alike."""

from collections import Counter
from collections.abc import Iterator, Mapping

from shardfleet.spec.errors import BLOCKS_THE_RUN
from shardfleet.spec.gpu import Gpu
from shardfleet.spec.status import MOST_NAMED, Caveats, ConsumerState, RunState, RunStatus
from shardfleet.text.display import one_line, printable, some_of
from shardfleet.text.units import plural, show_amount, show_duration, show_size

_FAILURES_IN_BRIEF = 5
_LEAST_MEASURED = 1.0  # seconds, before the busy share is shown
COMMAND = "  shardfleet "  # begins a remark that is there to be pasted
_NEXT_STEPS: dict[str, tuple[str, str]] = {
    RunState.FAILED: (
        "Mend the cause. Then, to try the failed shards again",
        "run RUN --retry-failed",
    ),
    RunState.COMPLETE_WITH_FAILURES: (
        "The failed shards are within `max_failed`. They have no output, so there is no _SUCCESS. To try them again",
        "run RUN --retry-failed",
    ),
    RunState.BLOCKED: ("Mend the cause and run again; no shard has lost an attempt", "run RUN"),
    RunState.CANCELLED: ("To reopen it", "resume RUN"),
    RunState.PAUSED: ("To let it go on", "resume RUN"),
    RunState.PARTIAL: ("For the rest, run or publish with no --limit or --head", "run RUN"),
    RunState.INCOMPLETE: ("Nothing is working on it. To resume it, publish or run it", "run RUN"),
    RunState.UNPUBLISHED: ("To start it, publish or run it", "run RUN"),
}
WAITS = {
    "prepare": (
        '`prepare` is the slow part. Raise `workers` in [rows] if cores are free, set pool = "processes" '
        "if it is pure Python, or give the consumer more cores."
    ),
    "fetch": (
        "Reading the inputs is the slow part. Keep them nearer; for rows, read fewer `columns`, "
        "or raise `parallel` and `per_host` in [fetch]."
    ),
    "commit": "Writing the results is the slow part. Make batches or shards larger, or use a faster output.",
    "queue": "It had too little to do. Make more and smaller shards, or lower `consumers` or `concurrency`.",
    "quota": "Calls wait for [quota], or for a server that asks them to. More consumers would not help.",
}


def _is_fed(status: RunStatus) -> bool:
    """Whether it, or one of its steps, waits for a step that is at work."""
    return any(one.is_list_open for one in (status, *status.steps.values()))


def tally_line(status: RunStatus) -> str:
    shards = status.shards
    others = {
        "running": shards.running,
        "queued": shards.queued,
        "to come" if _is_fed(status) else "held back": shards.held,
        "failed": shards.failed,
    }
    parts = [f"{shards.done:,}/{shards.total:,} shards done"]
    parts += [f"{count:,} {state}" for state, count in others.items() if count]
    return ", ".join(parts)


def pace_unit(per_second: float) -> tuple[str, int]:
    """The shortest unit of time in which at least one shard is done, and its seconds."""
    for unit, seconds in (("s", 1), ("min", 60)):
        if per_second * seconds >= 1:
            return unit, seconds
    return "h", 3600


def pace_text(per_second: float) -> str:
    unit, seconds = pace_unit(per_second)
    return f"{show_amount(round(per_second * seconds, 1))} shards/{unit}"


def pace_line(status: RunStatus) -> str:
    if status.pool and status.pool.why and not status.live_consumers:
        return f"waiting: {status.pool.why}"
    parts = [pace_text(status.shards_per_second)] if status.shards_per_second else []
    parts += rate_texts(status.rates)[:3]
    if status.steps and status.bottleneck:
        parts.append(f"bottleneck: {status.bottleneck}")
    if status.eta_seconds and not status.is_list_open:
        parts.append(f"ETA {show_duration(max(status.eta_seconds, 1))}")
    return ", ".join(parts) or _why_still(status)


def _why_still(status: RunStatus) -> str:
    if status.state != RunState.RUNNING:
        return status.state
    if status.step and not status.consumers and (status.lent or not status.shards.queued):
        return "waiting for its turn" if status.shards.queued else "waiting for the step before"
    states = Counter(consumer.state for consumer in status.consumers)
    details = [consumer.detail for consumer in status.consumers if consumer.detail]
    if details and not states[ConsumerState.BUSY]:
        return one_line(details[0])
    return ", ".join(f"{count} {state}" for state, count in states.items()) or "no consumers"


def rate_texts(rates: Mapping[str, float]) -> list[str]:
    texts = []
    for name in sorted(rates, key=lambda name: (name == "rows_failed", name)):
        rate = rates[name]
        if rate and name.endswith("_seconds"):
            texts.append(f"{rate:,.1f}x real time ({one_line(name)})")
        elif rate:
            texts.append(f"{show_amount(round(rate, 1))} {one_line(name)}/s")
    return texts


def gpu_line(gpu: Gpu, *, in_full: bool = False) -> str:
    parts = [f"GPU {gpu.index} {one_line(gpu.name or '')}".rstrip()]
    if not gpu.up:
        parts.append("LOST")
    if gpu.utilization is not None:
        parts.append(f"{gpu.utilization:.0%} busy")
    if gpu.memory_used is not None and gpu.memory_total is not None:
        parts.append(f"{show_size(gpu.memory_used)} of {show_size(gpu.memory_total)}")
    if gpu.temperature is not None:
        parts.append(f"{gpu.temperature:.0f} C")
    if gpu.power is not None:
        parts.append(f"{gpu.power:.0f} W")
    if gpu.throttled:
        parts.append("throttled")
    if gpu.ecc_errors:
        parts.append(plural(gpu.ecc_errors, "ECC error"))
    if in_full:
        details = {"driver ": gpu.driver, "compute capability ": gpu.compute_capability, "": gpu.uuid}
        parts += [label + value for label, value in details.items() if value]
    return ", ".join(parts)


def remarks(status: RunStatus) -> Iterator[str]:
    """What the tally leaves unsaid, and what to do next."""
    for name, step in status.steps.items():
        for line in _remarks_on_the_output(step):
            yield line if line.startswith(COMMAND) else f"{name}: {line}"
    if former := status.caveats.former_steps:
        yield f"The output still has the folders of steps that are gone: {some_of(former)}. Nothing updates them."
    if not status.steps:
        yield from _remarks_on_the_output(status)
    if status.state in _NEXT_STEPS:
        advice, command = _NEXT_STEPS[status.state]
        yield f"{advice}:"
        yield COMMAND + command


def _remarks_on_the_output(status: RunStatus) -> Iterator[str]:
    left_out = int(status.counts.get("rows_failed", 0))
    if status.ended and status.counts.get("rows_in", 0) > left_out and status.counts.get("rows_out") == 0:
        yield "No row came out. A result of None drops its row, so check that the handler returns one."
    if left_out and "rows_in" in status.counts and status.state == RunState.FAILED:
        yield f"`shardfleet failures` lists {plural(left_out, 'failed row')}. The other rows' results are kept."
    elif left_out and "rows_in" in status.counts:
        yield f"Left out {plural(left_out, 'failed row')}. `shardfleet failures` lists them. To try those rows again:"
        yield COMMAND + "run RUN --retry-failed"
    yield from _caveat_lines(status.caveats)


def _caveat_lines(caveats: Caveats) -> Iterator[str]:
    if caveats.rows_reused:
        yield f"Reused the earlier results of {plural(caveats.rows_reused, 'row')}."
    if caveats.dropped:
        yield f"Dropped {plural(caveats.dropped, 'unfinished shard')} whose input has gone."
    if caveats.kept_changed:
        yield f"Kept {plural(caveats.kept_changed, 'output')} made from an input that has changed since."
    if caveats.skipped_lines:
        yield f"Skipped {plural(caveats.skipped_lines, 'line')} with no row: blank, a title or a repeated header."
    if caveats.second_names:
        yield f"Skipped {plural(caveats.second_names, 'link')} to a file that is an input under another name."
    if caveats.adopted:
        yield f"Kept {plural(caveats.adopted, 'output')} that shardfleet did not make."
    if caveats.strays:
        yield f"Discarded {plural(caveats.strays, 'file')} that the handler wrote beside shard.output."
    if caveats.orphans:
        more = caveats.orphans - len(caveats.orphan_ids)
        named = some_of(caveats.orphan_ids, MOST_NAMED) + (f" and {more:,} more" if more else "")
        yield f"Kept {plural(caveats.orphans, 'output')} whose inputs are gone: {named}. To delete them:"
        yield COMMAND + "redo RUN --orphans"
    if caveats.old_code:
        yield f"Kept {plural(caveats.old_code, 'output')} made by other code than today's. To queue them again:"
    elif caveats.old_code is None and caveats.code_versions > 1:
        yield f"The outputs were made by {caveats.code_versions} versions of the code. To queue the older ones again:"
    else:
        return
    yield COMMAND + "redo RUN --old-code"


def _counts_line(counts: Mapping[str, float]) -> str:
    return ", ".join(f"{one_line(name)} {show_amount(amount)}" for name, amount in counts.items())


def step_line(step: RunStatus, *, is_bottleneck: bool) -> str:
    if step.state == RunState.RUNNING:
        parts = [tally_line(step), step_pace(step)]
    else:
        parts = [f"{step.state}, {tally_line(step)}", _counts_line(step.counts)]
    return "; ".join(filter(None, [*parts, "the bottleneck" if is_bottleneck else ""]))


def step_pace(step: RunStatus) -> str:
    """With what it runs on, since that changes."""
    cards = {gpu.uuid for consumer in step.consumers for gpu in consumer.gpus}
    return f"{pace_line(step)}, on {plural(len(cards), 'GPU')}" if cards else pace_line(step)


def summary_rows(status: RunStatus) -> Iterator[tuple[str, str]]:
    """How a run stands, as names and texts, apart from its name, state and shards."""
    if status.state == RunState.RUNNING and not status.reason:
        yield "pace", pace_line(status)
    if status.pool and not status.ended:
        yield (
            "pool",
            one_line(f"{status.pool.name}, at priority {status.pool.priority}, from {status.pool.owner}"),
        )
    for name, step in status.steps.items():
        yield name, step_line(step, is_bottleneck=name == status.bottleneck)
    if status.counts and not status.steps:
        yield "counts", _counts_line(status.counts)
    is_spend_shown = not status.steps and status.spent.items() <= status.counts.items()
    if status.spent and not is_spend_shown:
        yield "spent", f"{_counts_line(status.spent)}, with failed and repeated calls"
    if _is_busy_share_telling(status):
        yield "busy", f"{status.busy:.0%} of the time in the handler's call; bottleneck: {status.bottleneck}"
        if status.bottleneck in WAITS:
            yield "", WAITS[status.bottleneck]
    retries = {cause: count for cause, count in status.retries.items() if cause not in BLOCKS_THE_RUN}
    if retries and status.state != RunState.BLOCKED:  # a blocked run's retries are given back
        yield "retries", ", ".join(f"{count:,} {cause.replace('_', ' ')}" for cause, count in retries.items())
    if status.backups:
        yield "backups", f"{status.backups:,}, which took {show_duration(status.backup_seconds)}"
    yield "output", one_line(status.output)


def _is_busy_share_telling(status: RunStatus) -> bool:
    """A run that fails spends its time waiting for retries, which says nothing about its speed."""
    if status.busy is None or status.state in (RunState.FAILED, RunState.BLOCKED) or not status.shards.done:
        return False
    if status.caveats.rows_reused:  # which keep the handler waiting, however fast they are read
        return False
    return sum(status.slot_seconds.values()) > _LEAST_MEASURED


def table_rows(status: RunStatus) -> Iterator[tuple[str, str]]:
    """The whole summary for a table of two columns, with failures in brief."""
    yield "run", one_line(status.name)
    yield "state", status.state
    yield "shards", tally_line(status)
    yield from summary_rows(status)
    if status.reason:
        yield "reason", printable(status.reason)
    for failure in status.failures[:_FAILURES_IN_BRIEF]:
        yield "failed", one_line(f"{failure.shard}: {failure.summary}")
