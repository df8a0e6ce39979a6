"""Which machines to restart, and which to give up. No I/O."""

from typing import NamedTuple

from shardfleet.fleet.state import FleetState, Rental, Verdict
from shardfleet.fleet.view import MachineView, Rules, RunView
from shardfleet.spec.status import ConsumerState
from shardfleet.text.units import show_duration

_PRICE_SLACK = 1.1  # a machine's rate includes a disk that its offer may have left out
_LARGE_FLEET = 4


class Repairs(NamedTuple):
    restart: list[Rental]
    give_up: list[tuple[Rental, Verdict, str]]


def plan_repairs(
    state: FleetState, rules: Rules, run: RunView, now: float, listening_since: float
) -> Repairs:
    """Decide the repairs. No deadline runs from before `listening_since`, the end of the last outage or pause."""
    plan = Repairs([], [])
    for rental in state.serving:
        machine = run.machines.get(rental.label, MachineView())
        if fault := _fault(rental, machine, rules, now, listening_since):
            plan.give_up.append((rental, *fault))
    doomed = {id(rental) for rental, _, _ in plan.give_up}
    ready = [rental for rental in state.serving if rental.ready_at is not None and id(rental) not in doomed]
    silent = [(rental, now - rental.silent_since) for rental in ready if rental.silent_since is not None]
    # When most of a fleet is silent, the fault is more likely ours. By orphan_timeout it no longer matters.
    together = len(ready) >= _LARGE_FLEET and len(silent) > len(ready) / 2
    # The monitor tries first: it restarts a consumer through its supervisor.
    patience = rules.orphan_timeout if together else 2 * rules.stale_after
    for rental, silence in silent:
        if silence < patience:
            continue
        if rental.restarted_at is None:
            plan.restart.append(rental)
        elif now - rental.restarted_at >= min(rules.boot_timeout, 10 * rules.stale_after):
            plan.give_up.append((rental, Verdict.STALE, "still silent after a restart"))
    return plan


def _fault(
    rental: Rental, machine: MachineView, rules: Rules, now: float, listening_since: float
) -> tuple[Verdict, str] | None:
    if rules.max_price and rental.price and rental.price > rules.max_price * _PRICE_SLACK:
        return Verdict.OVERPRICED, f"it costs ${rental.price:.3f} an hour"
    rebooting = rental.restarted_at is not None and now - rental.restarted_at < 2 * rules.stale_after
    # Heartbeats outrank the provider, which may only have lost sight of its own host.
    if rental.stopped and not machine.consumers and not rebooting:
        verdict = Verdict.PREEMPTED if rental.heard else Verdict.NO_BOOT
        return verdict, rental.detail
    if machine.consumers and set(machine.consumers) == {ConsumerState.QUARANTINED}:
        return Verdict.QUARANTINED, machine.detail or ""
    if rental.ready_at is None:
        if rental.id and now - max(rental.requested_at, listening_since) >= rules.boot_timeout:
            late = f"not ready within boot_timeout ({show_duration(rules.boot_timeout)})"
            verdict = Verdict.NO_LOAD if rental.heard else Verdict.NO_BOOT
            detail = machine.detail if rental.heard else rental.detail
            if detail:
                late += f"; {detail}"
            return verdict, late
        return None
    waited = now - max(rental.ready_at, listening_since)
    if rules.result_timeout and waited >= rules.result_timeout and not rental.tally.shards:
        return Verdict.NO_RESULT, f"it committed nothing in {show_duration(rules.result_timeout)}"
    return None
