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
from shardfleet.text.units import plural, show_duration
from shardfleet.views.summary import (
    COMMAND,
    gpu_line,
    rate_texts,
    remarks,
    summary_rows,
    tally_line,
)

if TYPE_CHECKING:
    from shardfleet.views.failures import FailureGroup

_CONSUMERS_LISTED = 24
_FAILURES_LISTED = 10
_EVENTS_LISTED = 8
_TRACEBACKS_SHOWN = 4
_FAR_BEYOND_MEDIAN = 5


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
    """Its last lines, if it has more than `most`."""
    lines = text.rstrip().splitlines()
    if len(lines) > most:
        lines = ["...", *lines[-most:]]
    return [f"    {line}" for line in lines]


def _failure_lines(failures: Sequence[Failure], total: int) -> Iterator[str]:
    yield "Failed shards"
    explained: set[str] = set()
    for failure in failures[:_FAILURES_LISTED]:
        summary = failure.summary
        yield f"  {one_line(failure.shard)} ({failure.cause}, {plural(failure.attempts, 'attempt')}): {summary}"
        traceback = failure.error.removeprefix(summary).lstrip("\n")
        kind = traceback or summary  # a row's summary begins with its own name
        if kind not in explained and len(explained) < _TRACEBACKS_SHOWN:
            explained.add(kind)
            yield from _indented(failure.log, 12)
            yield from _indented(traceback, 30)
    if total > _FAILURES_LISTED:
        yield f"  and {total - _FAILURES_LISTED:,} more, which `shardfleet failures` lists"


def failure_group_lines(groups: "Sequence[FailureGroup]") -> Iterator[str]:
    if not groups:
        yield "No shard or row has failed."
    for group in groups:
        counts = {"shard": group.shards, "row": group.rows}
        failed = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
        first_error = group.examples[0].error
        yield f"{failed}: {one_line(first_error)}"
        for shard, row, error in group.examples:
            where = one_line(shard) if row is None else f"{one_line(row)} in {one_line(shard)}"
            yield f"  {where}" if error == first_error else f"  {where}: {one_line(error)}"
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
    width = max([7, *map(len, status.steps)])
    for name, text in summary_rows(status):
        yield f"  {name:<{width}} {text}"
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
    events = [event for event in status.events if event.kind not in (RunState.RUNNING, RunState.COMPLETE)]
    if events:
        yield "Events"
    for event in events[-_EVENTS_LISTED:]:
        when = time.strftime("%b %d %H:%M:%S", time.localtime(event.at))
        first_line = event.message.partition("\n")[0]
        yield f"  {when}  {event.kind}: {one_line(first_line)[:300]}"
