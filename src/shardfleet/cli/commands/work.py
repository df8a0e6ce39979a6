"""Commands that do a run's work."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardfleet.api.run_options import RunOptions
from shardfleet.cli import invocation
from shardfleet.cli.commands.page import live_page
from shardfleet.cli.flags import GpusOption, Keys, RunArgument, load_run, takes_run_keys
from shardfleet.cli.signals import TerminatedError
from shardfleet.cli.terminal import show, tell
from shardfleet.planning.choices import Choices
from shardfleet.spec.errors import ExitStatus
from shardfleet.text.units import plural

if TYPE_CHECKING:
    from shardfleet.spec.run import Run
    from shardfleet.spec.status import RunStatus
    from shardfleet.views.page.server import LivePage


KeepChanged = Annotated[
    bool, typer.Option("--keep-changed", help="Keep the old results of changed inputs or code.")
]
RedoChanged = Annotated[bool, typer.Option("--redo-changed", help="Remake results that are out of date.")]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Try failed shards and rows again.")]
Head = Annotated[int | None, typer.Option(min=1, metavar="N", help="Give the model only the first N rows.")]


def _trial_flags(limit: int | None, head: int | None) -> list[str]:
    if head:
        return ["--head", str(head)]
    return ["--limit", str(limit)] if limit else []


def _shared_token() -> str | None:
    from shardfleet.servers.shared.secret import load_secret

    secret = load_secret(create=True)
    return secret.token if secret else None


@takes_run_keys()
def run(
    keys: Keys,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN", help="Run files, done in order.", show_default=False),
    ] = None,
    gpus: GpusOption = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Do only N more shards.")] = None,
    head: Head = None,
    retry_failed: RetryFailed = False,
    redo_changed: RedoChanged = False,
    keep_changed: KeepChanged = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Delete what shardfleet made there, and start afresh.")
    ] = False,
    share: Annotated[
        bool, typer.Option("--share", help="Work together with every other host that gives this command.")
    ] = False,
) -> None:
    """Do a whole run on this machine. Repeat the command to resume.

    \b
    Examples:
      shardfleet run --handler h.py:f --input 'in/*.txt' --output out
      shardfleet run embed.toml --gpus 0,1 --tuning batch_size=32
      shardfleet run embed.toml --head 20
      shardfleet run clean.toml embed.toml
      shardfleet run embed.toml --share
    """
    choices = Choices(
        command="run",
        limit=limit,
        head=head,
        keep_changed=keep_changed,
        redo_changed=redo_changed,
        retry_failed=retry_failed,
        overwrite=overwrite,
    )
    options = RunOptions(choices, gpus, share, echo=tell)
    runs = [(file, load_run(file, keys)) for file in files] if files else [(None, load_run(None, keys))]
    invocation.current.files = files or ()
    invocation.current.run_flags = ["--gpus", gpus] if gpus else []
    invocation.current.trial_flags = _trial_flags(limit, head)
    try:
        with _page_on_a_terminal(share) as page:
            exit_status = _run_in_order(runs, options, page)
    except KeyboardInterrupt:
        if overwrite:
            tell("Leave out --overwrite to resume.")
        if any(run.pool for _, run in runs):
            tell(
                f"The pool goes on with what was published. To stop that:\n{invocation.suggested('cancel RUN')}"
            )
        raise
    raise typer.Exit(exit_status)


@contextmanager
def _page_on_a_terminal(share: bool) -> Iterator["LivePage | None"]:
    if not sys.stderr.isatty():
        yield None
        return
    page = live_page(token=_shared_token() if share else None)
    with page.served() as address:
        print(f"Watch it at {address}", file=sys.stderr)  # `tell` would mask the token
        yield page
        page.let_viewer_see_the_end()


def _run_in_order(
    runs: Sequence[tuple[str | None, "Run"]], options: RunOptions, page: "LivePage | None"
) -> int:
    """Stop at the first run that does not complete, since the next may read its outputs. Returns the exit status."""
    from shardfleet.spec.status import RunState

    with ExitStack() as servers:
        for file, run in runs:
            invocation.current.stage = file
            if page:
                page.target = run
            status = _run_one(run, options, servers)
            if options.choices.is_partial and status.state == RunState.PARTIAL:
                return status.exit_status
            if status.state not in (RunState.COMPLETE, RunState.COMPLETE_WITH_FAILURES):
                return status.exit_status or ExitStatus.STOPPED
    return ExitStatus.OK


def _run_one(run: "Run", options: RunOptions, servers: ExitStack) -> "RunStatus":
    from shardfleet.api.head_start import HeadStart

    started = time.monotonic()
    with closing(HeadStart(run, options)) as head_start:
        # Only now, while the consumers do their own imports.
        from shardfleet.api.run import LocalRun
        from shardfleet.cli.status_text import summary_lines
        from shardfleet.views.progress import Progress

        with Progress() as on_status:
            status = LocalRun(run, options, head_start, servers, on_status).execute()
    show(summary_lines(status, time.monotonic() - started))
    return status


@takes_run_keys()
def plan(
    keys: Keys,
    file: RunArgument = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    head: Head = None,
    retry_failed: RetryFailed = False,
    redo_changed: RedoChanged = False,
    keep_changed: KeepChanged = False,
) -> None:
    """Show what `run` would keep, make, remake and remove, why, and the price. It changes nothing.

    \b
    Examples:
      shardfleet plan embed.toml
      shardfleet plan embed.toml --retry-failed --json
    """
    run = load_run(file, keys)

    from shardfleet.api.checked_plans import forecast
    from shardfleet.views.plan_text import plan_heading, plan_lines

    choices = Choices(
        head=head, keep_changed=keep_changed, redo_changed=redo_changed, retry_failed=retry_failed
    )
    found = forecast(run, choices)
    show([found.model_dump_json(indent=2)] if as_json else [plan_heading(found), *plan_lines(found)])


@takes_run_keys()
def publish(
    keys: Keys,
    file: RunArgument = None,
    wait: Annotated[bool, typer.Option("--wait", help="Show progress until the run ends.")] = False,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Queue only N shards for now.")
    ] = None,
    redo_changed: RedoChanged = False,
    keep_changed: KeepChanged = False,
    import_handler: Annotated[
        bool, typer.Option("--check-handler/--no-check-handler", help="Import the handler here first.")
    ] = True,
) -> None:
    """Queue the shards that have no output yet. Safe to repeat at any time.

    \b
    Examples:
      shardfleet publish embed.toml
      shardfleet publish embed.toml --limit 5 --wait
      shardfleet publish embed.toml --pool gpus --priority 5
    """
    run = load_run(file, keys)
    from shardfleet.api.publish import publishing
    from shardfleet.cli.status_text import summary_lines
    from shardfleet.spec.pool import Wait
    from shardfleet.spec.status import RunState
    from shardfleet.views.caveats import with_caveats
    from shardfleet.views.summary import pace_line, tally_line

    invocation.current.trial_flags = _trial_flags(limit, None)
    choices = Choices(limit=limit, keep_changed=keep_changed, redo_changed=redo_changed)
    with publishing(run, choices, import_handler=import_handler) as (plans, published, access):
        status = published.status
        where = f"for the pool {run.pool}, on {access.urls}" if run.pool else f"on {access.urls}"
        show([f"Queued {plural(published.queued, 'shard')} {where}", f"  {tally_line(status)}"])
        if status.pool and status.pool.wait == Wait.NO_HOSTS:
            show([f"  {pace_line(status)}"])
        if wait:
            from shardfleet.api.wait import wait_for_end
            from shardfleet.views.progress import Progress

            with Progress() as on_status:
                status = wait_for_end(run, access, on_status)
    if wait or status.state != RunState.RUNNING:
        show(summary_lines(with_caveats(status, plans)))
    if wait or status.ended:
        raise typer.Exit(status.exit_status)


@takes_run_keys()
def consume(
    keys: Keys,
    file: RunArgument = None,
    gpus: GpusOption = None,
    forever: Annotated[bool, typer.Option("--forever", help="Idle between runs instead of exiting.")] = False,
    exit_status: Annotated[
        bool,
        typer.Option(
            "--exit-status/--no-exit-status", help="Exit as `run` would, or with 0 however the run ends."
        ),
    ] = True,
    health_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With --forever or --pool: exists while it can work."),
    ] = None,
) -> None:
    """Wait for the servers and the run, then work until it ends. With --pool and no run, serve that pool for good.

    \b
    Examples:
      shardfleet consume embed.toml
      shardfleet consume embed.toml --gpus 2,3
      shardfleet consume --pool gpus
    """
    is_for_a_pool = file is None and "pool" in keys and "output" not in keys
    try:
        from shardfleet.api import consume

        if is_for_a_pool:
            consume.serve_pool(keys, gpus, health_file)
        if forever:
            consume.consume_forever(lambda: load_run(file, keys), gpus, health_file)
        ending = consume.consume(load_run(file, keys), gpus)
    except TerminatedError:  # how a container is told to stop
        if exit_status and not (forever or is_for_a_pool):
            raise
        tell("Stopped.")
    else:
        raise typer.Exit(ending if exit_status else ExitStatus.OK)
