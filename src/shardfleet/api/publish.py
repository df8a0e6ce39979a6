"""Publishing a run, and the commands that put shards back in its queue."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from shardfleet.consumer.handler_check import check_handler
from shardfleet.fleet.state_file import StateFile
from shardfleet.inputs.listing import ListingWarnings
from shardfleet.output.records import Target, records_of
from shardfleet.planning import changes
from shardfleet.planning.choices import Choices
from shardfleet.planning.identity import new_run_id, own_ledger
from shardfleet.planning.plan import Plan
from shardfleet.planning.recipe import differences, require_same_recipe
from shardfleet.planning.reconcile import reconcile
from shardfleet.planning.stores import RunStores
from shardfleet.planning.tally import Tally
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.connections import connected, stores_of
from shardfleet.servers.finder import ServerFinder
from shardfleet.servers.shared.access import ServerAccess
from shardfleet.spec.errors import BrokerError, UsageError
from shardfleet.spec.run import Run
from shardfleet.spec.run_values import NOTEBOOK
from shardfleet.spec.status import RunStatus
from shardfleet.text import locations
from shardfleet.text.display import one_line, some_of
from shardfleet.text.units import plural
from shardfleet.usercode.imports import handler_file
from shardfleet.views.status import status_of

log = logging.getLogger(__name__)

_MANY_CONSUMERS = 64
AT_WORK = 3.0  # seconds since a heartbeat


@dataclass(frozen=True)
class Published:
    run_id: str
    tally: Tally
    status: RunStatus


@contextmanager
def publishing(
    run: Run, choices: Choices, *, import_handler: bool = True
) -> Iterator[tuple[Plan, Published, ServerAccess]]:
    """Publish the run, and keep its servers at hand."""
    with (
        checked_plan(run, choices, import_handler=import_handler) as plan,
        ServerFinder(plan.records, run.stale_after).claimed() as access,
    ):
        yield plan, publish_plan(plan, access.urls), access


def checked_plan(run: Run, choices: Choices | None = None, *, import_handler: bool = True) -> Plan:
    """Find everything that can be refused without touching the output or the servers."""
    _require_writable(run.output_location)
    if run.handler and run.handler.startswith(f"{NOTEBOOK}:"):
        raise UsageError(
            "The handler is defined in a notebook, where other hosts' consumers cannot find it.",
            "Use `execute`, or move the handler to a .py file.",
        )
    if run.handler:
        handler_file(run.handler, run.base_dir)
    with ExitStack() as cleanup:
        plan = cleanup.enter_context(Plan(run, records_of(run), choices or Choices()))
        plan.require_publishable()
        plan.records.store.remember_receipts()
        _mention(plan.warnings)
        if import_handler:
            check_handler(run)
        cleanup.pop_all()
    return plan


def _mention(warnings: ListingWarnings) -> None:
    if warnings.dead_ends:
        log.warning(
            "Skipping links that lead nowhere, and may be folders of inputs: %s.", some_of(warnings.dead_ends)
        )
    if warnings.other_runs:
        log.warning(
            "`input` takes in the outputs of another run, in %s. If that is not meant, narrow it.",
            some_of(warnings.other_runs),
        )


def _require_writable(location: str) -> None:
    if locations.is_remote(location):
        return
    existing = location
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    if not os.path.isdir(existing) or not os.access(existing, os.W_OK | os.X_OK):
        why = "is not writable" if os.path.isdir(existing) else "is not a folder"
        raise UsageError(
            f"Cannot write to the output {location}: {existing} {why}.",
            "Choose an output folder that this user can write to.",
        )


def publish_plan(
    plan: Plan,
    urls: ServerUrls,
    *,
    run_id: str | None = None,
    consumers: int | None = None,
    is_joining: Callable[[RunLedger], bool] | None = None,
) -> Published:
    """`run_id` is used if the run begins here. `consumers` is how many there will be, if that is known.

    `is_joining` tells, under the lock, that another host has begun on the run. What that one decided then stands.
    """
    run, records, choices = plan.run, plan.records, plan.choices
    if plan.sharder and plan.sharder.uncut and plan.total < (consumers or _MANY_CONSUMERS):
        log.warning(
            "A compressed file cannot be cut into shards (%s), so at most %s can work at once. "
            "Unpack it, or split it into more files.",
            some_of(plan.sharder.uncut, 3), plural(plan.total, "consumer"),
        )  # fmt: skip
    run_id = run_id or new_run_id()
    with connected(urls) as (ledger, broker):
        changes.prepare(plan)
        if plan.replaced:
            _replace(RunStores(records, own_ledger(records, ledger), broker), plan, run_id)
        changes.start_run(plan, run_id)
        stores = RunStores(records, own_ledger(records, ledger), broker)
        with stores.locked() as token:
            records.confirm(stores.run_id)
            stores.ledger.arrive()
            with (
                Plan(run, records, replace(choices, overwrite=False))
                if plan.is_outdated()
                else plan as current
            ):
                current.require_publishable()
                apply_plan(stores, current)
                brand_new = current.based_on is None
            if not (is_joining and is_joining(stores.ledger)):
                if choices.retry_failed:
                    changes.retry(stores)
                changes.unblock(stores)
            changes.limit_to(stores, choices.limit)
            tally = _reconcile(stores, token, brand_new=brand_new)
        return Published(stores.run_id, tally, status_of(records, stores.ledger))


def _replace(stores: RunStores, plan: Plan, run_id: str) -> None:
    records = stores.records
    if (fleet := StateFile(records.store).read()) and fleet.open:
        raise UsageError(
            f"The run in {one_line(records.store.location)} still has rented machines.",
            "End them first:\n  shardfleet fleet down RUN",
        )
    with stores.locked():
        if (record := records.require_run()).run_id != stores.run_id:  # another command has just replaced it
            return
        if not plan.choices.overwrite:
            live = stores.ledger.status(failures=0, events=1)
            at_work = live and any(one.shards and one.heartbeat_age < AT_WORK for one in live.consumers)
            if at_work or records.has_outputs():
                require_same_recipe(plan.run, record)
        changes.replace_run(stores, plan, run_id)


def apply_plan(stores: RunStores, plan: Plan) -> None:
    if plan.dropped:
        log.warning(
            "Dropping %s whose input has gone: %s.", plural(len(plan.dropped), "shard"), some_of(plan.dropped)
        )
    changes.apply(stores, plan)


def _reconcile(stores: RunStores, token: str, *, brand_new: bool = False) -> Tally:
    confirmed: list[int] = []
    try:
        return reconcile(stores, token, brand_new=brand_new, on_confirmed=confirmed.append)
    except BrokerError as error:
        raise BrokerError(
            f"{error.cause} It had confirmed {plural(sum(confirmed), 'shard')}.",
            f"{error.fix} Then repeat the command: it queues only what is missing.",
        ) from None


def revise_run(target: Target, change: Callable[[RunStores], int]) -> tuple[int, RunStatus]:
    """Make a change under the run's lock, then reconcile. Returns the change's count."""
    records = records_of(target)
    with stores_of(records) as stores:
        with stores.locked() as token:
            records.confirm(stores.run_id)
            if isinstance(target, Run) and not differences(records.require_run(), target):
                changes.set_limits(records, target)
            count = change(stores)
            changes.forget_breach(records)
            _reconcile(stores, token)
        return count, status_of(records, stores.ledger)


def retry(target: Target) -> tuple[int, RunStatus]:
    return revise_run(target, changes.retry)
