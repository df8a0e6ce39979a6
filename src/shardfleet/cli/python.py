"""`execute`: the `run` command for scripts and notebooks."""

import sys
import time
from contextlib import ExitStack
from html import escape
from typing import Any

from shardfleet.handler.notebook import in_a_file
from shardfleet.model.choices import Choices
from shardfleet.model.run import Run
from shardfleet.model.status import RunStatus
from shardfleet.model.words import pace_line, tally_line
from shardfleet.runs.local_run import LocalRuns

_REDRAW = 0.5


def execute(
    run: Run,
    *,
    gpus: str | None = None,
    keep_changed: bool = False,
    limit: int | None = None,
    retry_failed: bool = False,
    redo_changed: bool = False,
    overwrite: bool = False,
    share: bool = False,
) -> RunStatus:
    """Do whatever the run still lacks, on this machine, and return how it ended.

    Failed shards are no exception: look at the result's `state` and `failures`.
    """
    with in_a_file(run) as run, ExitStack() as stack:
        choices = Choices(limit, keep_changed, redo_changed, retry_failed, overwrite, runs_here=True)
        local = LocalRuns(stack, gpus, choices, share)
        if _is_in_a_kernel():
            local.on_status = bar = _CellBar()
            stack.callback(bar.close)
        elif sys.stderr and sys.stderr.isatty():
            from shardfleet.cli.progress import Progress

            local.on_status = stack.enter_context(Progress())
        return local.execute(run)


def _is_in_a_kernel() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class _CellBar:
    """Plain HTML, which needs no widgets."""

    def __init__(self) -> None:
        self._handle: Any = sys.modules["IPython.display"].DisplayHandle()
        self._handle.display({"text/plain": "Starting, and loading the handler..."}, raw=True)
        self._drawn = 0.0

    def __call__(self, status: RunStatus) -> None:
        if time.monotonic() - self._drawn < _REDRAW:
            return
        self._drawn, shards = time.monotonic(), status.shards
        text = f"{tally_line(status)}; {pace_line(status)}"
        bar = (
            f'<progress value="{shards.done + shards.failed}" max="{shards.total}"></progress> {escape(text)}'
        )
        self._handle.update({"text/html": bar, "text/plain": text}, raw=True)

    def close(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)
