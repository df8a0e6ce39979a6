"""Whole HTML documents. They load no other file, and only the live ones have a script."""

import hashlib
import time
from base64 import b64encode
from collections.abc import Callable, Sequence
from importlib.resources import files

import htpy as h
from markupsafe import Markup

from shardfleet.spec.errors import ShardfleetError
from shardfleet.spec.status import RunStatus
from shardfleet.spec.timeline import since_last_break
from shardfleet.views.overview import Overview
from shardfleet.views.page import charts, details, progress
from shardfleet.views.page.history import ActivityHistory
from shardfleet.views.page.steps import Link, steps_table
from shardfleet.views.page.text import render_masked
from shardfleet.views.run_list import listed
from shardfleet.views.summary import tally_line


def _policy_hash(source: str) -> str:
    return "sha256-" + b64encode(hashlib.sha256(source.encode()).digest()).decode()


_STYLE = (files("shardfleet.views.page") / "page.css").read_text("utf-8")
_SCRIPT = (files("shardfleet.views.page") / "page.js").read_text("utf-8")
POLICY = (
    f"default-src 'none'; style-src '{_policy_hash(_STYLE)}'; script-src '{_policy_hash(_SCRIPT)}'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
)


def _document(title: str, sections: h.Node, *, live: bool, ended: bool = False) -> bytes:
    # The style and the script come with their tags, so that they are not masked as text.
    head = h.head[
        h.meta(charset="utf-8"),
        h.meta(name="viewport", content="width=device-width,initial-scale=1"),
        h.meta(http_equiv="Content-Security-Policy", content=POLICY),
        h.link(rel="icon", href="data:,"),
        h.title[f"{title} · shardfleet"],
        Markup(f"<style>{_STYLE}</style>"),
    ]
    body = h.body[
        h.p(".stale", id="stale", role="status", hidden=True),
        h.main(data_ended=ended)[sections],
        Markup(f"<script>{_SCRIPT}</script>") if live else None,
    ]
    return render_masked(h.html(lang="en")[head, body]).encode()


def _header(*title: h.Node, note: str = "", aside: str = "") -> h.Element:
    return h.header(".wide", id="header")[
        h.div[h.p(".brand")["shardfleet"], h.h1[title], h.p(".quiet")[note]],
        h.p(".quiet", id="as-of")[aside],
    ]


def run_page(view: Overview, spell: Callable[[str], str], *, live: bool, link: Link | None = None) -> bytes:
    """Render one run's page. `spell` replaces RUN in a command with the words that the user named it by."""
    status = view.status
    local_time = time.localtime(view.at)
    if live:
        as_of = time.strftime("As of %H:%M:%S %Z", local_time)
    else:
        as_of = time.strftime("Saved %Y-%m-%d %H:%M:%S %Z. This copy does not update.", local_time)
    sections = [
        _header(status.name, progress.state_label(status, id="state"), note=status.output, aside=as_of),
        *(_of_a_pipeline(view, spell, link) if view.steps else _of_one_run(view, spell)),
        details.events(view),
    ]
    title = f"{status.shards.done:,}/{status.shards.total:,} {status.name}"
    return _document(title, sections, live=live, ended=status.ended)


def _of_one_run(view: Overview, spell: Callable[[str], str]) -> list[h.Element]:
    status = view.status
    lanes = since_last_break(view.timeline.lanes)
    history = ActivityHistory(lanes, view.at)
    return [
        progress.how_far(status, lanes, view.at),
        progress.notices(status, spell),
        progress.waits(status),
        history.throughput(),
        history.consumers(status),
        details.slowest(view),
        details.failures(view, spell),
        details.first_rows(view),
    ]


def _of_a_pipeline(view: Overview, spell: Callable[[str], str], link: Link | None) -> list[h.Element]:
    lanes = since_last_break([lane for step in view.steps.values() for lane in step.timeline.lanes])
    return [
        progress.how_far(view.status.model_copy(update={"counts": {}}), lanes, view.at),
        progress.notices(view.status, spell),
        steps_table(view.status, link),
        *(details.failures(step, spell, name) for name, step in view.steps.items()),
        *(details.first_rows(step, name) for name, step in view.steps.items()),
    ]


def _listed_run(status: RunStatus, address: str) -> h.Element:
    row = listed(status)
    return h.tr[
        h.td[h.a(href=address, id=f"run-{status.run_id}")[status.name]],
        h.td[progress.state_label(status)],
        [
            h.td(".brief")[text]
            for text in (row.pool, row.owner, row.priority, row.cards, row.consumers, row.place)
        ],
        h.td(".share")[charts.bar({"done": status.shards.done}, status.shards.total, tally_line(status))],
        h.td[tally_line(status), h.p(".quiet")[progress.with_code(row.note)]],
    ]


def runs_page(statuses: Sequence[RunStatus], link: Callable[[RunStatus], str]) -> bytes:
    headings = ("Run", "State", "Pool", "Owner", "Priority", "Cards", "Consumers", "Place", "Shards", "")
    if statuses:
        body = h.table(".runs")[
            h.thead[h.tr[[h.th[heading] for heading in headings]]],
            h.tbody[[_listed_run(status, link(status)) for status in statuses]],
        ]
    else:
        advice = "No server has a run. To read one from its output: `shardfleet ui RUN`."
        body = h.p(".quiet")[progress.with_code(advice)]
    return _document("Runs", [_header("Runs"), h.section(".card.wide", id="runs")[body]], live=True)


def error_page(error: ShardfleetError) -> bytes:
    section = h.section(".card.wide.notice", id="error")[h.pre(id="problem")[str(error)]]
    return _document("No data", [_header("No data"), section], live=True)
