"""Updating the state from a listing, the machines' exit reports and the run. No I/O."""

from collections.abc import Iterable, Mapping

from shardfleet.fleet.notes import ExitReport
from shardfleet.fleet.providers.base import Machine
from shardfleet.fleet.state import FleetState, Rental, Verdict
from shardfleet.fleet.view import MachineOutput, MachineView, RunView
from shardfleet.spec.status import ConsumerState

_EXIT_REPORT_VERDICTS = {"unneeded": Verdict.LEFT, "cannot_load": Verdict.NO_LOAD, "broken": Verdict.BROKEN}


def note_exit_reports(state: FleetState, exit_reports: Mapping[str, ExitReport]) -> None:
    for rental in state.open:
        if exit_report := exit_reports.get(rental.label):
            rental.left_at = exit_report.at
            rental.give_up(_EXIT_REPORT_VERDICTS[exit_report.kind], exit_report.reason)


def note_listing(state: FleetState, machines: Iterable[Machine], now: float, settle: float) -> None:
    """Update the rentals from a complete listing of the fleet's machines. Nothing else ends a rental."""
    by_id = {rental.id: rental for rental in state.rentals if rental.id}
    by_label = {rental.label: rental for rental in state.rentals}
    listed = set()
    for machine in machines:
        rental = by_id.get(machine.id) or _adopt(state, machine, by_label, now)
        rental.id = machine.id
        rental.listed_at = now
        rental.stopped = machine.state == "stopped"
        rental.ended_at = None  # one that comes back keeps its verdict, and is destroyed again
        rental.host = machine.host or rental.host
        rental.gpu = rental.gpu or machine.gpu
        # A stopped machine may quote less, and must not make its working hours look cheaper.
        rental.price = max(filter(None, (machine.price, rental.price)), default=None)
        if rental.verdict is None:
            rental.detail = machine.detail
        if machine.state == "no image":
            rental.give_up(Verdict.NO_IMAGE)
        listed.add(machine.id)
    for rental in state.open:
        if rental.id not in listed:
            _note_absence(rental, now, settle)


def _adopt(state: FleetState, machine: Machine, by_label: dict[str, Rental], now: float) -> Rental:
    """Find or add the rental for a listed machine whose id we never learnt."""
    namesake = by_label.get(machine.label)
    if namesake and namesake.id is None:
        return namesake
    rental = Rental(label=machine.label, requested_at=min(now, machine.started_at or now))
    if namesake:
        rental.give_up(Verdict.RELEASED, "a second machine with one label")
    by_label.setdefault(machine.label, rental)
    state.rentals.append(rental)
    return rental


def _note_absence(rental: Rental, now: float, settle: float) -> None:
    existed = rental.listed_at or rental.destroyed_at or rental.left_at
    if not existed and now - rental.requested_at < settle:
        return
    if rental.id is None and not existed:
        rental.give_up(Verdict.NOT_MADE)
        rental.ended_at = rental.requested_at
        return
    rental.give_up(Verdict.PREEMPTED if rental.heard else Verdict.NO_BOOT, "gone from the provider's list")
    # With no word of when it went, it is charged until now.
    went = min(filter(None, (rental.destroyed_at, rental.left_at, now)))
    rental.ended_at = max(went, rental.listed_at or rental.requested_at)


def note_run(state: FleetState, run: RunView, now: float) -> None:
    for rental in state.rentals:
        machine = run.machines.get(rental.label, MachineView())
        _note_tally(rental, machine.tally or MachineOutput(), now)
        if not rental.serving:
            continue
        awake = [activity for activity in machine.consumers if activity != ConsumerState.LOADING]
        rental.failures = max(rental.failures, machine.failures)
        rental.heard = rental.heard or bool(machine.consumers)
        if rental.ready_at is None and (awake or rental.tally.shards):
            rental.ready_at = now
            rental.shards_when_ready = rental.tally.shards
        silent = rental.ready_at is not None and not machine.consumers
        rental.silent_since = (rental.silent_since or now) if silent else None
        idle = bool(awake) and ConsumerState.BUSY not in awake and rental.last_commit_at != now
        rental.idle_since = (rental.idle_since or now) if idle else None
        if rental.restarted_at and (rental.last_commit_at or 0) > rental.restarted_at and not silent:
            rental.restarted_at = None  # it recovered, and has earned another restart


def forget_silence(state: FleetState) -> None:
    """Reset the silence and idleness timers, which cannot be trusted after the controller's own outage."""
    for rental in state.open:
        rental.silent_since = rental.idle_since = None


def _note_tally(rental: Rental, reading: MachineOutput, now: float) -> None:
    before = rental.ledger_tally
    if reading == before:
        return
    if reading.shards < before.shards:
        before = MachineOutput()
    if reading.shards > before.shards:
        rental.last_commit_at = now
    rental.tally.shards += reading.shards - before.shards
    for name, amount in reading.counts.items():
        rental.tally.counts[name] = rental.tally.counts.get(name, 0) + amount - before.counts.get(name, 0)
    rental.ledger_tally = MachineOutput(reading.shards, dict(reading.counts))
