"""Several runs in a line each, for the terminal and the page alike."""

from collections.abc import Sequence
from typing import NamedTuple

from shardfleet.spec.failure import summary_of
from shardfleet.spec.pool import Wait
from shardfleet.spec.status import RunState, RunStatus
from shardfleet.text.display import one_line
from shardfleet.views.summary import pace_line

_NONE = "-"
_LONGEST_NOTE = 200


class ListedRun(NamedTuple):
    run: str
    state: str
    pool: str
    owner: str
    priority: str
    cards: str
    consumers: str
    place: str
    shards: str
    note: str


def listed(status: RunStatus) -> ListedRun:
    pool = status.pool
    return ListedRun(
        run=one_line(status.name),
        state=status.state,
        pool=one_line(pool.name) if pool else _NONE,
        owner=one_line(pool.owner) if pool else _NONE,
        priority=str(pool.priority) if pool else _NONE,
        cards=_NONE if status.ended else str(status.cards),
        consumers=_NONE if status.ended else str(len(status.live_consumers)),
        place=str(pool.place) if pool and pool.place else _NONE,
        shards=f"{status.shards.done:,}/{status.shards.total:,}",
        note=_note_on(status)[:_LONGEST_NOTE],
    )


def _note_on(status: RunStatus) -> str:
    if status.state == RunState.RUNNING:
        return "waiting in line" if status.pool and status.pool.wait == Wait.IN_LINE else pace_line(status)
    if status.reason:
        return one_line(summary_of(status.reason.partition(":\n")[2] or status.reason))
    return one_line(status.output)


def table_lines(statuses: Sequence[RunStatus]) -> list[str]:
    rows = [[name.upper() for name in ListedRun._fields], *map(listed, statuses)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
