"""A progress bar in a notebook's cell."""

import sys
import time
from html import escape
from typing import Any

from shardfleet.spec.status import RunStatus
from shardfleet.views.summary import pace_line, tally_line

_REDRAW = 0.5


class CellBar:
    """Plain HTML, which needs no widgets."""

    def __init__(self) -> None:
        self._handle: Any = sys.modules["IPython.display"].DisplayHandle()
        self._handle.display({"text/plain": "Starting, and loading the handler..."}, raw=True)
        self._drawn = 0.0

    def __call__(self, status: RunStatus) -> None:
        if time.monotonic() - self._drawn < _REDRAW:
            return
        self._drawn = time.monotonic()
        shards = status.shards
        text = f"{tally_line(status)}; {pace_line(status)}"
        bar = f'<progress value="{shards.done + shards.failed}" max="{shards.total}"></progress>'
        self._handle.update({"text/html": f"{bar} {escape(text)}", "text/plain": text}, raw=True)

    def close(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)
