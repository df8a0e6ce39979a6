"""The functions that scripts and notebooks call: `execute`, `plan`, `publish` and `status`."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext

from shardfleet.api.checked_plans import forecast
from shardfleet.api.head_start import HeadStart
from shardfleet.api.publish import publishing
from shardfleet.api.result import PlanResult, RunResult
from shardfleet.api.run import LocalRun
from shardfleet.api.run_options import RunOptions
from shardfleet.api.wait import OnStatus
from shardfleet.output.records import Target
from shardfleet.planning.choices import Choices
from shardfleet.spec.errors import ShardfleetError, UsageError
from shardfleet.spec.python_terms import without_flags
from shardfleet.spec.run import Run
from shardfleet.usercode.notebook import in_a_file
from shardfleet.views.notebook import CellBar
from shardfleet.views.progress import Progress
from shardfleet.views.status import current_status


def execute(
    run: Run,
    *,
    gpus: str | None = None,
    keep_changed: bool = False,
    limit: int | None = None,
    head: int | None = None,
    retry_failed: bool = False,
    redo_changed: bool = False,
    overwrite: bool = False,
    share: bool = False,
) -> RunResult:
    """Do whatever the run still lacks, on this machine, and return how it ended.

    Failed shards raise no exception: look at the result's `state` and `failures`.
    """
    _require_a_run(run)
    with _errors_in_python_terms(run):
        choices = Choices(
            command="run",
            limit=limit,
            head=head,
            keep_changed=keep_changed,
            redo_changed=redo_changed,
            retry_failed=retry_failed,
            overwrite=overwrite,
        )
        options = RunOptions(choices, gpus, share)
    return execute_with(run, options)


def execute_with(run: Run, options: RunOptions) -> RunResult:
    with (
        _errors_in_python_terms(run),
        in_a_file(run) as run,
        closing(HeadStart(run, options)) as head_start,
        ExitStack() as servers,
        _progress() as on_status,
    ):
        return RunResult.of(LocalRun(run, options, head_start, servers, on_status).execute())


def _is_in_a_kernel() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _progress() -> AbstractContextManager[OnStatus]:
    """A bar in a notebook or on a terminal, and nothing anywhere else."""
    if _is_in_a_kernel():
        return closing(CellBar())
    if sys.stderr and sys.stderr.isatty():
        return Progress()
    return nullcontext(lambda status: None)


def plan(
    run: Run,
    *,
    head: int | None = None,
    keep_changed: bool = False,
    redo_changed: bool = False,
    retry_failed: bool = False,
) -> PlanResult:
    """What `execute` would keep, make, remake and remove, why, and at what price. It changes nothing."""
    _require_a_run(run)
    with _errors_in_python_terms(run):
        choices = Choices(
            head=head, keep_changed=keep_changed, redo_changed=redo_changed, retry_failed=retry_failed
        )
    return plan_with(run, choices)


def plan_with(run: Run, choices: Choices) -> PlanResult:
    with _errors_in_python_terms(run), in_a_file(run) as run:
        return PlanResult.of(forecast(run, choices))


def publish(
    run: Run, *, limit: int | None = None, keep_changed: bool = False, redo_changed: bool = False
) -> RunResult:
    """Queue the shards that have no output yet. Safe to repeat at any time."""
    _require_a_run(run)
    with _errors_in_python_terms(run):
        choices = Choices(limit=limit, keep_changed=keep_changed, redo_changed=redo_changed)
        with publishing(run, choices) as (_, published, _):
            return RunResult.of(published.status)


def status(run: Target) -> RunResult:
    """The state of a run, given the run or its output location. It starts no server."""
    with _errors_in_python_terms(run):
        return RunResult.of(current_status(run))


def _require_a_run(run: object) -> None:
    if not isinstance(run, Run):
        raise UsageError(
            f"A Run is needed, not {run!r:.80}.",
            'Give Run(handler=..., input=..., output=...), or Run.load("run.toml").',
        )


@contextmanager
def _errors_in_python_terms(run: Target) -> Iterator[None]:
    output = run.output_location if isinstance(run, Run) else os.fspath(run)
    try:
        yield
    except ShardfleetError as error:
        error.reword(lambda text: without_flags(text, output))
        raise
