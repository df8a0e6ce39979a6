"""A run's status in words, for the terminal, the page, notebooks and notifications alike."""

from collections import Counter
from collections.abc import Iterator, Mapping

from shardfleet.spec.gpu import Gpu
from shardfleet.spec.status import MOST_NAMED, Caveats, ConsumerState, RunState, RunStatus
from shardfleet.text.display import one_line, printable, some_of
from shardfleet.text.units import plural, show_amount, show_duration, show_size

_FAILURES_IN_BRIEF = 5
COMMAND = "  shardfleet "  # begins a remark that is there to be pasted
_NEXT_STEPS: dict[str, tuple[str, str]] = {
    RunState.FAILED: (
        "Mend the cause. Then `shardfleet retry` queues them again; or, in one step",
        "run RUN --retry-failed",
    ),
    RunState.COMPLETE_WITH_FAILURES: (
        "The failed shards are within `max_failed`. They have no output, so there is no _SUCCESS. To try them again",
        "run RUN --retry-failed",
    ),
    RunState.BLOCKED: ("Mend the cause and run again; no shard has lost an attempt", "run RUN"),
    RunState.CANCELLED: ("To reopen it", "resume RUN"),
    RunState.PAUSED: ("To let it go on", "resume RUN"),
    RunState.PARTIAL: ("For the rest, run or publish with no --limit", "run RUN"),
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
}


def tally_line(status: RunStatus) -> str:
    shards = status.shards
    others = {
        "running": shards.running,
        "queued": shards.queued,
        "held back": shards.held,
        "failed": shards.failed,
    }
    return ", ".join(
        [
            f"{shards.done:,}/{shards.total:,} shards done",
            *(f"{n:,} {what}" for what, n in others.items() if n),
        ]
    )


def pace_unit(per_second: float) -> tuple[str, int]:
    """The shortest unit of time in which at least one shard is done, and its seconds."""
    return ("s", 1) if per_second >= 1 else ("min", 60) if per_second * 60 >= 1 else ("h", 3600)


def pace_text(per_second: float) -> str:
    unit, seconds = pace_unit(per_second)
    return f"{show_amount(round(per_second * seconds, 1))} shards/{unit}"


def pace_line(status: RunStatus) -> str:
    parts = [pace_text(status.shards_per_second)] if status.shards_per_second else []
    parts += rate_texts(status.rates)[:3]
    if status.eta_seconds:
        parts.append(f"ETA {show_duration(max(status.eta_seconds, 1))}")
    return ", ".join(parts) or _why_still(status)


def _why_still(status: RunStatus) -> str:
    if status.state != RunState.RUNNING:
        return status.state
    states = Counter(consumer.state for consumer in status.consumers)
    details = [consumer.detail for consumer in status.consumers if consumer.detail]
    if details and not states[ConsumerState.BUSY]:
        return one_line(details[0])
    return ", ".join(f"{count} {state}" for state, count in states.items()) or "no consumers"


def rate_texts(rates: Mapping[str, float]) -> list[str]:
    return [
        f"{rate:,.1f}x real time ({one_line(name)})"
        if name.endswith("_seconds")
        else f"{show_amount(round(rate, 1))} {one_line(name)}/s"
        for name, rate in sorted(rates.items(), key=lambda pair: (pair[0] == "rows_failed", pair[0]))
        if rate
    ]


def gpu_line(gpu: Gpu, *, in_full: bool = False) -> str:
    used, total = gpu.memory_used, gpu.memory_total
    parts = [
        f"GPU {gpu.index}" + (f" {one_line(gpu.name)}" if gpu.name else ""),
        not gpu.up and "LOST",
        gpu.utilization is not None and f"{gpu.utilization:.0%} busy",
        used is not None and total is not None and f"{show_size(used)} of {show_size(total)}",
        gpu.temperature is not None and f"{gpu.temperature:.0f} C",
        gpu.power is not None and f"{gpu.power:.0f} W",
        gpu.throttled and "throttled",
        gpu.ecc_errors and plural(gpu.ecc_errors, "ECC error"),
        in_full and gpu.driver and f"driver {gpu.driver}",
        in_full and gpu.compute_capability and f"compute capability {gpu.compute_capability}",
        in_full and gpu.uuid,
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def remarks(status: RunStatus) -> Iterator[str]:
    """What the tally leaves unsaid, and what to do next."""
    if status.ended and status.counts.get("rows_in") and status.counts.get("rows_out") == 0:
        yield "No row came out. A result of None drops its row, so check that the handler returns one."
    if left_out := int(status.counts.get("rows_failed", 0)) if "rows_in" in status.counts else 0:
        yield f"Left out {plural(left_out, 'failed row')}. `shardfleet failures` lists them. To try their shards again:"
        yield COMMAND + "redo RUN --failed-rows"
    yield from _caveat_lines(status.caveats)
    if status.state in _NEXT_STEPS:
        advice, command = _NEXT_STEPS[status.state]
        yield from (f"{advice}:", COMMAND + command)


def _caveat_lines(caveats: Caveats) -> Iterator[str]:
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


def summary_rows(status: RunStatus) -> Iterator[tuple[str, str]]:
    """For a table of two columns."""
    yield "run", one_line(status.name)
    yield "state", status.state
    yield "shards", tally_line(status)
    yield from ((one_line(name), show_amount(amount)) for name, amount in status.counts.items())
    if status.busy is not None:
        yield "busy", f"{status.busy:.0%}; bottleneck: {status.bottleneck}"
    yield "output", one_line(status.output)
    if status.reason:
        yield "reason", printable(status.reason)
    for failure in status.failures[:_FAILURES_IN_BRIEF]:
        yield "failed", one_line(f"{failure.shard}: {failure.summary}")
    if status.caveats.old_code:
        made = plural(status.caveats.old_code, "output")
        yield "old code", f"Kept {made} made by other code than today's. overwrite=True starts afresh."
    others = status.caveats.model_copy(update={"old_code": 0})
    for line in _caveat_lines(others):
        if not line.startswith(COMMAND):
            yield "note", line.partition(" To delete them:")[0]
