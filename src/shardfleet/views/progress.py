"""A progress bar on a terminal, and a plain line now and then anywhere else."""

import logging
import math
import sys
import time
from collections.abc import Callable

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from shardfleet.spec.status import RunStatus
from shardfleet.text.display import one_line
from shardfleet.views.summary import pace_line, step_line, tally_line

log = logging.getLogger(__name__)


class Progress:
    def __init__(self) -> None:
        self._live: Live | None = None
        self._started = time.monotonic()
        self._told = -math.inf

    def __enter__(self) -> Callable[[RunStatus], None]:
        return self._update

    def __exit__(self, *_: object) -> None:
        if self._live is not None:
            self._live.stop()

    def _update(self, status: RunStatus) -> None:
        if status.ended:
            return
        if sys.stderr.isatty() or self._live is not None:
            self._draw(status)
            return
        now = time.monotonic()
        if now - self._told >= min(max(5, (now - self._started) / 10), 60):
            self._told = now
            log.info("%s: %s; %s", one_line(status.name), tally_line(status), pace_line(status))
            for name, step in status.steps.items():
                log.info("  %s: %s", name, step_line(step, is_bottleneck=name == status.bottleneck))

    def _draw(self, status: RunStatus) -> None:
        if self._live is None:
            console = Console(stderr=True, markup=False, highlight=False, emoji=False)
            self._live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False)
            self._live.start()
        rows = Table.grid(padding=(0, 1))
        for name, one in (status.steps or {status.name: status}).items():
            text = step_line(one, is_bottleneck=False) if status.steps else tally_line(one)
            rows.add_row(Text(one_line(name)[:24], style="bold"), _bar_of(one), Text(text))
        self._live.update(Group(rows, Text(pace_line(status), style="dim")), refresh=True)


def _bar_of(status: RunStatus) -> ProgressBar:
    shards = status.shards
    under_way = sum(sum(consumer.shard_progress.values()) for consumer in status.consumers)
    return ProgressBar(shards.total, shards.done + shards.failed + under_way, width=28)
