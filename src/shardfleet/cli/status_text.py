"""A run's status, for a terminal."""

import reprlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from shardfleet.cli import invocation
from shardfleet.cli.fleet_text import fleet_lines
from shardfleet.spec.failure import Failure
from shardfleet.spec.status import ConsumerState, ConsumerStatus, RunState, RunStatus
from shardfleet.text.display import one_line
from shardfleet.text.units import plural, show_amount, show_duration
from shardfleet.views.summary import COMMAND, WAITS, gpu_line, pace_line, rate_texts, remarks, tally_line

if TYPE_CHECKING:
    from shardfleet.views.failures import FailureGroup

_CONSUMERS_LISTED = 24
_FAILURES_LISTED = 10
_TRACEBACKS_SHOWN = 4
_FAR_BEYOND_MEDIAN = 5
_WORTH_TELLING = 1.0  # seconds measured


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
    yield "  ".join([*parts, *rate_texts(consumer.rates)[:2], one_line(consumer.detail or "")]).rstrip()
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


def failure_group_lines(groups: "Sequence[FailureGroup]") -> Iterator[str]:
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
        if advice := WAITS.get(status.bottleneck or ""):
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
    for line in remarks(status):
        yield invocation.current.spelt_out(line) if line.startswith(COMMAND) else line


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
