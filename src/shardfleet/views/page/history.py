"""The middle of the page: throughput over time, and a line for each consumer."""

from collections.abc import Sequence

from shardfleet.spec.status import ConsumerState, ConsumerStatus, RunStatus
from shardfleet.spec.timeline import Lane, TimeSpan, coarsened, spans_of, throughput
from shardfleet.text.units import plural, show_amount, show_duration, show_size
from shardfleet.views.page import charts
from shardfleet.views.page.markup import Child, Html, shortened, tag
from shardfleet.views.page.progress import ACTIVITY_NAMES, clock, key
from shardfleet.views.summary import pace_unit

_UNFOLDED = 16
_MOST_POINTS = 4096  # or drawing a large fleet would take most of a second
_SHARDS_PER_BIN = 8  # fewer would draw single commits, not a rate
_AT_EASE = (ConsumerState.BUSY, ConsumerState.IDLE)


class ActivityHistory:
    def __init__(self, lanes: Sequence[Lane], now: float) -> None:
        self._lanes = {lane.consumer: lane for lane in lanes}
        self._spans = {lane.consumer: list(spans_of(lane)) for lane in coarsened(lanes, _MOST_POINTS)}
        self._start = min((lane.since for lane in lanes), default=now)
        self._end = max((lane.until for lane in lanes), default=now)
        self._now = now

    def _axis(self) -> Html:
        times = (self._start, (self._start + self._end) / 2, self._end)
        return tag("div.axis", (tag("span", clock(at, self._now)) for at in times))

    def throughput(self) -> Html:
        spans: list[TimeSpan] = [span for lane in self._spans.values() for span in lane]
        body: list[Child] = [tag("p.quiet", "Nothing to draw: it takes a few seconds of finished shards.")]
        if done := sum(span.done for span in spans):
            bins = min(max(done // _SHARDS_PER_BIN, 4), 60)
            rates = throughput(spans, self._start, self._end, bins)
            unit, seconds = pace_unit(peak := max(rates))
            top = f"{show_amount(round(peak * seconds, 1))} shards/{unit}"
            body = [
                tag("div.axis", tag("span", top)),
                charts.area(rates, peak, f"Throughput, which peaks at {top}"),
                self._axis(),
            ]
        return tag("section.card", tag("h2", "Throughput"), body, id="throughput")

    def consumers(self, status: RunStatus) -> Html:
        present = {} if status.ended else {one.id: one for one in status.consumers}
        # Those in trouble come first, so that a large fleet does not hide them.
        names = sorted(
            {*present, *self._lanes},
            key=lambda name: (name not in present, name in present and present[name].state in _AT_EASE, name),
        )
        rows = [self._row(name, present.get(name)) for name in names]
        has_gpus = any(lane.gpu for lane in self._lanes.values())
        more = tag("summary", f"Show {len(rows) - _UNFOLDED:,} more", id="more-summary")
        return tag(
            "section.card.wide",
            tag("h2", "Consumers"),
            tag(
                "ul.keys",
                (key(what, name) for what, name in ACTIVITY_NAMES.items()),
                key("loading", "loading or stopped"),
                [key("use", "GPU use"), key("memory", "GPU memory")] if has_gpus else None,
            )
            if rows
            else tag("p.quiet", "None is on record."),
            rows[:_UNFOLDED],
            tag("details", more, rows[_UNFOLDED:], id="more") if rows[_UNFOLDED:] else None,
            tag("div.consumer", tag("div"), self._axis()) if self._lanes else None,
            id="consumers",
        )

    def _row(self, name: str, consumer: ConsumerStatus | None) -> Html:
        lane, spans = self._lanes.get(name), self._spans.get(name)
        done = consumer.done if consumer else lane.points[-1].done if lane else 0
        is_troubled = consumer is not None and consumer.state not in (*_AT_EASE, ConsumerState.LOADING)
        return tag(
            "div.consumer",
            tag(
                "div",
                tag("b", name),
                tag("span.bad" if is_troubled else "span", shortened(_doing(consumer), 300))
                if consumer
                else None,
                tag("span", lane.gpu) if lane and lane.gpu and not consumer else None,
            ),
            tag("div", charts.lane(spans, self._start, self._end) if spans else None),
            tag("div.readings", tag("b", plural(done, "shard")), tag("span", _readings(consumer, lane))),
        )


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
    parts = [f"GPU {sum(uses) / len(uses):.0%}" if uses else "", show_size(sum(memory)) if memory else ""]
    return ", ".join(filter(None, parts))
