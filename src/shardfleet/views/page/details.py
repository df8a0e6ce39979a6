"""The bottom of the page: slow shards, failures, the first rows, and events."""

import reprlib
import shlex
from collections.abc import Callable
from itertools import islice

from shardfleet.output.records import key_of
from shardfleet.spec.status import RunState
from shardfleet.text.redaction import redact_values
from shardfleet.text.units import plural, show_duration
from shardfleet.views.failures import FailureGroup
from shardfleet.views.overview import Overview
from shardfleet.views.page import charts
from shardfleet.views.page.markup import Child, Html, shortened, tag, tail
from shardfleet.views.page.progress import clock, with_code

_MOST_GROUPS = 30
_MOST_COLUMNS = 24
_EVENTS = 10


def slowest(view: Overview) -> Html:
    shards, median = view.timeline.slowest, view.status.median_shard_seconds
    rows = [
        tag(
            "tr",
            tag("td.id", shortened(shard, 200)),
            tag("td.share", charts.bar({"running": seconds}, shards[0][1], show_duration(seconds))),
            tag("td.number", show_duration(seconds)),
        )
        for shard, seconds in shards[:6]
    ]
    return tag(
        "section.card",
        tag("h2", "Slowest shards"),
        tag("table", tag("tbody", rows)) if rows else tag("p.quiet", "None is on record."),
        tag("p.quiet", f"Recent shards took {show_duration(median)} at the median.") if median else None,
        id="slowest",
    )


def failures(view: Overview, spell: Callable[[str], str]) -> Html:
    groups, status = view.groups[:_MOST_GROUPS], view.status
    failed_rows = int(status.counts.get("rows_failed", 0)) if "rows_in" in status.counts else 0
    unlisted = status.shards.failed + failed_rows - sum(group.shards + group.rows for group in groups)
    rest = f"{unlisted:,} more are not shown here; `shardfleet failures` lists them all."
    return tag(
        "section.card",
        tag("h2", "Failures"),
        [_group(group, view, spell) for group in groups],
        tag("p.quiet", with_code(rest)) if unlisted > 0 else None,
        None if groups or unlisted > 0 else tag("p.quiet", "No shard or row has failed."),
        id="failures",
    )


def _group(group: FailureGroup, view: Overview, spell: Callable[[str], str]) -> Html:
    first = max(group.examples, key=lambda one: (one.shard, one.row) in view.faults)
    failure = view.faults.get((first.shard, first.row))
    counts = " and ".join(plural(n, what) for what, n in (("shard", group.shards), ("row", group.rows)) if n)
    places = [one.shard if one.row is None else f"{one.row} in {one.shard}" for one in group.examples]
    more = group.shards + group.rows - len(places)
    texts = {"Traceback": failure.error, "Log": failure.log} if failure else {}
    name = f"failure-{key_of(group.kind)}"
    return tag(
        "details.failure",
        tag("summary", tag("b.bad", counts), tag("code", shortened(first.error, 300)), id=f"{name}-summary"),
        tag(
            "p.id",
            ", ".join(shortened(place, 200) for place in places),
            f" and {more:,} more" if more else "",
        ),
        (
            (tag("h3", title), tag("pre", tail(text, 12_000), tabindex=0, id=f"{name}-{title}"))
            for title, text in texts.items()
            if text.strip()
        ),
        tag("h3", "To repeat it"),
        tag("pre.command", f"{spell('shardfleet try RUN')} --shard {shlex.quote(first.shard)}"),
        id=name,
    )


def _cell(value: object) -> str:
    value, brief = redact_values(value), reprlib.Repr()
    brief.maxlist, brief.maxstring, brief.maxother = 4, 60, 60
    if isinstance(value, list) and len(value) > 4 and all(isinstance(one, float) for one in value[:4]):
        return f"[{', '.join(f'{one:.3g}' for one in value[:4])}, …] ({len(value):,})"
    return shortened(value if isinstance(value, str) else brief.repr(value), 240)


def first_rows(view: Overview) -> Html:
    body: list[Child] = [tag("p.quiet", "There is no output to show yet.")]
    if preview := view.preview:
        body = [tag("p.quiet", preview.name, "" if preview.rows else " is empty, or is not text or a table.")]
        if columns := [*islice(dict.fromkeys(name for row in preview.rows for name in row), _MOST_COLUMNS)]:
            head = tag("thead", tag("tr", (tag("th", shortened(name, 80), scope="col") for name in columns)))
            rows = (
                tag("tr", (tag("td", _cell(row.get(name, ""))) for name in columns)) for row in preview.rows
            )
            body.append(
                tag("div.scroll", tag("table.rows", head, tag("tbody", rows)), tabindex=0, id="rows-box")
            )
    return tag("section.card.wide", tag("h2", "First rows of output"), body, id="rows")


def events(view: Overview) -> Html:
    news = [one for one in view.status.events if one.kind not in (RunState.RUNNING, RunState.COMPLETE)]
    rows = [
        tag(
            "tr",
            tag("td.number", clock(one.at, view.at)),
            tag("td", shortened(one.message.partition("\n")[0], 300)),
        )
        for one in reversed(news[-_EVENTS:])
    ]
    table = tag("table.events", tag("tbody", rows))
    return tag("section.card.wide", tag("h2", "Events"), table, id="events", hidden=None if rows else "")
