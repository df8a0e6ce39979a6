"""The pools on one Redis: their hosts, and the tickets of their open runs."""

from typing import NamedTuple

from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.raw_status import ticket_from
from shardfleet.spec.pool import PoolHostReport, Ticket

_POOLS = "pools"  # in the place of a run's id


class Pools(NamedTuple):
    hosts: dict[str, PoolHostReport]
    tickets: dict[str, Ticket]  # by run id

    def only(self, pool: str) -> "Pools":
        return Pools(
            {host: report for host, report in self.hosts.items() if report.pool == pool},
            {run_id: ticket for run_id, ticket in self.tickets.items() if ticket.pool == pool},
        )


def pools_on(server: Ledger) -> Pools:
    answer = server.script("pools", _POOLS)
    hosts = {host: PoolHostReport.model_validate_json(text) for host, text in answer["hosts"].items()}
    tickets = {run_id: ticket_from(text) for run_id, text in answer["tickets"].items()}
    return Pools(hosts, {run_id: ticket for run_id, ticket in tickets.items() if ticket})


def report_host(server: Ledger, host: str, report: PoolHostReport, life: float) -> None:
    """It counts as one of its pool's for the next `life` seconds."""
    server.script(
        "report_host", _POOLS, host=host, report=report.model_dump_json(), life_ms=round(life * 1000)
    )
