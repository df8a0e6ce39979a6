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
from shardfleet.views.summary import pace_line, tally_line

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

    def _draw(self, status: RunStatus) -> None:
        if self._live is None:
            console = Console(stderr=True, markup=False, highlight=False, emoji=False)
            self._live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False)
            self._live.start()
        shards = status.shards
        under_way = sum(sum(consumer.shard_progress.values()) for consumer in status.consumers)
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(shards.total, shards.done + shards.failed + under_way, width=28)
        row.add_row(Text(one_line(status.name)[:24], style="bold"), bar, Text(tally_line(status)))
        self._live.update(Group(row, Text(pace_line(status), style="dim")), refresh=True)
