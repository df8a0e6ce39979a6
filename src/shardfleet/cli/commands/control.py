"""Commands that change a run's course."""

from typing import TYPE_CHECKING, Annotated

import typer

from shardfleet.cli.flags import Keys, TargetArgument, load_target, takes_run_keys
from shardfleet.cli.invocation import suggested
from shardfleet.cli.terminal import show
from shardfleet.text.units import plural

if TYPE_CHECKING:
    from shardfleet.spec.status import RunStatus


def _report(status: "RunStatus", *first: str) -> None:
    from shardfleet.spec.status import RunState
    from shardfleet.text.display import one_line
    from shardfleet.views.summary import pace_line, tally_line

    show([*first, f"{one_line(status.name)}: {status.state}, {tally_line(status)}"])
    if status.state == RunState.RUNNING and status.reason:
        show([status.reason])
    elif status.state == RunState.RUNNING and status.pool:
        show([f"It is in the pool {one_line(status.pool.name)}; {pace_line(status)}"])
    elif status.state == RunState.RUNNING and not status.consumers:
        show(["No consumer is working on it; start `shardfleet consume`, or:", suggested("run RUN")])


@takes_run_keys(hidden=True)
def retry(keys: Keys, target: TargetArgument = None) -> None:
    """Queue failed shards again, with fresh attempts.

    \b
    Example:
      shardfleet retry embed.toml && shardfleet run embed.toml
    """
    from shardfleet.api import publish

    count, status = publish.retry(load_target(target, keys))
    _report(status, f"Requeued {plural(count, 'failed shard')}.")


@takes_run_keys(hidden=True)
def redo(
    keys: Keys,
    target: TargetArgument = None,
    ids: Annotated[list[str] | None, typer.Argument(metavar="ID", help="Shard ids or output names.")] = None,
    shard: Annotated[list[str] | None, typer.Option(metavar="ID", help="The same. Repeatable.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="All that can be remade.")] = False,
    changed: Annotated[bool, typer.Option("--changed", help="Those whose inputs have changed.")] = False,
    old_code: Annotated[
        bool, typer.Option("--old-code", help="Those made by other code than today's.")
    ] = False,
    orphans: Annotated[bool, typer.Option("--orphans", help="Delete those whose inputs are gone.")] = False,
    consumer: Annotated[
        str | None, typer.Option(metavar="ID", help="Those made by a consumer or host.")
    ] = None,
    failed_rows: Annotated[bool, typer.Option("--failed-rows", help="Just the rows that failed.")] = False,
    code_hash: Annotated[str | None, typer.Option(metavar="HASH", help="Those made by this code.")] = None,
) -> None:
    """Take out chosen outputs, and queue their shards again.

    \b
    Examples:
      shardfleet redo embed.toml en/part-007.jsonl
      shardfleet redo embed.toml --changed
    """
    from shardfleet.api import redo

    chosen = [*(ids or ()), *(shard or ())]
    if target and "output" in keys and not target.endswith(".toml"):  # the flags name the run
        target, chosen = None, [target, *chosen]
    wanted = redo.Selection(chosen, consumer, code_hash, failed_rows, everything, changed, old_code, orphans)
    requeued, deleted, status = redo.redo(load_target(target, keys), wanted)
    lines = [f"Deleted {plural(deleted, 'output')} whose inputs are gone."] if orphans else []
    _report(status, *lines, *([f"Requeued {plural(requeued, 'shard')}."] if requeued or not orphans else []))


@takes_run_keys(hidden=True)
def pause(keys: Keys, target: TargetArgument = None) -> None:
    """Let running shards finish, and start no more.

    \b
    Example:
      shardfleet pause embed.toml
    """
    from shardfleet.api import control

    _report(control.pause(load_target(target, keys)))


@takes_run_keys(hidden=True)
def resume(keys: Keys, target: TargetArgument = None) -> None:
    """Undo a pause or a cancellation, and lift quarantines.

    \b
    Example:
      shardfleet resume embed.toml
    """
    from shardfleet.api import control

    _report(control.resume(load_target(target, keys)))


@takes_run_keys(hidden=True)
def cancel(keys: Keys, target: TargetArgument = None) -> None:
    """Stop the run now. Its outputs stay, and its consumers exit.

    \b
    Example:
      shardfleet cancel embed.toml
    """
    from shardfleet.api import control

    _report(control.cancel(load_target(target, keys)))
