"""The top of the page: how far, until when, at what cost, and what the work waits for."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import htpy as h

from shardfleet.spec.busy import ACTIVITIES, shares_of
from shardfleet.spec.receipt import add_counts
from shardfleet.spec.status import RunState, RunStatus
from shardfleet.spec.timeline import Lane
from shardfleet.text.units import plural, show_amount, show_duration
from shardfleet.views.page import charts
from shardfleet.views.page.text import tail
from shardfleet.views.summary import COMMAND, WAITS, pace_line, pace_text, rate_texts, remarks

ACTIVITY_NAMES = {
    "handler": "model call",
    "prepare": "waiting for prepare",
    "fetch": "waiting for input",
    "commit": "waiting for output",
    "queue": "waiting for work",
    "quota": "waiting for the quota",
}
_KEPT_BUSY = "The model is the limit. To go faster, add GPUs, try larger batches, or make the model cheaper."


_STATE_CLASSES: dict[str, str] = {
    RunState.RUNNING: "running",
    RunState.COMPLETE: "done",
    RunState.FAILED: "failed",
    RunState.BLOCKED: "failed",
}


class _Tile(NamedTuple):
    title: str
    value: str
    note: str = ""


def clock(at: float, now: float) -> str:
    """Format a time of day, with the date unless it is today."""
    same_day = time.localtime(at)[:3] == time.localtime(now)[:3]
    return time.strftime("%H:%M:%S" if same_day else "%b %d, %H:%M", time.localtime(at))


def state_label(status: RunStatus, id: str | None = None) -> h.Element:
    colour = _STATE_CLASSES.get(status.state, "held")
    return h.span(class_=["state", colour], id=id)[status.state.replace("_", " ")]


def legend_item(colour: str, *text: h.Node) -> h.Element:
    return h.li[h.i(class_=colour), text]


def how_far(status: RunStatus, lanes: Sequence[Lane], now: float) -> h.Element:
    shards = status.shards
    started = {"done": shards.done, "failed": shards.failed, "running": shards.running}
    by_state = started | {"queued": shards.queued, "held": shards.held}
    percent = 100 * shards.done // shards.total if shards.total else 0
    figure = h.h2(".figure")[
        h.b(id="done")[f"{shards.done:,}"], " of ", h.span(id="total")[f"{shards.total:,}"], " shards"
    ]
    legend = [
        legend_item(state, h.b(id=f"shards-{state}")[f"{count:,}"], f" {state}")
        for state, count in by_state.items()
        if count
    ]
    counts = [h.li(".count")[h.b[show_amount(amount)], f" {name}"] for name, amount in status.counts.items()]
    tiles = [_time(status, lanes, now), _pace(status, lanes), _cost(status, lanes)]
    return h.section(".card.wide", id="progress")[
        h.div(".headline")[figure, h.b(".percent")[f"{percent}%"]],
        charts.bar(started, shards.total, f"{percent}% done"),
        h.ul(".keys")[legend, counts],
        h.dl(".tiles")[[h.div[h.dt[tile.title], h.dd[h.b[tile.value], h.span[tile.note]]] for tile in tiles]],
    ]


def _elapsed(lanes: Sequence[Lane]) -> float:
    return max(lane.until for lane in lanes) - min(lane.since for lane in lanes)


def _time(status: RunStatus, lanes: Sequence[Lane], now: float) -> _Tile:
    if status.ended and lanes:
        ended_at = max(lane.until for lane in lanes)
        return _Tile("Took", show_duration(_elapsed(lanes)), f"ended at {clock(ended_at, now)}")
    if status.eta_seconds:
        left = min(max(status.eta_seconds, 1), 10**9)
        return _Tile("Time left", show_duration(left), f"until about {clock(now + left, now)}")
    if status.ended:
        return _Tile("Time left", "none")
    return _Tile("Time left", "not known", pace_line(status))


def _pace(status: RunStatus, lanes: Sequence[Lane]) -> _Tile:
    if status.shards_per_second:
        return _Tile("Pace", pace_text(status.shards_per_second), ", ".join(rate_texts(status.rates)[:2]))
    if status.ended:
        done = sum(lane.points[-1].done for lane in lanes)
        if done:
            return _Tile("Pace", pace_text(done / _elapsed(lanes)), "on average, loading included")
    return _Tile("Pace", "not known")


def _cost(status: RunStatus, lanes: Sequence[Lane]) -> _Tile:
    fleet = status.fleet
    if fleet is None or fleet.spend_dollars is None:
        seconds = sum(lane.points[-1].at for lane in lanes)
        spent = show_duration(seconds) if lanes else "not known"
        return _Tile("Cost", spent, "of consumers' time; nothing is rented")
    notes = []
    if fleet.forecast_dollars and not status.ended:
        notes.append(f"${fleet.forecast_dollars:,.2f} forecast")
    if fleet.dollars_per_hour and not status.ended:
        notes.append(f"${fleet.dollars_per_hour:,.2f} an hour")
    if fleet.max_spend_dollars:
        notes.append(f"${fleet.max_spend_dollars:,.2f} cap")
    return _Tile("Cost", f"${fleet.spend_dollars:,.2f}", ", ".join(notes))


def notices(status: RunStatus, spell: Callable[[str], str]) -> h.Element:
    reason = status.reason
    if not reason and status.fleet and not status.ended:
        reason = status.fleet.note
    lines = []
    if reason:
        lines.append(h.pre(tabindex=0)[tail(reason, 8000)])
    for line in remarks(status):
        if line.startswith(COMMAND):
            lines.append(h.pre(".command")[spell(line).strip()])
        else:
            lines.append(h.p[with_code(line)])
    return h.section(".card.wide.notice", id="notices", hidden=not lines)[lines]


def with_code(advice: str) -> list[h.Node]:
    """Mark the parts between backticks as code."""
    return [h.code[part] if number % 2 else part for number, part in enumerate(advice.split("`"))]


def waits(status: RunStatus) -> h.Element:
    if status.state == RunState.RUNNING and not status.consumers and (status.lent or status.pool):
        body = [h.p(".verdict")[with_code(f"It is {pace_line(status).rstrip('.')}.")]]
    elif status.state == RunState.RUNNING and not status.consumers and not status.reason:
        body = [h.p(".verdict")["No consumer is at work."], h.p[with_code("Start `shardfleet consume`.")]]
    elif status.busy is not None and status.bottleneck:
        body = _bottleneck(status, status.busy, status.bottleneck)
    else:
        body = [h.p(".quiet")["Nothing is measured until the first call."]]
    return h.section(".card", id="waits")[h.h2["What the GPUs wait for"], body]


def _bottleneck(status: RunStatus, busy: float, bottleneck: str) -> list[h.Element]:
    recent: dict[str, float] = {}
    if not status.ended:
        for consumer in status.consumers:
            add_counts(recent, consumer.slot_shares)
    measured = shares_of(recent or status.slot_seconds)
    shares = {activity: measured[activity] for activity in ACTIVITIES if activity in measured}
    wait = ""
    if bottleneck != "handler":
        wait = f", {shares.get(bottleneck, 0):.0%} {ACTIVITY_NAMES.get(bottleneck, bottleneck)}"
    period = "Over the whole run."
    if recent:
        period = f"Over the last 30 seconds, for {plural(len(status.consumers), 'consumer')}."
    legend = [
        legend_item(activity, f"{share:.0%} {ACTIVITY_NAMES[activity]}")
        for activity, share in shares.items()
        if share >= 0.005
    ]
    return [
        h.p(".verdict")[h.b(id="busy")[f"{busy:.0%} busy"], wait],
        charts.bar(shares, 1, "Shares of the consumers' time"),
        h.ul(".keys")[legend],
        h.p(".advice")[with_code(WAITS.get(bottleneck, _KEPT_BUSY))],
        h.p(".quiet")[period],
    ]
