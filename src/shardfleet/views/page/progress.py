"""The top of the page: how far, until when, at what cost, and what the work waits for."""

import time
from collections.abc import Callable, Iterator, Sequence

from shardfleet.spec.busy import ACTIVITIES, shares_of
from shardfleet.spec.receipt import add_counts
from shardfleet.spec.status import RunState, RunStatus
from shardfleet.spec.timeline import Lane
from shardfleet.text.units import plural, show_amount, show_duration
from shardfleet.views.page import charts
from shardfleet.views.page.markup import Child, Html, tag, tail
from shardfleet.views.summary import COMMAND, WAITS, pace_line, pace_text, rate_texts, remarks

ACTIVITY_NAMES = {
    "handler": "model call",
    "prepare": "waiting for prepare",
    "fetch": "waiting for input",
    "commit": "waiting for output",
    "queue": "waiting for work",
}
_KEPT_BUSY = "The model is the limit. To go faster, add GPUs, try larger batches, or make the model cheaper."


def clock(at: float, now: float) -> str:
    same_day = time.localtime(at)[:3] == time.localtime(now)[:3]
    return time.strftime("%H:%M:%S" if same_day else "%b %d, %H:%M", time.localtime(at))


def key(colour: str, *text: Child) -> Html:
    return tag("li", tag(f"i.{colour}"), *text)


def how_far(status: RunStatus, lanes: Sequence[Lane], now: float) -> Html:
    shards = status.shards
    parts = {"done": shards.done, "failed": shards.failed, "running": shards.running}
    others = parts | {"queued": shards.queued, "held": shards.held}
    percent = 100 * shards.done // shards.total if shards.total else 0
    return tag(
        "section.card.wide",
        tag(
            "div.headline",
            tag(
                "h2.figure",
                tag("b", f"{shards.done:,}", id="done"),
                " of ",
                tag("span", f"{shards.total:,}", id="total"),
                " shards",
            ),
            tag("b.percent", f"{percent}%"),
        ),
        charts.bar(parts, shards.total, f"{percent}% done"),
        tag(
            "ul.keys",
            (
                key(name, tag("b", f"{n:,}", id=f"shards-{name}"), f" {name}")
                for name, n in others.items()
                if n
            ),
            (tag("li.count", tag("b", show_amount(n)), f" {name}") for name, n in status.counts.items()),
        ),
        tag(
            "dl.tiles",
            (
                tag("div", tag("dt", name), tag("dd", tag("b", value), tag("span", note)))
                for name, value, note in (
                    _time(status, lanes, now),
                    _pace(status, lanes),
                    _cost(status, lanes),
                )
            ),
        ),
        id="progress",
    )


def _elapsed(lanes: Sequence[Lane]) -> float:
    return max(lane.until for lane in lanes) - min(lane.since for lane in lanes) if lanes else 0


def _time(status: RunStatus, lanes: Sequence[Lane], now: float) -> tuple[str, str, str]:
    if status.ended and lanes:
        return (
            "Took",
            show_duration(_elapsed(lanes)),
            f"ended at {clock(max(one.until for one in lanes), now)}",
        )
    if not status.eta_seconds:
        return "Time left", "none" if status.ended else "not known", "" if status.ended else pace_line(status)
    left = min(max(status.eta_seconds, 1), 10**9)
    return "Time left", show_duration(left), f"until about {clock(now + left, now)}"


def _pace(status: RunStatus, lanes: Sequence[Lane]) -> tuple[str, str, str]:
    if status.shards_per_second:
        return "Pace", pace_text(status.shards_per_second), ", ".join(rate_texts(status.rates)[:2])
    if status.ended and (done := sum(lane.points[-1].done for lane in lanes)):
        return "Pace", pace_text(done / _elapsed(lanes)), "on average, loading included"
    return "Pace", "not known", ""


def _cost(status: RunStatus, lanes: Sequence[Lane]) -> tuple[str, str, str]:
    fleet = status.fleet
    if fleet is None or fleet.spend_dollars is None:
        seconds = sum(lane.points[-1].at for lane in lanes)
        return (
            "Cost",
            show_duration(seconds) if lanes else "not known",
            "of consumers' time; nothing is rented",
        )
    notes = [
        f"${amount:,.2f}{words}"
        for amount, words in (
            (None if status.ended else fleet.forecast_dollars, " forecast"),
            (None if status.ended else fleet.dollars_per_hour, " an hour"),
            (fleet.max_spend_dollars, " cap"),
        )
        if amount
    ]
    return "Cost", f"${fleet.spend_dollars:,.2f}", ", ".join(notes)


def notices(status: RunStatus, spell: Callable[[str], str]) -> Html:
    lines: list[Child] = [
        tag("pre.command", spell(line).strip()) if line.startswith(COMMAND) else tag("p", with_code(line))
        for line in remarks(status)
    ]
    reason = status.reason or (status.fleet.note if status.fleet and not status.ended else None)
    if reason:
        lines.insert(0, tag("pre", tail(reason, 8000), tabindex=0))
    return tag("section.card.wide.notice", lines, id="notices", hidden=None if lines else "")


def with_code(advice: str) -> Iterator[Child]:
    for number, part in enumerate(advice.split("`")):
        yield tag("code", part) if number % 2 else part


def waits(status: RunStatus) -> Html:
    recent: dict[str, float] = {}
    for consumer in () if status.ended else status.consumers:
        add_counts(recent, consumer.slot_shares)
    measured = shares_of(recent or status.slot_seconds)
    shares = {what: measured[what] for what in ACTIVITIES if what in measured}
    body: list[Child] = [tag("p.quiet", "Nothing is measured until the first call.")]
    if status.state == RunState.RUNNING and not status.consumers and not status.reason:
        body = [
            tag("p.verdict", "No consumer is at work."),
            tag("p", with_code("Start `shardfleet consume`.")),
        ]
    elif status.busy is not None and (what := status.bottleneck):
        wait = "" if what == "handler" else f", {shares.get(what, 0):.0%} {ACTIVITY_NAMES.get(what, what)}"
        period = "the last 30 seconds" if recent else "the whole run"
        body = [
            tag("p.verdict", tag("b", f"{status.busy:.0%} busy", id="busy"), wait),
            charts.bar(shares, 1, "Shares of the consumers' time"),
            tag(
                "ul.keys",
                (key(one, f"{n:.0%} {ACTIVITY_NAMES[one]}") for one, n in shares.items() if n >= 0.005),
            ),
            tag("p.advice", with_code(WAITS.get(what, _KEPT_BUSY))),
            tag(
                "p.quiet",
                f"Over {period}" + (f", for {plural(len(status.consumers), 'consumer')}." if recent else "."),
            ),
        ]
    return tag("section.card", tag("h2", "What the GPUs wait for"), body, id="waits")
