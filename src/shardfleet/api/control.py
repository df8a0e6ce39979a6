"""Pausing, resuming and cancelling. The store is told first, so the decision outlives Redis."""

from typing import Literal

from shardfleet.api.publish import revise_run
from shardfleet.output.pipeline import published_steps, served_records
from shardfleet.output.records import Records, Target, records_of
from shardfleet.planning import changes
from shardfleet.planning.identity import own_ledger
from shardfleet.planning.reconcile import reconcile
from shardfleet.planning.stores import RunStores
from shardfleet.servers.connections import connected
from shardfleet.servers.finder import ServerFinder
from shardfleet.spec.errors import UsageError
from shardfleet.spec.status import RunState, RunStatus
from shardfleet.views.status import current_status


def pause(target: Target) -> RunStatus:
    """Running shards finish; no new one starts."""
    return _stop(target, RunState.PAUSED, None)


def cancel(target: Target, reason: str | None = None) -> RunStatus:
    """Running shards are stopped, and consumers exit. Outputs stay."""
    return _stop(target, RunState.CANCELLED, reason)


def _stop(
    target: Target, state: Literal[RunState.PAUSED, RunState.CANCELLED], reason: str | None
) -> RunStatus:
    for one in published_steps(target).values() or [target]:
        _stop_one(records_of(one), state, reason)
    return current_status(target)


def _stop_one(
    records: Records, state: Literal[RunState.PAUSED, RunState.CANCELLED], reason: str | None
) -> None:
    records.require_run()
    if records.summary() is not None:
        return
    stop = records.stop()
    if state == RunState.PAUSED and stop and stop.state != RunState.PAUSED:
        raise UsageError(
            f"The run is {stop.state}, so it cannot be paused.", "To reopen it:\n  shardfleet resume RUN"
        )
    records.set_stop(state, reason)
    with ServerFinder(records).running() as urls:
        if urls is not None:
            with connected(urls) as (ledger, broker):
                stores = RunStores(records, own_ledger(records, ledger), broker)
                stores.ledger.set_state(state, reason)  # at once; a reconcile of a large run takes a while
                with stores.locked() as token:
                    reconcile(stores, token)


def resume(target: Target) -> RunStatus:
    """Undo a pause, a cancellation or a stop for a broken recipe, and lift quarantines."""

    def reopen(stores: RunStores, _: Target) -> int:
        changes.unblock(stores)
        stores.records.clear_stop()
        stores.ledger.lift_quarantines()
        return 0

    records = records_of(target)
    if ServerFinder(records).is_out_of_reach():  # its host watches the store
        for one in served_records(records):
            one.clear_stop()
        return current_status(target)
    return revise_run(target, reopen)[1]
