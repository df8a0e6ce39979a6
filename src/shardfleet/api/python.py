"""`execute`: the `run` command for scripts and notebooks."""

import sys
import time
from contextlib import ExitStack
from html import escape
from typing import Any

from shardfleet.api.local_run import LocalRuns
from shardfleet.api.publish import checked_plan, publish_plan
from shardfleet.api.result import RunResult
from shardfleet.output.records import Target
from shardfleet.planning.choices import Choices
from shardfleet.servers.finder import ServerFinder
from shardfleet.spec.run import Run
from shardfleet.spec.status import RunStatus
from shardfleet.usercode.notebook import in_a_file
from shardfleet.views.status import current_status
from shardfleet.views.summary import pace_line, tally_line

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
) -> RunResult:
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
            from shardfleet.views.progress import Progress

            local.on_status = stack.enter_context(Progress())
        return RunResult.of(local.execute(run))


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


def publish(run: Run, *, limit: int | None = None, keep_changed: bool = False) -> RunResult:
    """Queue the shards that have no output yet. Safe to repeat at any time."""
    with (
        checked_plan(run, Choices(limit, keep_changed)) as plan,
        ServerFinder(plan.records, run.stale_after).claimed() as access,
    ):
        return RunResult.of(publish_plan(plan, access.urls).status)


def status(run: Target) -> RunResult:
    """The state of a run, given the run or its output location. It starts no server."""
    return RunResult.of(current_status(run))
