"""The functions that scripts and notebooks call: `execute`, `publish` and `status`."""

import sys
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext

from shardfleet.api.publish import publishing
from shardfleet.api.result import RunResult
from shardfleet.api.run import LocalRun, RunOptions
from shardfleet.api.wait import OnStatus
from shardfleet.output.records import Target
from shardfleet.planning.choices import Choices
from shardfleet.spec.run import Run
from shardfleet.usercode.notebook import in_a_file
from shardfleet.views.notebook import CellBar
from shardfleet.views.status import current_status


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

    Failed shards raise no exception: look at the result's `state` and `failures`.
    """
    choices = Choices(limit, keep_changed, redo_changed, retry_failed, overwrite, runs_here=True)
    with in_a_file(run) as run, ExitStack() as servers, _progress() as on_status:
        status = LocalRun(run, RunOptions(choices, gpus, share), servers, on_status).execute()
    return RunResult.of(status)


def _is_in_a_kernel() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _progress() -> AbstractContextManager[OnStatus]:
    """A bar in a notebook or on a terminal, and nothing anywhere else."""
    if _is_in_a_kernel():
        return closing(CellBar())
    if sys.stderr and sys.stderr.isatty():
        from shardfleet.views.progress import Progress  # rich is slow to import

        return Progress()
    return nullcontext(lambda status: None)


def publish(run: Run, *, limit: int | None = None, keep_changed: bool = False) -> RunResult:
    """Queue the shards that have no output yet. Safe to repeat at any time."""
    with publishing(run, Choices(limit, keep_changed)) as (_, published, _):
        return RunResult.of(published.status)


def status(run: Target) -> RunResult:
    """The state of a run, given the run or its output location. It starts no server."""
    return RunResult.of(current_status(run))
