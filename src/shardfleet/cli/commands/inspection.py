"""Commands that look at a run."""

import json
import shlex
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from shardfleet.cli.flags import Keys, TargetArgument, load_target, takes_run_keys
from shardfleet.cli.invocation import suggested
from shardfleet.cli.terminal import show, tell
from shardfleet.spec.errors import ExitStatus
from shardfleet.text.units import plural

if TYPE_CHECKING:
    from shardfleet.spec.status import RunStatus

_MOST_SUGGESTED = 1000


@takes_run_keys(hidden=True)
def status(
    keys: Keys,
    target: TargetArgument = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; a list when no run is named.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until the run ends.")] = False,
) -> None:
    """Show progress, consumers, GPUs, failures and spend. With no RUN, a line for each run on the servers.

    \b
    Examples:
      shardfleet status embed.toml --watch
      shardfleet status s3://bucket/vectors --json
    """
    from shardfleet.cli.status_text import status_lines
    from shardfleet.views.run_list import table_lines
    from shardfleet.views.status import all_statuses, current_status

    named = load_target(target, keys) if target or keys else None
    redraw = watch and not as_json and sys.stdout.isatty()
    while True:
        found: list[RunStatus] = all_statuses() if named is None else [current_status(named)]
        if redraw:
            print("\x1b[H\x1b[2J", end="")
        if as_json:
            documents = [one.model_dump(mode="json") for one in found]
            show([json.dumps(documents if named is None else documents[0], indent=None if watch else 2)])
        elif found:
            show(table_lines(found) if named is None else status_lines(found[0]))
        else:
            tell(
                "No server has a run. To read one from its output, give `status` its run file or that folder."
            )
        if not watch or (named is not None and found[0].ended):
            return
        time.sleep(1 if redraw else 2)


@takes_run_keys(hidden=True)
def failures(
    keys: Keys,
    target: TargetArgument = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each.")] = False,
) -> None:
    """List failed shards and rows, grouped by error. It needs no servers.

    \b
    Examples:
      shardfleet failures classify.toml
      shardfleet failures labels --json
    """
    from shardfleet.cli.status_text import failure_group_lines
    from shardfleet.views.failures import failures_of, grouped_by_error

    found = failures_of(load_target(target, keys))
    show(
        (json.dumps(one._asdict()) for one in found)
        if as_json
        else failure_group_lines(grouped_by_error(found))
    )


@takes_run_keys(hidden=True)
def logs(
    keys: Keys,
    target: TargetArgument = None,
    name: Annotated[str | None, typer.Argument(metavar="ID", help="A shard, a consumer or a host.")] = None,
    named: Annotated[
        str | None, typer.Option("--shard", "--consumer", metavar="ID", help="The same.")
    ] = None,
) -> None:
    """Show the last output of a shard or a consumer, from any host. With no ID, of every consumer.

    \b
    Example:
      shardfleet logs embed.toml en/part-007.jsonl
    """
    from shardfleet.views.logs import logs as last_output

    if "output" in keys and name is None:
        target, name = None, target
    found = last_output(load_target(target, keys), named or name)
    if not found:
        tell("No output was kept.")
    for heading, text in found.items():
        show([f"==> {heading} <==", text.rstrip()])


@takes_run_keys(hidden=True)
def verify(keys: Keys, target: TargetArgument = None) -> None:
    """Check every output's size and SHA-256 against its receipt.

    \b
    Example:
      shardfleet verify vectors
    """
    from shardfleet.planning.verification import verify_all

    result = verify_all(load_target(target, keys))
    parts = [f"{plural(result.sound, 'output')} verified"]
    if result.adopted:
        parts.append(f"{result.adopted:,} of them of unknown origin")
    if result.unfinished:
        parts.append(f"{plural(result.unfinished, 'shard')} not done yet")
    if result.problems:
        parts.append(plural(len(result.problems), "problem"))
    problems = [f"{shard}: {problem}" for shard, problem in sorted(result.problems.items())]
    show([*problems, ", ".join(parts)])
    if result.others_files:
        tell("Move away the files that shardfleet did not make; it deletes none of those.")
    if remakeable := sorted(result.problems.keys() - result.others_files)[:_MOST_SUGGESTED]:
        show(["To make them again:", suggested(f"redo RUN -- {shlex.join(remakeable)}")])
    if result.problems:
        raise typer.Exit(ExitStatus.FAILED)


@takes_run_keys(hidden=True)
def doctor(keys: Keys, target: TargetArgument = None) -> None:
    """Check the servers, disks, GPUs, inputs and handler. Each fault comes with its fix.

    \b
    Example:
      shardfleet doctor embed.toml
    """
    from shardfleet.api.doctor import examine
    from shardfleet.views.summary import gpu_line

    worst = 0
    for subject, text, fault, advice in examine(load_target(target, keys) if target or keys else None):
        words = text if isinstance(text, str) else gpu_line(text, in_full=True)
        verdict = "WARN" if advice else "ok"
        if fault:
            verdict = "FAULT"
            advice = fault.fix
            worst = max(worst, fault.exit_status)
        show([f"{verdict:<6}{subject:<10}{words}"])
        if advice:
            show([f"{'':<16}{advice}"])
    raise typer.Exit(worst)
