"""`try`: a handler in the foreground, or each step of a pipeline in turn."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardfleet.cli.commands.work import Head
from shardfleet.cli.flags import GpusOption, Keys, RunArgument, load_run, takes_run_keys
from shardfleet.cli.terminal import show, tell
from shardfleet.spec.errors import ExitStatus, ShardfleetError
from shardfleet.text.units import show_amount, show_duration, show_size

if TYPE_CHECKING:
    from shardfleet.spec.run import Run

_MOST_ROWS_SHOWN = 50


@takes_run_keys()
def try_(
    keys: Keys,
    file: RunArgument = None,
    shard: Annotated[str | None, typer.Option(metavar="ID", help="Default: the first.")] = None,
    head: Head = None,
    gpus: GpusOption = None,
    debug: Annotated[bool, typer.Option("--pdb", help="Open the debugger on an exception.")] = False,
) -> None:
    """Run one shard in the foreground, through every step. It needs no servers, and commits nothing.

    \b
    Examples:
      shardfleet try embed.toml --head 20
      shardfleet try embed.toml --shard en/part-007.jsonl --pdb
    """
    from shardfleet.api.checked_plans import require_handlers_files
    from shardfleet.api.trial import head_in, step_on
    from shardfleet.spec.steps import naming_the_step

    run = load_run(file, keys)
    step_name, _, its_shard = (shard or "").partition("/")
    if step_name in run.step_runs and its_shard:
        run, shard = run.narrowed(step_name), its_shard
    try_one = partial(_try_one, gpus=gpus, debug=debug, rows_shown=min(head or 5, _MOST_ROWS_SHOWN))
    if not run.steps:
        try_one(run, shard, head)
        return

    require_handlers_files(run)
    made: dict[str, Path | None] = {}
    for name, step in run.step_runs.items():
        show([f"Step {name}"])
        reads = step.place.reads
        source = made[reads] if reads else None
        if reads and source is None:
            show(["No row reaches it."])
            made[name] = None
            continue
        with naming_the_step(step.place):
            one = step_on(step, source) if source else step
            made[name] = _in_a_fork(partial(try_one, one, None if source else shard, head_in(step, head)))


def _in_a_fork(action: Callable[[], Path | None]) -> Path | None:
    """Each model gets a process of its own, so that it leaves the card to the next. It keeps the terminal."""
    sys.stdout.flush()
    reading, writing = os.pipe()
    child = os.fork()
    if not child:  # it ends as this command would, with any error
        os.write(writing, os.fsencode(action() or ""))
        raise typer.Exit
    os.close(writing)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0:
        from shardfleet.host.processes import ending_of

        tell(f"Error: The handler's process {ending_of(status)}.")
    if status:
        raise typer.Exit(status if status > 0 else ExitStatus.FAILED)
    os.set_blocking(reading, False)  # the handler's own children may still hold the other end
    with open(reading, "rb", buffering=0) as pipe:
        path = os.fsdecode(pipe.read() or b"")
    return Path(path) if path else None


def _try_one(
    run: "Run", shard: str | None, head: int | None, *, gpus: str | None, debug: bool, rows_shown: int
) -> Path | None:
    """Returns the output, unless it has no rows."""
    from shardfleet.api.trial import try_shard
    from shardfleet.cli.status_text import row_lines
    from shardfleet.spec.errors import CallError
    from shardfleet.usercode.command import size_of
    from shardfleet.usercode.tracebacks import users_traceback
    from shardfleet.views.preview import first_rows

    started = time.monotonic()
    try:
        result = try_shard(run, shard, gpus, head=head, debug=debug)
    except ShardfleetError as error:
        if debug and isinstance(error, CallError) and error.__cause__:
            tell(str(error))
            _debug(error.__cause__)
        raise
    except (Exception, SystemExit) as error:
        tell(users_traceback(error))
        if debug:
            _debug(error)
        raise typer.Exit(ExitStatus.FAILED) from None
    size = show_size(size_of(result.output))
    took = show_duration(time.monotonic() - started)
    counts = (f"  {name} {show_amount(amount)}" for name, amount in result.counts.items())
    show([f"Wrote {size} in {took}, uncommitted: {result.output}", *counts])
    if not run.by_rows:
        return result.output
    with result.output.open("rb") as output:
        rows = first_rows(output, result.output.name, rows_shown)
    show(row_lines(rows))
    return result.output if rows else None


def _debug(error: BaseException) -> None:
    import pdb

    pdb.post_mortem(error.__traceback__)
