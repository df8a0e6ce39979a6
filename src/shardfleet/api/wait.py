"""`publish --wait`: following a run that others work on."""

import time
from collections.abc import Callable

from shardfleet.monitor.monitor import Monitor
from shardfleet.output.pipeline import has_success
from shardfleet.output.records import records_of
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.servers.shared.access import ServerAccess
from shardfleet.spec.backoff import WaitNotice, patiently
from shardfleet.spec.errors import LedgerError
from shardfleet.spec.run import Run
from shardfleet.spec.status import RunState, RunStatus
from shardfleet.views.notifications import tell_if_ended
from shardfleet.views.pipeline import as_one_status
from shardfleet.views.pool import look_up_waits
from shardfleet.views.status import status_on

OnStatus = Callable[[RunStatus], None]
STATUS_INTERVAL = 0.25


def wait_for_end(run: Run, access: ServerAccess, on_status: OnStatus) -> RunStatus:
    """Returns once the run has ended, or has done all that `--limit` let through."""
    records = records_of(run)
    run_ids = [records_of(one).require_run().run_id for one in run.served_runs]
    with Ledger(access.urls) as server, Monitor(access.urls, run_ids=run_ids, on_end=tell_if_ended):

        def look() -> RunStatus | None:
            try:
                found = [RunLedger(server, run_id).status(failures=0, events=1) for run_id in run_ids]
                statuses = [status for status in found if status]
                look_up_waits(server, statuses)
            except LedgerError:
                if access.moves and has_success(records):  # shared servers go with the run's end
                    return None
                raise
            return as_one_status(run, statuses) if len(statuses) == len(found) else None

        while True:
            status = patiently(look, run.outage_patience, WaitNotice())
            if status is None:
                is_finished = has_success(records)
            else:
                on_status(status)
                is_finished = status.ended or status.state == RunState.PARTIAL
            if is_finished:
                return status_on(server, run)
            access.check()
            time.sleep(STATUS_INTERVAL)
