"""The fleet as `status` and the metrics show it. No I/O."""

from collections import defaultdict

from shardfleet.fleet import spend
from shardfleet.fleet.ramp import machines_wanted
from shardfleet.fleet.state import FleetState, Rental, Verdict
from shardfleet.fleet.view import Rules, RunView
from shardfleet.spec.fleet_keys import PAID_PROVIDERS
from shardfleet.spec.fleet_report import FleetReport, HostReport
from shardfleet.spec.receipt import Counts, add_counts


def report(
    state: FleetState, rules: Rules, run: RunView | None, now: float, note: str | None, listed: bool
) -> FleetReport:
    """Describe the fleet. Its machines are counted only if `listed`, which says that the last listing worked."""
    paid = state.provider in PAID_PROVIDERS
    spent = spend.cost(state.rentals, now)
    speed = spend.speed(state, now)
    rate = speed.shards_per_second
    forecast = None
    if run and paid and (speed.dollars_per_shard is not None or not run.remaining):
        forecast = spent + run.remaining * (speed.dollars_per_shard or 0)
    hosts: dict[str, list[Rental]] = defaultdict(list)
    for rental in state.rentals:
        if rental.id:
            hosts[rental.host or rental.id].append(rental)
    ready = sum(rental.ready_at is not None for rental in state.serving)
    return FleetReport(
        provider=state.provider,
        updated_at=now,
        note=note,
        machines_wanted=machines_wanted(state, rules, run) if run else 0,
        machines_running=ready if listed else None,
        machines_booting=len(state.serving) - ready if listed else None,
        ramp_step=min(state.step + 1, len(rules.ramp)),
        ramp=list(rules.ramp),
        spend_dollars=spent if paid else None,
        max_spend_dollars=rules.max_spend if paid else None,
        dollars_per_hour=spend.hourly(state) if paid else None,
        forecast_dollars=forecast,
        shards_per_hour=rate * 3600 if rate else None,
        eta_seconds=run.remaining / rate if run and rate else None,
        hosts=[_host_report(host, rentals, now, paid) for host, rentals in hosts.items()],
    )


def last_report(state: FleetState) -> FleetReport:
    """Describe the fleet as it was last saved, for when no controller is running."""
    rules = Rules(tuple(state.ramp), max_spend=state.max_spend)
    return report(state, rules, None, state.saved_at, state.note, listed=not state.open)


def _host_report(host: str, rentals: list[Rental], now: float, paid: bool) -> HostReport:
    spent = spend.cost(rentals, now)
    shards = sum(rental.tally.shards for rental in rentals)
    counts: Counts = {}
    for rental in rentals:
        add_counts(counts, rental.tally.counts)
    latest = max(rentals, key=lambda rental: (rental.open, rental.requested_at))
    units = {"shards": shards, **counts} if paid else {}
    return HostReport(
        host=host,
        gpu=latest.gpu,
        state=_condition(latest),
        dollars_per_hour=sum(rental.price or 0 for rental in rentals if rental.open) if paid else None,
        spend_dollars=spent if paid else None,
        shards=shards,
        counts=counts,
        dollars_per_unit={name: spent / amount for name, amount in units.items() if amount > 0},
    )


def _condition(rental: Rental) -> str:
    if rental.verdict:
        return str(Verdict.RELEASED if rental.verdict == Verdict.LEFT else rental.verdict)
    if rental.ready_at is None:
        return "booting"
    if rental.silent_since:
        return "silent"
    return "idle" if rental.idle_since else "working"
