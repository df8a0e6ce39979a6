"""A run's status in words."""

import reprlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from shardfleet.cli.fleet_report import fleet_lines
from shardfleet.cli.invocation import suggested
from shardfleet.model.failure import Failure
from shardfleet.model.gpu import Gpu
from shardfleet.model.status import MOST_NAMED, Caveats, ConsumerState, ConsumerStatus, RunState, RunStatus
from shardfleet.model.text import one_line, some_of
from shardfleet.model.units import plural, show_amount, show_duration, show_size

if TYPE_CHECKING:
    from shardfleet.runs.failures import Group

_CONSUMERS_LISTED = 24
_FAILURES_LISTED = 10
_TRACEBACKS_SHOWN = 4
_FAR_BEYOND_MEDIAN = 5
_NEXT_STEPS: dict[str, tuple[str, str]] = {
    RunState.FAILED: (
        "Mend the cause. Then `shardfleet retry` queues them again; or, in one step",
        "run RUN --retry-failed",
    ),
    RunState.COMPLETE_WITH_FAILURES: (
        "The failed shards are within `max_failed`. They have no output, so there is no _SUCCESS. To try them again",
        "run RUN --retry-failed",
    ),
    RunState.BLOCKED: ("Mend the cause and run again; no attempt stays charged", "run RUN"),
    RunState.CANCELLED: ("To reopen it", "resume RUN"),
    RunState.PAUSED: ("To let it go on", "resume RUN"),
    RunState.PARTIAL: ("For the rest, run or publish with no --limit", "run RUN"),
    RunState.INCOMPLETE: ("Nothing is working on it. To resume it, publish or run it", "run RUN"),
    RunState.UNPUBLISHED: ("To start it, publish or run it", "run RUN"),
}
_WAITS = {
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
_WORTH_TELLING = 1.0  # seconds measured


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


def pace_line(status: RunStatus) -> str:
    parts = []
    if pace := status.shards_per_second:
        unit, amount = next(
            (u, pace * s) for u, s in (("s", 1), ("min", 60), ("h", 3600)) if pace * s >= 1 or u == "h"
        )
        parts.append(f"{show_amount(round(amount, 1))} shards/{unit}")
    parts += _rates(status.rates)[:3]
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


def _rates(rates: Mapping[str, float]) -> list[str]:
    return [
        f"{rate:,.1f}x real time ({one_line(name)})"
        if name.endswith("_seconds")
        else f"{show_amount(round(rate, 1))} {one_line(name)}/s"
        for name, rate in sorted(rates.items())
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


def _consumer_lines(consumer: ConsumerStatus, median: float | None) -> Iterator[str]:
    parts = [f"  {one_line(consumer.id)}", f"{consumer.state:<8}"]
    if consumer.state == ConsumerState.STALE:
        parts.append(f"silent for {show_duration(consumer.heartbeat_age)}")
    elif consumer.shard:
        seconds = consumer.shard_seconds or 0
        parts += [one_line(consumer.shard), show_duration(seconds)]
        if consumer.progress is not None:
            parts.append(f"{consumer.progress:.0%}")
        if len(consumer.shards) > 1:
            parts.append(f"and {len(consumer.shards) - 1:,} more")
        if median and seconds > max(_FAR_BEYOND_MEDIAN * median, 10):
            parts.append(f"SLOW: the median is {show_duration(median)}")
    yield "  ".join([*parts, *_rates(consumer.rates)[:2], one_line(consumer.detail or "")]).rstrip()
    yield from (f"    {gpu_line(gpu)}" for gpu in consumer.gpus)


def _indented(text: str, most: int) -> list[str]:
    lines = text.rstrip().splitlines()
    return [f"    {line}" for line in (lines if len(lines) <= most else ["...", *lines[-most:]])]


def _failure_lines(failures: Sequence[Failure], total: int) -> Iterator[str]:
    yield "Failed shards"
    explained: set[str] = set()
    for failure in failures[:_FAILURES_LISTED]:
        summary = failure.summary
        yield f"  {one_line(failure.shard)} ({failure.cause}, {plural(failure.attempts, 'attempt')}): {summary}"
        if summary not in explained and len(explained) < _TRACEBACKS_SHOWN:
            explained.add(summary)
            yield from _indented(failure.log, 12)
            yield from _indented(failure.error.removeprefix(summary).lstrip("\n"), 30)
    if total > _FAILURES_LISTED:
        yield f"  and {total - _FAILURES_LISTED:,} more, which `shardfleet failures` lists"


def failure_group_lines(groups: "Sequence[Group]") -> Iterator[str]:
    if not groups:
        yield "No shard or row has failed."
    for group in groups:
        counts = (
            plural(count, what) for what, count in (("shard", group.shards), ("row", group.rows)) if count
        )
        first = group.examples[0].error
        yield f"{' and '.join(counts)}: {one_line(first)}"
        for shard, row, error in group.examples:
            where = one_line(shard) if row is None else f"{one_line(row)} in {one_line(shard)}"
            yield f"  {where}" + ("" if error == first else f": {one_line(error)}")
        if more := group.shards + group.rows - len(group.examples):
            yield f"  and {more:,} more; --json lists all"


def row_lines(rows: Sequence[Mapping[str, object]]) -> Iterator[str]:
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 80
    brief.maxlist = 4
    yield "First rows" if rows else "It has no rows."
    for row in rows:
        yield "  " + one_line(", ".join(f"{name}: {brief.repr(value)}" for name, value in row.items()))


def summary_lines(status: RunStatus, seconds: float | None = None) -> Iterator[str]:
    """How a run stands, without its consumers and events."""
    took = "" if seconds is None else f" in {show_duration(seconds)}"
    yield f"{one_line(status.name)}: {status.state}{took}, {tally_line(status)}"
    if status.state == RunState.RUNNING and not status.reason:
        yield f"  pace    {pace_line(status)}"
    if status.counts:
        yield "  counts  " + ", ".join(
            f"{one_line(name)} {show_amount(n)}" for name, n in status.counts.items()
        )
    if status.busy is not None and sum(status.slot_seconds.values()) > _WORTH_TELLING:
        yield f"  busy    {status.busy:.0%} of the time in the handler's call; bottleneck: {status.bottleneck}"
        if advice := _WAITS.get(status.bottleneck or ""):
            yield f"          {advice}"
    if status.retries:
        yield "  retries " + ", ".join(
            f"{count:,} {cause.replace('_', ' ')}" for cause, count in status.retries.items()
        )
    if status.backups:
        yield f"  backups {status.backups:,}, which took {show_duration(status.backup_seconds)}"
    yield f"  output  {one_line(status.output)}"
    if status.reason:
        yield from _indented(status.reason, 60)
    if status.failures:
        yield from _failure_lines(status.failures, status.shards.failed)
    if status.ended and status.counts.get("rows_in") and status.counts.get("rows_out") == 0:
        yield "No row came out. A result of None drops its row, so check that the handler returns one."
    if left_out := int(status.counts.get("rows_failed", 0)) if "rows_in" in status.counts else 0:
        yield f"Left out {plural(left_out, 'failed row')}. `shardfleet failures` lists them. To try their shards again:"
        yield suggested("redo RUN --failed-rows")
    yield from _caveat_lines(status.caveats)
    if status.state in _NEXT_STEPS:
        advice, command = _NEXT_STEPS[status.state]
        yield from (f"{advice}:", suggested(command))


def _caveat_lines(caveats: Caveats) -> Iterator[str]:
    if caveats.dropped:
        yield f"Dropped {plural(caveats.dropped, 'unfinished shard')} whose input has gone."
    if caveats.kept_changed:
        yield f"Kept {plural(caveats.kept_changed, 'output')} made from an input that has changed since."
    if caveats.adopted:
        yield f"Adopted {plural(caveats.adopted, 'output')} that shardfleet did not make."
    if caveats.strays:
        yield f"Discarded {plural(caveats.strays, 'file')} that the handler wrote beside shard.output."
    if caveats.orphans:
        more = caveats.orphans - len(caveats.orphan_ids)
        named = some_of(caveats.orphan_ids, MOST_NAMED) + (f" and {more:,} more" if more else "")
        yield f"Kept {plural(caveats.orphans, 'output')} whose inputs are gone: {named}. To delete them:"
        yield suggested("redo RUN --orphans")
    if caveats.old_code:
        yield f"Kept {plural(caveats.old_code, 'output')} made by other code than today's. To queue them again:"
    elif caveats.old_code is None and caveats.code_versions > 1:
        yield f"The outputs were made by {caveats.code_versions} versions of the code. To queue the older ones again:"
    else:
        return
    yield suggested("redo RUN --old-code")


def status_lines(status: RunStatus) -> Iterator[str]:
    yield from summary_lines(status)
    if status.fleet:
        yield from fleet_lines(status.fleet)
    if status.consumers:
        yield "Consumers"
        # Those in trouble come first, so that a large fleet does not hide them.
        ordered = sorted(
            status.consumers, key=lambda consumer: consumer.state in (ConsumerState.BUSY, ConsumerState.IDLE)
        )
        for consumer in ordered[:_CONSUMERS_LISTED]:
            yield from _consumer_lines(consumer, status.median_shard_seconds)
        if len(ordered) > _CONSUMERS_LISTED:
            yield f"  and {len(ordered) - _CONSUMERS_LISTED:,} more; --json lists all"
    if events := [
        event for event in status.events if event.kind not in (RunState.RUNNING, RunState.COMPLETE)
    ][-8:]:
        yield "Events"
        for event in events:
            when = time.strftime("%b %d %H:%M:%S", time.localtime(event.at))
            yield f"  {when}  {event.kind}: {one_line(event.message.partition(chr(10))[0])[:300]}"
