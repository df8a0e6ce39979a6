"""Whole documents. They load nothing, and only the live one has a script."""

import hashlib
import time
from base64 import b64encode
from collections.abc import Callable, Sequence
from importlib.resources import files

from shardfleet.spec.errors import ShardfleetError
from shardfleet.spec.status import RunState, RunStatus
from shardfleet.spec.timeline import since_last_break
from shardfleet.views.overview import Overview
from shardfleet.views.page import charts, details, progress
from shardfleet.views.page.history import ActivityHistory
from shardfleet.views.page.markup import Child, Html, tag
from shardfleet.views.summary import tally_line

_STYLE, _SCRIPT = (
    Html((files("shardfleet.views.page") / name).read_text("utf-8")) for name in ("page.css", "page.js")
)
_STYLE_HASH, _SCRIPT_HASH = (
    b64encode(hashlib.sha256(one.encode()).digest()).decode() for one in (_STYLE, _SCRIPT)
)
POLICY = (
    f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; script-src 'sha256-{_SCRIPT_HASH}'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
)
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
    f'<meta http-equiv="Content-Security-Policy" content="{POLICY}"><link rel="icon" href="data:,">'
)
_MOODS: dict[str, str] = {
    RunState.RUNNING: "running", RunState.COMPLETE: "done", RunState.FAILED: "failed", RunState.BLOCKED: "failed",
}  # fmt: skip


def _document(title: str, sections: Sequence[Child], *, live: bool, ended: bool = False) -> bytes:
    body = tag(
        "body",
        tag("p.stale", id="stale", role="status", hidden=""),
        tag("main", sections, data_ended="" if ended else None),
        tag("script", _SCRIPT) if live else None,
    )
    head = tag("head", _HEAD, tag("title", f"{title} · shardfleet"), tag("style", _STYLE))
    return ("<!doctype html>" + tag("html", head, body, lang="en")).encode()


def _state(status: RunStatus, **attributes: str) -> Html:
    return tag(f"span.state.{_MOODS.get(status.state, 'held')}", status.state.replace("_", " "), **attributes)


def _header(*title: Child, note: str = "", aside: str = "") -> Html:
    return tag(
        "header.wide",
        tag("div", tag("p.brand", "shardfleet"), tag("h1", title), tag("p.quiet", note)),
        tag("p.quiet", aside, id="as-of"),
        id="header",
    )


def run_page(view: Overview, spell: Callable[[str], str], *, live: bool) -> bytes:
    """`spell` puts the user's own words for RUN in a command."""
    status, lanes = view.status, since_last_break(view.timeline.lanes)
    history = ActivityHistory(lanes, view.at)
    when = time.strftime("%H:%M:%S %Z" if live else "%Y-%m-%d %H:%M:%S %Z", time.localtime(view.at))
    as_of = f"As of {when}" if live else f"Saved {when}. This copy does not update."
    failures, slowest = details.failures(view, spell), details.slowest(view)
    sections = [
        _header(status.name, _state(status, id="state"), note=status.output, aside=as_of),
        progress.how_far(status, lanes, view.at),
        progress.notices(status, spell),
        progress.waits(status),
        history.throughput(),
        history.consumers(status),
        slowest,
        failures,
        details.first_rows(view),
        details.events(view),
    ]
    title = f"{status.shards.done:,}/{status.shards.total:,} {status.name}"
    return _document(title, sections, live=live, ended=status.ended)


def runs_page(statuses: Sequence[RunStatus], link: Callable[[RunStatus], str]) -> bytes:
    rows = [
        tag(
            "tr",
            tag("td", tag("a", one.name, href=link(one), id=f"run-{one.run_id}")),
            tag("td", _state(one)),
            tag("td.share", charts.bar({"done": one.shards.done}, one.shards.total, tally_line(one))),
            tag("td", tally_line(one)),
        )
        for one in statuses
    ]
    none = progress.with_code("No server has a run. To read one from its output: `shardfleet ui RUN`.")
    body = tag("table", tag("tbody", rows)) if rows else tag("p.quiet", none)
    return _document("Runs", [_header("Runs"), tag("section.card.wide", body, id="runs")], live=True)


def error_page(error: ShardfleetError) -> bytes:
    section = tag("section.card.wide.notice", tag("pre", str(error), id="problem"), id="error")
    return _document("No data", [_header("No data"), section], live=True)
