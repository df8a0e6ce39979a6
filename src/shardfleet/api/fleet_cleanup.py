"""`fleet down` and `fleet gc`. They need the labels, the store and the API key, and no server."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Literal, NamedTuple

from shardfleet.fleet import labels, spend
from shardfleet.fleet.machines import Clock, Machines, Teardown
from shardfleet.fleet.notes import Notes
from shardfleet.fleet.observation import note_exit_reports
from shardfleet.fleet.providers.base import Machine, Provider
from shardfleet.fleet.providers.registry import VENDORS, open_provider
from shardfleet.fleet.providers.runpod_endpoints import Endpoint, Endpoints
from shardfleet.fleet.report import last_report
from shardfleet.fleet.state import FleetState
from shardfleet.fleet.state_file import StateFile, is_held
from shardfleet.output.pipeline import steps_of
from shardfleet.output.records import Records, Target, records_of
from shardfleet.planning.identity import own_run_id
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.servers.services import running_servers
from shardfleet.spec.errors import ShardfleetError, StoreError, UnreachableError, UsageError
from shardfleet.spec.fleet_keys import PAID_PROVIDERS
from shardfleet.spec.run import Run
from shardfleet.storage import open_store
from shardfleet.text.display import one_line
from shardfleet.text.units import plural

log = logging.getLogger(__name__)


class FleetDown(NamedTuple):
    destroyed: int
    spend_dollars: float | None


class LabelledMachine(NamedTuple):
    machine: Machine
    controller: Literal["alive", "gone", "unknown"]


def require_confirmed(teardown: Teardown, provider: str) -> None:
    if teardown.problem is None:
        return
    billing = ", and may still be billing" if provider in PAID_PROVIDERS else ""
    cause = f"The teardown is not confirmed: {teardown.problem}"
    if teardown.unconfirmed:
        ids = " ".join(map(one_line, teardown.unconfirmed))
        cause += f"\n{plural(len(teardown.unconfirmed), 'machine')} may still exist{billing}: {ids}"
    raise UnreachableError(cause, "Run `shardfleet fleet down` again, or destroy them at the provider.")


def fleet_down(target: Target) -> FleetDown:
    """Destroy a run's machines and stop its controller. The run itself can be resumed."""
    rented = []
    with suppress(StoreError):  # which is met again below, with advice
        rented = [step for step in steps_of(target).values() if StateFile(records_of(step).store).read()]
    ended = [_fleet_down(one) for one in rented or [target]]
    spent = [one.spend_dollars for one in ended if one.spend_dollars is not None]
    return FleetDown(sum(one.destroyed for one in ended), sum(spent) if spent else None)


def _fleet_down(target: Target) -> FleetDown:
    store = records_of(target).store
    file = StateFile(store)
    notes = Notes(store)
    try:
        if Records(store).run():
            own_run_id(Records(store), None)
        record = Records(store).run()
        state = file.read()
    except StoreError as error:
        raise StoreError(
            error.cause, "`shardfleet fleet gc --all` finds machines without the store."
        ) from None
    if state is None:
        if record is None or not (isinstance(target, Run) and target.fleet):
            raise UsageError(
                f"No fleet is on record in {one_line(store.location)}.",
                "Check the path. `shardfleet fleet gc` finds machines by their labels alone.",
            )
        state = FleetState(run_id=record.run_id, provider=target.fleet.provider)
    provider = open_provider(state.provider)  # before a controller is stopped, in case the key is missing
    try:
        state = file.seize(state)
        notes.fund(0.0)
        note_exit_reports(state, notes.exit_reports([rental.label for rental in state.open]))
    except StoreError as error:
        log.warning("A running controller cannot be told to stop. %s", error.cause)

    def keep_the_lead() -> None:
        with suppress(StoreError):
            file.save(state)

    clock = Clock()
    machines = Machines(provider, state, lambda machine: labels.run_of(machine.label) == state.run_id, clock)
    teardown = machines.tear_down(keep_the_lead)
    state.note = "Ended by `fleet down`."
    file.release(state)
    with suppress(ShardfleetError):
        _announce(state)
    require_confirmed(teardown, provider.name)
    spent = spend.cost(state.rentals, clock.now()) if provider.name in PAID_PROVIDERS else None
    return FleetDown(teardown.destroyed, spent)


def _announce(state: FleetState) -> None:
    """Where servers happen to be up, keep them from showing a fleet that has gone."""
    with running_servers() as urls:
        if urls is not None:
            with Ledger(urls) as ledger:
                RunLedger(ledger, state.run_id).report_fleet(last_report(state))


def collect_machines(
    names: Sequence[str] | None,
    everything: bool,
    approve: Callable[[str, list[LabelledMachine], int], None],
    on_destroyed: Callable[[int], None],
    warn: Callable[[str], None],
) -> int:
    """Returns the exit status. `approve` gets each provider's machines and how many would go, and may raise."""
    if not names:
        names = ["local", *(name for name, vendor in VENDORS.items() if os.environ.get(vendor.key_variable))]
        unsearched = ", ".join(name for name in ("docker", *VENDORS) if name not in names)
        warn(f"Not looking at {unsearched}. Export a vendor's API key, or pass --provider.")
    status = 0
    for name in dict.fromkeys(names):
        try:
            provider = open_provider(name)
            found = _find_machines(provider)
            chosen = [machine for machine, controller in found if everything or controller == "gone"]
            approve(name, found, len(chosen))
            if chosen:
                on_destroyed(_destroy_machines(provider, chosen))
            unknown = [machine for machine, controller in found if controller == "unknown"]
            if unknown and not everything:
                raise UnreachableError(
                    f"Left {plural(len(unknown), 'machine')} running, "
                    "since the store that names the controller cannot be read.",
                    "Export the store's credentials, or pass --all.",
                )
        except ShardfleetError as error:  # one provider's fault must not leave another's machines billing
            warn(f"Error: {error}")
            status = status or error.exit_status
    return status


def collect_endpoints(
    pattern: str, approve: Callable[[list[Endpoint], int], None]
) -> Iterator[tuple[str, bool]]:
    """Delete the idle ones once approved. Gives each one's name, and whether it was still idle."""
    account = Endpoints()
    found = account.named(pattern)
    idle = [endpoint for endpoint in found if endpoint.jobs == 0]
    approve(found, len(idle))
    return ((endpoint.name, account.delete_if_idle(endpoint)) for endpoint in idle)


def _find_machines(provider: Provider) -> list[LabelledMachine]:
    """Every machine with our label, and whether anything still looks after it."""

    @cache
    def controller_of(run_id: str | None, output: str | None) -> Literal["alive", "gone", "unknown"]:
        if output is None:
            return "unknown"
        try:
            store = open_store(output)
            record = Records(store).run()
            state = StateFile(store).read()
        except ShardfleetError:
            return "unknown"
        if record is None or state is None or state.run_id != run_id:
            return "gone"
        return "alive" if is_held(state, 4 * record.stale_after) else "gone"

    listing = provider.list()
    return [
        LabelledMachine(machine, controller_of(labels.run_of(machine.label), machine.output))
        for machine in listing
    ]


def _destroy_machines(provider: Provider, chosen: Sequence[Machine]) -> int:
    """Exactly these, and not one that has appeared since they were listed."""
    ids = {machine.id for machine in chosen}
    state = FleetState(run_id="", provider=provider.name)
    machines = Machines(provider, state, lambda machine: machine.id in ids, Clock())
    machines.note(chosen)
    teardown = machines.tear_down()
    require_confirmed(teardown, provider.name)
    return teardown.destroyed
