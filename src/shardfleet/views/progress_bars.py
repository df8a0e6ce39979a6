"""A run's progress as bars on a terminal."""

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from shardfleet.spec.status import RunStatus
from shardfleet.text.display import one_line
from shardfleet.views.summary import pace_line, step_line, tally_line


class ProgressBars:
    def __init__(self) -> None:
        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False)
        self._live.start()

    def close(self) -> None:
        self._live.stop()

    def draw(self, status: RunStatus) -> None:
        rows = Table.grid(padding=(0, 1))
        for name, one in (status.steps or {status.name: status}).items():
            text = step_line(one, is_bottleneck=False) if status.steps else tally_line(one)
            rows.add_row(Text(one_line(name)[:24], style="bold"), _bar_of(one), Text(text))
        self._live.update(Group(rows, Text(pace_line(status), style="dim")), refresh=True)


def _bar_of(status: RunStatus) -> ProgressBar:
    shards = status.shards
    under_way = sum(sum(consumer.shard_progress.values()) for consumer in status.consumers)
    return ProgressBar(shards.total, shards.done + shards.failed + under_way, width=28)
