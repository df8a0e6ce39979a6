"""The bottom of the page: slow shards, failures, the first rows, and events."""

import reprlib
import shlex
from collections.abc import Callable

import htpy as h

from shardfleet.output.records import key_of
from shardfleet.spec.status import RunState
from shardfleet.text.redaction import redact_values
from shardfleet.text.units import plural, show_duration
from shardfleet.views.failures import FailureGroup
from shardfleet.views.overview import Overview
from shardfleet.views.page import charts
from shardfleet.views.page.progress import clock, with_code
from shardfleet.views.page.text import shortened, tail

_MOST_SLOW_SHARDS = 6
_MOST_GROUPS = 30
_MOST_COLUMNS = 24
_MOST_EVENTS = 10


def slowest(view: Overview) -> h.Element:
    shards = view.timeline.slowest[:_MOST_SLOW_SHARDS]
    body = [h.p(".quiet")["None is on record."]]
    if shards:
        _, longest = shards[0]
        rows = [
            h.tr[
                h.td(".id")[shortened(shard, 200)],
                h.td(".share")[charts.bar({"running": seconds}, longest, show_duration(seconds))],
                h.td(".number")[show_duration(seconds)],
            ]
            for shard, seconds in shards
        ]
        body = [h.table[h.tbody[rows]]]
    if median := view.status.median_shard_seconds:
        body.append(h.p(".quiet")[f"Recent shards took {show_duration(median)} at the median."])
    return h.section(".card", id="slowest")[h.h2["Slowest shards"], body]


def _id(name: str, step: str | None) -> str:
    """A pipeline's page has such a section for each step."""
    return f"{name}-{step}" if step else name


def _title(text: str, step: str | None) -> h.Element:
    return h.h2[f"{step}: {text.lower()}" if step else text]


def failures(view: Overview, spell: Callable[[str], str], step: str | None = None) -> h.Element:
    groups = view.groups[:_MOST_GROUPS]
    status = view.status
    failed_rows = int(status.counts.get("rows_failed", 0)) if "rows_in" in status.counts else 0
    unlisted = status.shards.failed + failed_rows - sum(group.shards + group.rows for group in groups)
    body = [_group(group, view, spell, step) for group in groups]
    if unlisted > 0:
        rest = f"{unlisted:,} more are not shown here; `shardfleet failures` lists them all."
        body.append(h.p(".quiet")[with_code(rest)])
    if not body:
        body.append(h.p(".quiet")["No shard or row has failed."])
    if step:
        return h.section(".card.wide", id=_id("failures", step), hidden=not groups)[
            _title("Failures", step), body
        ]
    return h.section(".card", id="failures")[h.h2["Failures"], body]


def _group(group: FailureGroup, view: Overview, spell: Callable[[str], str], step: str | None) -> h.Element:
    with_details = [one for one in group.examples if (one.shard, one.row) in view.faults]
    first = with_details[0] if with_details else group.examples[0]
    amounts = {"shard": group.shards, "row": group.rows}
    counts = " and ".join(plural(amount, unit) for unit, amount in amounts.items() if amount)
    places = [one.shard if one.row is None else f"{one.row} in {one.shard}" for one in group.examples]
    more = group.shards + group.rows - len(places)
    name = _id(f"failure-{key_of(group.kind)}", step)
    shard_id = f"{step}/{first.shard}" if step else first.shard
    texts = []
    if failure := view.faults.get((first.shard, first.row)):
        for title, text in (("Traceback", failure.error), ("Log", failure.log)):
            if text.strip():
                texts += [h.h3[title], h.pre(tabindex=0, id=f"{name}-{title}")[tail(text, 12_000)]]
    return h.details(".failure", id=name)[
        h.summary(id=f"{name}-summary")[h.b(".bad")[counts], h.code[shortened(first.error, 300)]],
        h.p(".id")[
            ", ".join(shortened(place, 200) for place in places),
            f" and {more:,} more" if more else "",
        ],
        texts,
        h.h3["To repeat it"],
        h.pre(".command")[f"{spell('shardfleet try RUN')} --shard {shlex.quote(shard_id)}"],
    ]


def _cell(value: object) -> str:
    value = redact_values(value)
    if isinstance(value, str):
        return shortened(value, 240)
    if isinstance(value, list) and len(value) > 4 and all(isinstance(one, float) for one in value[:4]):
        first_numbers = ", ".join(f"{one:.3g}" for one in value[:4])
        return f"[{first_numbers}, …] ({len(value):,})"
    brief = reprlib.Repr()
    brief.maxlist = 4
    brief.maxstring = brief.maxother = 60
    return shortened(brief.repr(value), 240)


def first_rows(view: Overview, step: str | None = None) -> h.Element:
    body = [h.p(".quiet")["There is no output to show yet."]]
    if preview := view.preview:
        remark = "" if preview.rows else " is empty, or is not text or a table."
        body = [h.p(".quiet")[preview.name, remark]]
        names = dict.fromkeys(name for row in preview.rows for name in row)
        columns = list(names)[:_MOST_COLUMNS]
        if columns:
            head = h.tr[[h.th(scope="col")[shortened(name, 80)] for name in columns]]
            rows = []
            for row in preview.rows:
                cells = [h.td[_cell(row.get(name, ""))] for name in columns]
                rows.append(h.tr[cells])
            table = h.table(".rows")[h.thead[head], h.tbody[rows]]
            body.append(h.div(".scroll", tabindex=0, id=_id("rows-box", step))[table])
    return h.section(".card.wide", id=_id("rows", step))[_title("First rows of output", step), body]


def events(view: Overview) -> h.Element:
    notable = [one for one in view.status.events if one.kind not in (RunState.RUNNING, RunState.COMPLETE)]
    rows = []
    for event in reversed(notable[-_MOST_EVENTS:]):
        first_line = event.message.partition("\n")[0]
        rows.append(h.tr[h.td(".number")[clock(event.at, view.at)], h.td[shortened(first_line, 300)]])
    table = h.table(".events")[h.tbody[rows]]
    return h.section(".card.wide", id="events", hidden=not rows)[h.h2["Events"], table]
