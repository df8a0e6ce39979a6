"""`publish --wait`: following a run that others work on."""

import time
from collections.abc import Callable

from shardfleet.monitor.monitor import Monitor
from shardfleet.output.records import Records
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.servers.shared.access import ServerAccess
from shardfleet.spec.backoff import WaitNotice, patiently
from shardfleet.spec.errors import LedgerError
from shardfleet.spec.status import RunState, RunStatus
from shardfleet.views.notifications import tell_if_ended
from shardfleet.views.status import status_of

OnStatus = Callable[[RunStatus], None]
STATUS_INTERVAL = 0.25


def wait_for_end(
    records: Records, run_id: str, access: ServerAccess, patience: float, on_status: OnStatus
) -> RunStatus:
    """Returns once the run has ended, or has done all that `--limit` let through."""
    with Ledger(access.urls) as server, Monitor(access.urls, run_id=run_id, on_end=tell_if_ended):
        ledger = RunLedger(server, run_id)

        def look() -> RunStatus | None:
            try:
                return ledger.status(failures=0, events=1)
            except LedgerError:
                if access.moves and records.summary():  # shared servers go with the run's end
                    return None
                raise

        while True:
            status = patiently(look, patience, WaitNotice())
            if status is None:
                is_finished = records.summary() is not None
            else:
                on_status(status)
                is_finished = status.ended or status.state == RunState.PARTIAL
            if is_finished:
                return status_of(records, ledger)
            access.check()
            time.sleep(STATUS_INTERVAL)
