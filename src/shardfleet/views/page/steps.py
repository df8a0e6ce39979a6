"""A pipeline's steps on its page: how far each is, what it runs on, and which is the bottleneck."""

from collections.abc import Callable

import htpy as h

from shardfleet.spec.status import RunState, RunStatus
from shardfleet.text.units import show_amount
from shardfleet.views.page import charts
from shardfleet.views.page.progress import state_label
from shardfleet.views.summary import step_pace, tally_line

Link = Callable[[str], str]  # from a step's name to the address of its own page


def steps_table(status: RunStatus, link: Link | None) -> h.Element:
    rows = [
        _row(name, step, link, is_bottleneck=name == status.bottleneck) for name, step in status.steps.items()
    ]
    return h.section(".card.wide", id="steps")[h.h2["Steps"], h.table(".steps")[h.tbody[rows]]]


def _row(name: str, step: RunStatus, link: Link | None, *, is_bottleneck: bool) -> h.Element:
    shards = step.shards
    started = {"done": shards.done, "failed": shards.failed, "running": shards.running}
    if step.state == RunState.RUNNING:
        note = step_pace(step)
    else:
        note = ", ".join(f"{show_amount(amount)} {counted}" for counted, amount in step.counts.items())
    reads = step.step and step.step.reads
    return h.tr(id=f"step-{name}")[
        h.td[
            h.a(href=link(name), id=f"link-{name}")[name] if link else h.b[name],
            h.p(".quiet")[f"reads {reads}"] if reads else None,
        ],
        h.td[state_label(step), h.p[h.b(id="bottleneck")["bottleneck"]] if is_bottleneck else None],
        h.td(".share")[charts.bar(started, shards.total, tally_line(step))],
        h.td[tally_line(step), h.p(".quiet")[note]],
    ]
