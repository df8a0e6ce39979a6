"""Commands that do a run's work."""

import time
from contextlib import ExitStack
from typing import Annotated

import typer

from shardfleet.cli.flags import GpusOption, Keys, RunArgument, load_run, takes_run_keys
from shardfleet.cli.signals import TerminatedError
from shardfleet.cli.terminal import show, tell
from shardfleet.model.errors import ExitStatus, ShardfleetError
from shardfleet.model.units import plural, show_amount, show_duration, show_size

KeepChanged = Annotated[bool, typer.Option("--keep-changed", help="Keep outputs whose inputs have changed.")]


@takes_run_keys()
def run(
    keys: Keys,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN", help="Run files, done in order.", show_default=False),
    ] = None,
    gpus: GpusOption = None,
    keep_changed: KeepChanged = False,
) -> None:
    """Do a whole run on this machine. Repeat the command to resume.

    \b
    Examples:
      shardfleet run --handler h.py:f --input 'in/*.txt' --output out
      shardfleet run embed.toml --gpus 0,1 --tuning batch_size=32
      shardfleet run clean.toml embed.toml
    """
    runs = [load_run(file, keys) for file in files] if files else [load_run(None, keys)]

    from shardfleet.cli.progress import Progress
    from shardfleet.cli.report import summary_lines
    from shardfleet.runs.local_run import LocalRuns

    with ExitStack() as servers, Progress() as progress:
        local = LocalRuns(servers, gpus, keep_changed, progress.update, tell)
        for one in runs:
            started = time.monotonic()
            status = local.execute(one)
            progress.clear()
            show(summary_lines(status, time.monotonic() - started))
            if status.state != "complete":
                raise typer.Exit(status.exit_status or ExitStatus.STOPPED)


@takes_run_keys()
def try_(
    keys: Keys,
    file: RunArgument = None,
    shard: Annotated[str | None, typer.Option(metavar="ID", help="Default: the first.")] = None,
    gpus: GpusOption = None,
    debug: Annotated[bool, typer.Option("--pdb", help="Open the debugger on an exception.")] = False,
) -> None:
    """Run one shard in the foreground. It needs no servers, and commits nothing.

    \b
    Examples:
      shardfleet try embed.toml
      shardfleet try embed.toml --shard en/part-007.jsonl --pdb
    """
    from shardfleet.handler.loading import users_traceback
    from shardfleet.runs.trial import try_shard

    loaded, started = load_run(file, keys), time.monotonic()
    try:
        result = try_shard(loaded, shard, gpus)
    except ShardfleetError:
        raise
    except (Exception, SystemExit) as error:
        tell(users_traceback(error))
        if debug:
            import pdb

            pdb.post_mortem(error.__traceback__)
        raise typer.Exit(ExitStatus.FAILED) from None
    size, took = show_size(result.output.stat().st_size), show_duration(time.monotonic() - started)
    counts = (f"  {name} {show_amount(amount)}" for name, amount in result.counts.items())
    show([f"Wrote {size} in {took}, uncommitted: {result.output}", *counts])


@takes_run_keys()
def publish(
    keys: Keys,
    file: RunArgument = None,
    wait: Annotated[bool, typer.Option("--wait", help="Show progress until the run ends.")] = False,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Queue only N shards for now.")
    ] = None,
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
    """
    loaded = load_run(file, keys)

    from shardfleet.cli.report import summary_lines, tally_line
    from shardfleet.runs.publishing import checked_plan, publish_plan
    from shardfleet.runs.sites import say
    from shardfleet.servers.access import use_servers

    with (
        checked_plan(loaded, keep_changed=keep_changed, import_handler=import_handler) as plan,
        use_servers(say) as urls,
    ):
        published = publish_plan(plan, urls, limit=limit, keep_changed=keep_changed)
        status = published.status
        show([f"Queued {plural(published.tally.published, 'shard')} on {urls}", f"  {tally_line(status)}"])
        if wait:
            from shardfleet.cli.progress import Progress
            from shardfleet.runs.local_run import wait_for_end

            with Progress() as progress:
                status = wait_for_end(
                    plan.records, published.run_id, urls, loaded.outage_patience, progress.update
                )
    if wait or status.state != "running":
        show(summary_lines(status))
    if wait or status.ended:
        raise typer.Exit(status.exit_status)


@takes_run_keys()
def consume(
    keys: Keys,
    file: RunArgument = None,
    gpus: GpusOption = None,
    forever: Annotated[bool, typer.Option("--forever", help="Idle between runs instead of exiting.")] = False,
) -> None:
    """Wait for the servers and the run, then work until it ends.

    \b
    Examples:
      shardfleet consume embed.toml
      shardfleet consume embed.toml --gpus 2,3
    """
    try:
        from shardfleet.runs import consuming

        if forever:
            consuming.consume_forever(lambda: load_run(file, keys), gpus)
        consuming.consume(load_run(file, keys), gpus)
    except TerminatedError:  # how a container is told to stop
        tell("Stopped.")
