"""Pausing, resuming and cancelling. The store is told first, so the decision outlives Redis."""

from typing import Literal

from shardfleet.model.errors import UsageError
from shardfleet.model.status import RunState, RunStatus
from shardfleet.producer import revise
from shardfleet.producer.reconcile import reconcile
from shardfleet.producer.site import Site
from shardfleet.runs.hosting.finding import Finder
from shardfleet.runs.inspection import status
from shardfleet.runs.publishing import revise_run
from shardfleet.runs.sites import Target, connected, own_ledger, records_of


def pause(target: Target) -> RunStatus:
    """Running shards finish; no new one starts."""
    return _stop(target, RunState.PAUSED, None)


def cancel(target: Target, reason: str | None = None) -> RunStatus:
    """Running shards are stopped, and consumers exit. Outputs stay."""
    return _stop(target, RunState.CANCELLED, reason)


def _stop(
    target: Target, state: Literal[RunState.PAUSED, RunState.CANCELLED], reason: str | None
) -> RunStatus:
    records = records_of(target)
    records.require_run()
    if records.summary() is not None:
        return status(target)
    if state == RunState.PAUSED and (stop := records.stop()) and stop.state != RunState.PAUSED:
        raise UsageError(
            f"The run is {stop.state}, so it cannot be paused.", "To reopen it:\n  shardfleet resume RUN"
        )
    records.set_stop(state, reason)
    with Finder(records).running() as urls:
        if urls is not None:
            with connected(urls) as (ledger, broker):
                site = Site(records, own_ledger(records, ledger), broker)
                site.ledger.set_state(state, reason)  # at once; a reconcile of a large run takes a while
                with site.locked() as token:
                    reconcile(site, token)
    return status(target)


def resume(target: Target) -> RunStatus:
    """Undo a pause, a cancellation or a stop for a broken recipe, and lift quarantines."""

    def reopen(site: Site) -> int:
        revise.unblock(site)
        site.records.clear_stop()
        site.ledger.lift_quarantines()
        return 0

    records = records_of(target)
    if Finder(records).is_out_of_reach():  # its host watches the store
        records.clear_stop()
        return status(target)
    return revise_run(target, reopen)[1]
