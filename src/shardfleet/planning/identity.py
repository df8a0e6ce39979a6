"""Which run on the servers an output folder stands for, since a copied folder has its original's id."""

import logging
import secrets
from contextlib import suppress

from shardfleet.output import copies
from shardfleet.output.records import FLEET_FOLDER, Records, RunRecord
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.spec.errors import LedgerError, LedgerScriptError, StoreError
from shardfleet.text.display import one_line

log = logging.getLogger(__name__)


def _original_of(records: Records, record: RunRecord, server: Ledger | None) -> str | None:
    served = None
    with suppress(LedgerError, LedgerScriptError):
        served = RunLedger(server, record.run_id).output() if server else None
    return copies.original_of(records, record, [served])


def own_run_id(records: Records, server: Ledger | None) -> str:
    """For a command that changes the run. A copied folder becomes a run of its own."""
    record = records.require_run()
    if original := _original_of(records, record, server):
        log.warning(
            "%s is a copy of %s, and is now a run of its own.",
            *map(one_line, (records.store.location, original)),
        )
        records.store.delete(
            [entry.name for entry in records.store.list(FLEET_FOLDER)]
        )  # the original's machines
        record = copies.make_own(records, record, new_run_id())
    return record.run_id


def own_ledger(records: Records, server: Ledger) -> RunLedger:
    return RunLedger(server, own_run_id(records, server))


def ledger_to_read(records: Records, server: Ledger | None) -> RunLedger | None:
    """None for a copied folder, since what the servers hold under its id is another folder's."""
    record = records.require_run()
    return RunLedger(server, record.run_id) if server and not _original_of(records, record, server) else None


def new_run_id() -> str:
    return secrets.token_hex(8)


def require_same_run(records: Records, run_id: str) -> None:
    """Refuse an output that now holds a newer run. One that is merely absent may come back."""
    try:
        record = records.run()
    except StoreError:
        return
    if record is not None and record.run_id != run_id:
        raise StoreError(f"{records.store.location} now holds another run.", "Start the consumer again.")
