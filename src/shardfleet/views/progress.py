"""A progress bar on a terminal, and a plain line now and then anywhere else."""

import logging
import math
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from shardfleet.spec.status import RunStatus
from shardfleet.text.display import one_line
from shardfleet.views.summary import pace_line, step_line, tally_line

if TYPE_CHECKING:
    from shardfleet.views.progress_bars import ProgressBars

log = logging.getLogger(__name__)


class Progress:
    def __init__(self) -> None:
        self._bars: ProgressBars | None = None
        self._started = time.monotonic()
        self._told = -math.inf

    def __enter__(self) -> Callable[[RunStatus], None]:
        return self._update

    def __exit__(self, *_: object) -> None:
        if self._bars is not None:
            self._bars.close()

    def _update(self, status: RunStatus) -> None:
        if status.ended:
            return
        if sys.stderr.isatty() or self._bars is not None:
            self._draw(status)
            return
        now = time.monotonic()
        if now - self._told >= min(max(5, (now - self._started) / 10), 60):
            self._told = now
            log.info("%s: %s; %s", one_line(status.name), tally_line(status), pace_line(status))
            for name, step in status.steps.items():
                log.info("  %s: %s", name, step_line(step, is_bottleneck=name == status.bottleneck))

    def _draw(self, status: RunStatus) -> None:
        if self._bars is None:
            from shardfleet.views.progress_bars import ProgressBars  # rich is slow to import

            self._bars = ProgressBars()
        self._bars.draw(status)
