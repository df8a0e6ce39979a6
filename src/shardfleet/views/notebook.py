"""A progress bar in a notebook's cell."""

import sys
import time
from html import escape
from typing import Any

from shardfleet.spec.status import RunStatus
from shardfleet.views.summary import pace_line, step_line, tally_line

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
        lines = [(status, f"{tally_line(status)}; {pace_line(status)}")]
        lines += [
            (step, f"{name}: {step_line(step, is_bottleneck=False)}") for name, step in status.steps.items()
        ]
        html = "<br>".join(f"{_bar_of(one)} {escape(text)}" for one, text in lines)
        self._handle.update({"text/html": html, "text/plain": "\n".join(text for _, text in lines)}, raw=True)

    def close(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)


def _bar_of(status: RunStatus) -> str:
    shards = status.shards
    return f'<progress value="{shards.done + shards.failed}" max="{shards.total}"></progress>'
