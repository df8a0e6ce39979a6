"""`shardfleet fleet`: rented or containerised consumers."""

import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from shardfleet.cli.commands.work import KeepChanged, RedoChanged
from shardfleet.cli.flags import Keys, RunArgument, TargetArgument, load_run, load_target, takes_run_keys
from shardfleet.cli.terminal import show, tell
from shardfleet.planning.choices import Choices
from shardfleet.spec.errors import ExitStatus, StoppedError, UsageError
from shardfleet.text.units import plural

if TYPE_CHECKING:
    from shardfleet.api.fleet_cleanup import LabelledMachine
    from shardfleet.api.fleet_up import Quote
    from shardfleet.fleet.providers.runpod_endpoints import Endpoint
    from shardfleet.spec.status import RunStatus

app = typer.Typer(no_args_is_help=True, help="Rent machines for a run, and leave none behind.")

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
_FLEET_LINE_INTERVAL = 60.0


def _confirm(question: str, yes: bool) -> None:
    if yes:
        return
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        tell("")
        raise UsageError("Nobody answered, so nothing was done.", "Pass --yes to go ahead without asking.")
    if answer.strip().lower() not in ("y", "yes"):
        raise StoppedError("Nothing was done.")


@app.command()
@takes_run_keys(hidden=True)
def plan(keys: Keys, file: RunArgument = None) -> None:
    """Show matching offers and the hourly cost. Rents nothing.

    \b
    Examples:
      shardfleet fleet plan encode.toml
      shardfleet fleet plan encode.toml --fleet max_price=0.3
    """
    run = load_run(file, keys)

    from shardfleet.api.fleet_up import check_fleet, plan_fleet
    from shardfleet.cli.fleet_text import quote_lines

    show(quote_lines(plan_fleet(run)))
    try:
        check_fleet(run)
    except UsageError as error:
        tell(f"`fleet up` would refuse: {error}")


@app.command()
@takes_run_keys(hidden=True)
def up(
    keys: Keys,
    file: RunArgument = None,
    yes: Yes = False,
    keep_changed: KeepChanged = False,
    redo_changed: RedoChanged = False,
) -> None:
    """Publish, ramp up, see the run through, and destroy the machines. Repeat it to reattach.

    Ctrl-C destroys them too.

    \b
    Examples:
      shardfleet fleet up encode.toml
      shardfleet fleet up encode.toml --fleet max_spend=500 --yes
    """
    run = load_run(file, keys)

    from shardfleet.api.fleet_up import fleet_up
    from shardfleet.cli.fleet_text import dollars, fleet_line, fleet_lines, quote_lines
    from shardfleet.cli.status_text import summary_lines
    from shardfleet.views.progress import Progress

    started = told = time.monotonic()

    def approve(quote: "Quote") -> None:
        tell("\n".join(quote_lines(quote)))
        if run.fleet and run.fleet.paid and quote.shards_left:
            _confirm(f"Rent machines, spending up to {dollars(run.fleet.max_spend or 0)} on this run?", yes)

    def follow(status: "RunStatus") -> None:
        nonlocal told
        progress(status)
        if status.fleet and time.monotonic() - told > _FLEET_LINE_INTERVAL:
            told = time.monotonic()
            tell(fleet_line(status.fleet))

    with Progress() as progress:
        choices = Choices(command="fleet up", keep_changed=keep_changed, redo_changed=redo_changed)
        status, ending = fleet_up(run, approve, follow, choices)
    # The ending's reason is shown once, as the error.
    show(summary_lines(status.model_copy(update={"reason": None}), time.monotonic() - started))
    show([*(fleet_lines(status.fleet, with_note=False) if status.fleet else ()), "No machine is left."])
    if ending.status != ExitStatus.OK:
        tell(f"Error: {ending.reason}")
        raise typer.Exit(ending.status)


@app.command()
@takes_run_keys(hidden=True)
def down(keys: Keys, target: TargetArgument = None) -> None:
    """Destroy a run's machines, and confirm it. Needs no servers; the run can be resumed.

    \b
    Examples:
      shardfleet fleet down encode.toml
      shardfleet fleet down s3://bucket/tokens
    """
    loaded = load_target(target, keys)

    from shardfleet.api.fleet_cleanup import fleet_down
    from shardfleet.cli.fleet_text import dollars

    destroyed, spent = fleet_down(loaded)
    cost = "" if spent is None else f" The run has cost {dollars(spent)}."
    show([f"Destroyed {plural(destroyed, 'machine')}. No machine is left.{cost}"])


@app.command()
def gc(
    provider: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Repeatable. Default: local, and each vendor whose key is set."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also those whose controller is alive, or may be.")
    ] = False,
    endpoints: Annotated[
        str | None,
        typer.Option(metavar="GLOB", help="In place of machines: idle RunPod endpoints with this name."),
    ] = None,
    yes: Yes = False,
) -> None:
    """List every machine with a shardfleet label, then destroy those that have no controller.

    \b
    Examples:
      shardfleet fleet gc
      shardfleet fleet gc --provider docker
      shardfleet fleet gc --endpoints 'encoder-*'
    """
    if endpoints is None:
        raise typer.Exit(_collect_machines(provider, everything, yes))
    if everything or set(provider or ()) - {"runpod"}:
        raise UsageError(
            "--endpoints is for RunPod's idle endpoints only.", "Leave out --all and --provider."
        )
    _collect_endpoints(endpoints, yes)


def _collect_machines(names: list[str] | None, everything: bool, yes: bool) -> int:
    from shardfleet.api.fleet_cleanup import collect_machines
    from shardfleet.cli.fleet_text import found_lines

    def approve(name: str, found: list["LabelledMachine"], chosen: int) -> None:
        show(found_lines(name, found))
        if chosen:
            _confirm(
                f"Destroy {plural(chosen, 'machine')}{'' if everything else ' with no controller'}?", yes
            )

    return collect_machines(
        names, everything, approve, lambda count: show([f"Destroyed {plural(count, 'machine')}."]), tell
    )


def _collect_endpoints(pattern: str, yes: bool) -> None:
    from shardfleet.api.fleet_cleanup import collect_endpoints

    def approve(found: list["Endpoint"], chosen: int) -> None:
        show([f"runpod: {plural(len(found), 'endpoint')} with that name"])
        for endpoint in found:
            load = "cannot tell if it is idle" if endpoint.jobs is None else plural(endpoint.jobs, "open job")
            show([f"  {endpoint.id}  {endpoint.name}  {load}"])
        if chosen:
            _confirm(f"Delete {plural(chosen, 'idle endpoint')}, with the templates bound to them?", yes)

    for name, deleted in collect_endpoints(pattern, approve):
        show([f"Deleted {name}." if deleted else f"Kept {name}, which is no longer idle."])
