"""`shardfleet fleet`: rented or containerised consumers."""

import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from shardfleet.cli.flags import Keys, RunArgument, TargetArgument, load_run, load_target, takes_run_keys
from shardfleet.cli.terminal import show, tell
from shardfleet.model.errors import ExitStatus, ShardfleetError, StoppedError, UnreachableError, UsageError
from shardfleet.model.units import plural

if TYPE_CHECKING:
    from shardfleet.model.status import RunStatus
    from shardfleet.runs.fleet_up import Quote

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

    from shardfleet.cli.fleet_report import quote_lines
    from shardfleet.runs.fleet_up import check_fleet, plan_fleet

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
    keep_changed: Annotated[
        bool, typer.Option("--keep-changed", help="Keep outputs whose inputs have changed.")
    ] = False,
) -> None:
    """Publish, ramp up, see the run through, and destroy the machines. Repeat it to reattach.

    Ctrl-C destroys them too.

    \b
    Examples:
      shardfleet fleet up encode.toml
      shardfleet fleet up encode.toml --fleet max_spend=500 --yes
    """
    run = load_run(file, keys)

    from shardfleet.cli.fleet_report import dollars, fleet_line, fleet_lines, quote_lines
    from shardfleet.cli.progress import Progress
    from shardfleet.cli.report import summary_lines
    from shardfleet.runs.fleet_up import fleet_up

    started = told = time.monotonic()

    def approve(quote: "Quote") -> None:
        tell("\n".join(quote_lines(quote)))
        if run.fleet and run.fleet.paid and quote.shards_left:
            _confirm(f"Rent machines, spending up to {dollars(run.fleet.max_spend or 0)} on this run?", yes)

    def follow(status: "RunStatus") -> None:
        nonlocal told
        progress.update(status)
        if status.fleet and time.monotonic() - told > _FLEET_LINE_INTERVAL:
            told = time.monotonic()
            tell(fleet_line(status.fleet))

    with Progress() as progress:
        status, ending = fleet_up(run, approve, follow, keep_changed)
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

    from shardfleet.cli.fleet_report import dollars
    from shardfleet.runs.fleet_cleanup import fleet_down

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
    if endpoints is not None:
        if everything or set(provider or ()) - {"runpod"}:
            raise UsageError(
                "--endpoints is for RunPod's idle endpoints only.", "Leave out --all and --provider."
            )
        _collect_endpoints(endpoints, yes)
        return

    from shardfleet.runs.fleet_cleanup import providers_at_hand

    names = provider or providers_at_hand()
    if unsearched := [name for name in ("docker", "vast", "runpod") if name not in names and not provider]:
        tell(f"Not looking at {', '.join(unsearched)}. Export a vendor's API key, or pass --provider.")
    worst = 0
    for name in dict.fromkeys(names):  # one provider's fault must not leave another's machines billing
        try:
            _collect_machines(name, everything, yes)
        except ShardfleetError as error:
            tell(f"Error: {error}")
            worst = worst or error.exit_status
    raise typer.Exit(worst)


def _collect_machines(name: str, everything: bool, yes: bool) -> None:
    from shardfleet.cli.fleet_report import found_lines
    from shardfleet.fleet.providers.registry import open_provider
    from shardfleet.runs.fleet_cleanup import destroy_machines, find_machines

    provider = open_provider(name)
    found = find_machines(provider)
    show(found_lines(name, found))
    if chosen := [machine for machine, controller in found if everything or controller == "gone"]:
        which = "" if everything else " with no controller"
        _confirm(f"Destroy {plural(len(chosen), 'machine')}{which}?", yes)
        show([f"Destroyed {plural(destroy_machines(provider, chosen), 'machine')}."])
    if unknown := sum(controller == "unknown" and not everything for _, controller in found):
        raise UnreachableError(
            f"Left {plural(unknown, 'machine')} running, since the store that names the controller cannot be read.",
            "Export the store's credentials, or pass --all.",
        )


def _collect_endpoints(pattern: str, yes: bool) -> None:
    from shardfleet.fleet.providers.runpod_endpoints import Endpoints

    account = Endpoints()
    found = account.named(pattern)
    show([f"runpod: {plural(len(found), 'endpoint')} with that name"])
    for endpoint in found:
        load = "cannot tell if it is idle" if endpoint.jobs is None else plural(endpoint.jobs, "open job")
        show([f"  {endpoint.id}  {endpoint.name}  {load}"])
    if idle := [endpoint for endpoint in found if endpoint.jobs == 0]:
        _confirm(f"Delete {plural(len(idle), 'idle endpoint')}, with the templates bound to them?", yes)
        for endpoint in idle:
            deleted = account.delete_if_idle(endpoint)
            show(
                [
                    f"Deleted {endpoint.name}."
                    if deleted
                    else f"Kept {endpoint.name}, which is no longer idle."
                ]
            )
