"""A host keeps a file for each ticket that it has seen, and so can bring back the runs that Redis loses."""

import hashlib
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from shardfleet.host.files import write_private
from shardfleet.output.records import records_of
from shardfleet.planning.reconciler import Reconciler
from shardfleet.planning.stores import RunStores
from shardfleet.pool import tickets
from shardfleet.queue.base import Broker
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.raw_status import ticket_from
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.spec.errors import ShardfleetError
from shardfleet.spec.pool import Ticket
from shardfleet.spec.status import ENDED

log = logging.getLogger(__name__)

_KEPT = 7 * 86400  # seconds, for a ticket whose output cannot be reached


class TicketMemory:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def remember(self, ticket: Ticket) -> None:
        name = hashlib.sha256(repr(ticket.work).encode()).hexdigest()[:32]
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_private(self._folder / f"{name}.json", ticket.model_dump_json())
        except OSError as error:
            log.warning("Cannot keep a ticket in %s: %s.", self._folder, error.strerror)

    def recall(self, server: Ledger, broker: Broker, listed: Collection[Ticket]) -> None:
        """Reconcile the runs that should be `listed` and are not. Forget those that have ended or been withdrawn."""
        at_hand = {ticket.work for ticket in listed}
        for file in self._folder.glob("*.json"):
            with suppress(OSError):
                ticket = ticket_from(file.read_text(errors="replace"))
                if ticket and ticket.work in at_hand:
                    file.touch()
                elif not (ticket and _is_wanted(ticket, server, broker, time.time() - file.stat().st_mtime)):
                    file.unlink()


def _is_wanted(ticket: Ticket, server: Ledger, broker: Broker, age: float) -> bool:
    is_wanted = False
    try:
        for run_id, output in ticket.runs.items():
            is_wanted |= _bring_back(RunStores(records_of(output), RunLedger(server, run_id), broker), ticket)
    except ShardfleetError as error:
        log.debug("Could not bring back %s: %s", ticket.output, error.cause)
        return age < _KEPT
    return is_wanted


def _bring_back(stores: RunStores, ticket: Ticket) -> bool:
    """False if there is no need to, now or later."""
    if stores.ledger.state() in ENDED:
        return False
    stores.records.require_run()
    if not tickets.is_presented(stores, ticket):
        return False
    stores.ledger.request_reconcile()
    Reconciler(stores).poll()
    return True
