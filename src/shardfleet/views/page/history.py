"""The middle of the page: throughput over time, and a line for each consumer."""

from collections.abc import Sequence

import htpy as h

from shardfleet.spec.status import ConsumerState, ConsumerStatus, RunStatus
from shardfleet.spec.timeline import Lane, TimeSpan, coarsened, spans_of, throughput
from shardfleet.text.units import plural, show_amount, show_duration, show_size
from shardfleet.views.page import charts
from shardfleet.views.page.progress import ACTIVITY_NAMES, clock, legend_item
from shardfleet.views.page.text import shortened
from shardfleet.views.summary import pace_unit

_ROWS_SHOWN = 16
_MOST_POINTS = 4096  # or drawing a large fleet would take most of a second
_SHARDS_PER_BIN = 8  # fewer would draw single commits, not a rate
_HEALTHY = (ConsumerState.BUSY, ConsumerState.IDLE)


class ActivityHistory:
    def __init__(self, lanes: Sequence[Lane], now: float) -> None:
        self._lanes = {lane.consumer: lane for lane in lanes}
        self._spans = {lane.consumer: list(spans_of(lane)) for lane in coarsened(lanes, _MOST_POINTS)}
        self._start = min((lane.since for lane in lanes), default=now)
        self._end = max((lane.until for lane in lanes), default=now)
        self._now = now

    def _axis(self) -> h.Element:
        times = (self._start, (self._start + self._end) / 2, self._end)
        return h.div(".axis")[[h.span[clock(at, self._now)] for at in times]]

    def throughput(self) -> h.Element:
        spans: list[TimeSpan] = [span for lane in self._spans.values() for span in lane]
        body = [h.p(".quiet")["Nothing to draw: it takes a few seconds of finished shards."]]
        if done := sum(span.done for span in spans):
            bins = min(max(done // _SHARDS_PER_BIN, 4), 60)
            rates = throughput(spans, self._start, self._end, bins)
            peak = max(rates)
            unit, seconds = pace_unit(peak)
            top = f"{show_amount(round(peak * seconds, 1))} shards/{unit}"
            body = [
                h.div(".axis")[h.span[top]],
                charts.area(rates, peak, f"Throughput, which peaks at {top}"),
                self._axis(),
            ]
        return h.section(".card", id="throughput")[h.h2["Throughput"], body]

    def consumers(self, status: RunStatus) -> h.Element:
        present = {} if status.ended else {one.id: one for one in status.consumers}
        # Those in trouble come first, so that a large fleet does not hide them.
        troubled = sorted(name for name, one in present.items() if one.state not in _HEALTHY)
        healthy = sorted(name for name, one in present.items() if one.state in _HEALTHY)
        gone = sorted(self._lanes.keys() - present.keys())
        rows = [self._row(name, present.get(name)) for name in troubled + healthy + gone]
        body = [self._legend() if rows else h.p(".quiet")["None is on record."], *rows[:_ROWS_SHOWN]]
        if folded := rows[_ROWS_SHOWN:]:
            summary = h.summary(id="more-summary")[f"Show {len(folded):,} more"]
            body.append(h.details(id="more")[summary, folded])
        if self._lanes:
            body.append(h.div(".consumer")[h.div, self._axis()])
        return h.section(".card.wide", id="consumers")[h.h2["Consumers"], body]

    def _legend(self) -> h.Element:
        names = ACTIVITY_NAMES | {"loading": "loading or stopped"}
        if any(lane.gpu for lane in self._lanes.values()):
            names |= {"use": "GPU use", "memory": "GPU memory"}
        return h.ul(".keys")[[legend_item(colour, name) for colour, name in names.items()]]

    def _row(self, name: str, consumer: ConsumerStatus | None) -> h.Element:
        lane = self._lanes.get(name)
        spans = self._spans.get(name)
        done = 0
        caption = None
        if consumer:
            done = consumer.done
            is_troubled = consumer.state not in (*_HEALTHY, ConsumerState.LOADING)
            caption = h.span(class_={"bad": is_troubled})[shortened(_doing(consumer), 300)]
        elif lane:
            done = lane.points[-1].done
            caption = h.span[lane.gpu] if lane.gpu else None
        return h.div(".consumer")[
            h.div[h.b[name], caption],
            h.div[charts.lane(spans, self._start, self._end) if spans else None],
            h.div(".readings")[h.b[plural(done, "shard")], h.span[_readings(consumer, lane)]],
        ]


def _doing(consumer: ConsumerStatus) -> str:
    if consumer.state == ConsumerState.STALE:
        return f"silent for {show_duration(consumer.heartbeat_age)}"
    if consumer.shard:
        return f"{consumer.shard}, {show_duration(consumer.shard_seconds or 0)}"
    return f"{consumer.state}: {consumer.detail}" if consumer.detail else consumer.state


def _readings(consumer: ConsumerStatus | None, lane: Lane | None) -> str:
    if consumer is None:
        last = lane.points[-1] if lane else None
        return f"GPU {last.gpu_busy / last.gpu_watched:.0%} on average" if last and last.gpu_watched else ""
    uses = [gpu.utilization for gpu in consumer.gpus if gpu.utilization is not None]
    memory = [gpu.memory_used for gpu in consumer.gpus if gpu.memory_used is not None]
    parts = []
    if uses:
        parts.append(f"GPU {sum(uses) / len(uses):.0%}")
    if memory:
        parts.append(show_size(sum(memory)))
    return ", ".join(parts)
