"""A fleet in words."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from shardfleet.spec.fleet_report import FleetReport, HostReport
from shardfleet.text.display import one_line
from shardfleet.text.units import plural, show_amount, show_duration, show_size

if TYPE_CHECKING:
    from shardfleet.api.fleet_cleanup import LabelledMachine
    from shardfleet.api.fleet_up import Quote

_ROWS_LISTED = 12
_OLD_REPORT = 180.0
_CONTROLLERS = {"alive": "has a controller", "gone": "no controller", "unknown": "cannot read its store"}


def dollars(amount: float) -> str:
    """Cents, and more digits only where cents would hide the amount."""
    decimals = 2 if amount <= 0 or amount >= 0.1 else min(1 - math.floor(math.log10(amount)), 9)
    return f"${amount:,.{decimals}f}"


def _table(rows: Sequence[Sequence[str]], indent: str = "  ") -> Iterator[str]:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield (
            indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width)
        ).rstrip()


def fleet_line(report: FleetReport) -> str:
    parts = [f"step {report.ramp_step} of {len(report.ramp)}"]
    if report.machines_running is not None:
        parts.append(f"{report.machines_running:,} running, {report.machines_booting or 0:,} booting")
    if report.machines_wanted:
        parts.append(f"{report.machines_wanted:,} wanted")
    if report.spend_dollars is not None:
        cap = f" of {dollars(report.max_spend_dollars)}" if report.max_spend_dollars else ""
        parts.append(f"spent {dollars(report.spend_dollars)}{cap}")
    if report.dollars_per_hour:
        parts.append(f"{dollars(report.dollars_per_hour)}/h")
    return f"Fleet on {one_line(report.provider)}: {', '.join(parts)}"


def fleet_lines(report: FleetReport, *, with_note: bool = True) -> Iterator[str]:
    yield fleet_line(report)
    age = time.time() - report.updated_at
    if age > _OLD_REPORT and (report.dollars_per_hour or report.machines_running or report.machines_booting):
        yield f"  Its controller last reported {show_duration(age)} ago. Run `fleet up` again, or `fleet down`."
    if report.note and with_note:
        yield f"  {one_line(report.note)}"
    outlook = []
    if report.shards_per_hour and report.eta_seconds:
        outlook.append(f"{show_amount(round(report.shards_per_hour, 1))} shards/h")
        outlook.append(f"ETA {show_duration(report.eta_seconds)} at this size")
    if report.forecast_dollars is not None and report.forecast_dollars != report.spend_dollars:
        over = report.max_spend_dollars and report.forecast_dollars > report.max_spend_dollars
        outlook.append(
            f"forecast {dollars(report.forecast_dollars)} in all{', OVER max_spend' if over else ''}"
        )
    if outlook:
        yield f"  {', '.join(outlook)}"
    # The poorest value comes first, so that a large fleet does not hide it.
    hosts = sorted(report.hosts, key=lambda h: (not h.dollars_per_hour, -h.dollars_per_unit.get("shards", 0)))
    yield from _table([_host_row(host) for host in hosts[:_ROWS_LISTED]])
    if len(hosts) > _ROWS_LISTED:
        yield f"  and {len(hosts) - _ROWS_LISTED:,} more hosts; `status --json` lists all"


def _host_row(host: HostReport) -> list[str]:
    costs = [_unit_cost(name, cost) for name, cost in list(host.dollars_per_unit.items())[:3]]
    spent = "" if host.spend_dollars is None else dollars(host.spend_dollars)
    return [host.host, host.gpu or "", host.state, plural(host.shards, "shard"), spent, ", ".join(costs)]


def _unit_cost(name: str, cost: float) -> str:
    if name == "shards":
        return f"{dollars(cost)} per shard"
    if cost >= 0.001:
        return f"{dollars(cost)} per unit of {name}"
    return f"{dollars(cost * 1e6)} per million {name}"


def quote_lines(quote: "Quote") -> Iterator[str]:
    fleet = quote.run.fleet
    assert fleet is not None
    yield f"{one_line(quote.run.name)}: {plural(quote.shards_left, 'shard')} to do on {fleet.provider}"
    if not quote.shards_left:
        return
    yield f"  code     {plural(quote.code_files, 'file')}, {show_size(quote.code_bytes)} packed"
    yield f"  forward  {', '.join(fleet.env) or 'no variables'}"
    if quote.machines_on_record:
        yield f"  exists   {plural(quote.machines_on_record, 'machine')}, as last recorded"
    if not fleet.paid:
        yield f"  ramp     {', '.join(str(step.wanted) for step in quote.steps)} machines, at no charge"
        return
    if fleet.max_spend:
        yield f"  budget   {dollars(fleet.max_spend)}" + (
            f", {dollars(quote.spent)} spent" if quote.spent else ""
        )
    if not quote.offers:
        yield (
            quote.search_problem or "No offer matches. Widen gpu_types or [fleet.filter], or raise max_price."
        )
        yield from filter(None, [quote.search_terms])
        return
    yield f"{plural(len(quote.offers), 'offer')}, cheapest first"
    yield from _table(
        [
            [
                f"${offer.price or 0:.3f}/h",
                offer.gpu or "",
                f"host {offer.host}" if offer.host else "",
                offer.place or "",
            ]
            for offer in quote.offers[:_ROWS_LISTED]
        ]
    )
    yield "Ramp"
    yield from _table(
        [
            [
                plural(step.wanted, "machine"),
                f"${step.dollars_per_hour:,.2f}/h",
                f"for the {step.available:,} on offer" if step.available < step.wanted else "",
            ]
            for step in quote.steps
        ]
    )


def found_lines(provider: str, found: Sequence["LabelledMachine"]) -> Iterator[str]:
    yield f"{provider}: {plural(len(found), 'machine')} with a shardfleet label"
    yield from _table(
        [
            [
                machine.id,
                machine.state,
                f"${machine.price:.3f}/h" if machine.price else "",
                f"{show_duration(max(0, time.time() - machine.started_at))} old"
                if machine.started_at
                else "",
                machine.output or machine.label,
                _CONTROLLERS[controller],
            ]
            for machine, controller in found
        ]
    )
