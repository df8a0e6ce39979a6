"""Publishing a run, and the commands that put shards back in its queue."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from shardfleet.api import question
from shardfleet.consumer.handler_check import check_handler
from shardfleet.fleet.state_file import StateFile
from shardfleet.inputs.listing import ListingWarnings
from shardfleet.output.records import Target, records_of
from shardfleet.planning import apply, changes
from shardfleet.planning.choices import Choices
from shardfleet.planning.forecast import forecast_of
from shardfleet.planning.identity import new_run_id, own_ledger
from shardfleet.planning.plan import Plan
from shardfleet.planning.recipe import differences, require_same_recipe
from shardfleet.planning.reconcile import reconcile
from shardfleet.planning.staleness import Staleness
from shardfleet.planning.stores import RunStores
from shardfleet.planning.tally import Tally
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.connections import connected, stores_of
from shardfleet.servers.finder import ServerFinder
from shardfleet.servers.shared.access import ServerAccess
from shardfleet.spec.errors import BrokerError, UsageError
from shardfleet.spec.forecast import Forecast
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
_REPLANS = 3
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
    """Find everything that can be refused, and get any answer, without touching the output or the servers."""
    _require_writable(run.output_location)
    _require_handlers_file(run)
    with ExitStack() as cleanup:
        plan = cleanup.enter_context(_steady_plan(run, choices or Choices()))
        question.require_possible(plan)
        if plan.tasks.unanswered and question.is_on_a_terminal():
            answered, is_yes = question.ask(plan)
            if is_yes:
                plan.agree(answered)
            else:
                plan.close()
                plan = cleanup.enter_context(Plan(run, plan.records, answered))
        question.require_answered(plan)
        plan.records.store.remember_receipts()
        _mention(plan.warnings)
        # Code that does not even import must not displace finished work.
        is_new_code_on_old_work = plan.tasks.stale_versions and plan.choices.command == "run"
        if import_handler or is_new_code_on_old_work:
            check_handler(run)
        cleanup.pop_all()
    return plan


def _require_handlers_file(run: Run) -> None:
    if run.handler and run.handler.startswith(f"{NOTEBOOK}:"):
        raise UsageError(
            "The handler is defined in a notebook, where other hosts' consumers cannot find it.",
            "Use `execute`, or move the handler to a .py file.",
        )
    if run.handler:
        handler_file(run.handler, run.base_dir)


def _steady_plan(run: Run, choices: Choices) -> Plan:
    """A plan that is made while another host publishes may find fault where there is none."""
    for _ in range(_REPLANS):
        plan = Plan(run, records_of(run), choices)
        if not (plan.tasks.unanswered and plan.is_outdated()):
            return plan
        plan.close()
    return Plan(run, records_of(run), choices)


def forecast(run: Run, choices: Choices) -> Forecast:
    """What `run` would do with these choices. It changes nothing, and needs no server."""
    _require_handlers_file(run)
    with _steady_plan(run, choices) as plan:
        question.require_possible(plan)
        return forecast_of(plan)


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
    is_joining: Callable[[RunLedger], bool] = lambda ledger: False,
) -> Published:
    """`run_id` is used if the run begins here. `consumers` is how many there will be, if that is known.

    `is_joining` tells, under the lock, that another host has begun on the run. What that one decided then stands.
    """
    records = plan.records
    _warn_of_uncut_files(plan, consumers or _MANY_CONSUMERS)
    run_id = run_id or new_run_id()
    with connected(urls) as (ledger, broker):
        apply.prepare(plan)
        has_replaced = False
        if plan.replaced:
            has_replaced = _replace(RunStores(records, own_ledger(records, ledger), broker), plan, run_id)
        apply.start_run(plan, run_id)
        stores = RunStores(records, own_ledger(records, ledger), broker)
        with stores.locked() as token:
            records.confirm(stores.run_id)
            stores.ledger.arrive()
            brand_new = records.shards_version() is None
            _apply(stores, plan, has_replaced=has_replaced, is_joining=is_joining(stores.ledger))
            tally = _reconcile(stores, token, brand_new=brand_new)
        return Published(stores.run_id, tally, status_of(records, stores.ledger))


def _warn_of_uncut_files(plan: Plan, consumers: int) -> None:
    if plan.sharder and plan.sharder.uncut and len(plan.shards) < consumers:
        log.warning(
            "A compressed file cannot be cut into shards (%s), so at most %s can work at once. "
            "Unpack it, or split it into more files.",
            some_of(plan.sharder.uncut, 3), plural(len(plan.shards), "consumer"),
        )  # fmt: skip


def _apply(stores: RunStores, plan: Plan, *, has_replaced: bool, is_joining: bool) -> None:
    """Under the lock. If another command got there first, the plan is made again, so that nothing is applied twice."""
    records = stores.records
    choices = replace(
        plan.choices, overwrite=False, retry_failed=plan.choices.retry_failed and not is_joining
    )
    is_outdated = records.shards_version() is not None if has_replaced else plan.is_outdated()
    is_outdated |= bool(differences(records.require_run().recipe, plan.run)) and plan.record is None
    is_outdated |= is_joining and Staleness.FAILED_ROWS in plan.tasks.findings
    with Plan(plan.run, records, choices) if is_outdated else plan as current:
        question.require_answered(current)
        if current.replaced and current is not plan:
            require_same_recipe(plan.run, current.replaced.recipe)
        _require_no_rival(stores, current)
        apply.apply(stores, current)
    if choices.retry_failed:
        changes.retry(stores)
    if not is_joining:
        changes.unblock(stores)
    if choices.head is not None:
        changes.release_only(stores, current.tasks.released)
    elif choices.limit is not None:
        changes.limit_to(stores, choices.limit)
    else:
        records.release_only(None)


def _require_no_rival(stores: RunStores, plan: Plan) -> None:
    """Another recipe needs no yes while there is no output, unless consumers are at work on one."""
    stored = stores.records.require_run().recipe
    if plan.choices.overwrite or Staleness.RECIPE in plan.answers.remake or not differences(stored, plan.run):
        return
    live = stores.ledger.status(failures=0, events=1)
    if live and any(one.shards and one.heartbeat_age < AT_WORK for one in live.consumers):
        require_same_recipe(plan.run, stored)


def _replace(stores: RunStores, plan: Plan, run_id: str) -> bool:
    """False if another command has just done that."""
    records = stores.records
    fleet = StateFile(records.store).read()
    if fleet and fleet.open:
        raise UsageError(
            f"The run in {one_line(records.store.location)} still has rented machines.",
            "End them first:\n  shardfleet fleet down RUN",
        )
    with stores.locked():
        record = records.require_run()
        if record.run_id != stores.run_id:
            return False
        if not plan.choices.overwrite:
            if not differences(record.recipe, plan.run):
                return False
            _require_no_rival(stores, plan)
            if (
                Staleness.RECIPE not in plan.answers.remake
                and not plan.tasks.replaced
                and records.has_outputs()
            ):
                require_same_recipe(plan.run, record.recipe)  # one has been finished meanwhile
        apply.replace_run(stores, plan, run_id)
    return True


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
            if isinstance(target, Run) and not differences(records.require_run().recipe, target):
                changes.set_limits(records, target)
            count = change(stores)
            changes.forget_breach(records)
            _reconcile(stores, token)
        return count, status_of(records, stores.ledger)


def retry(target: Target) -> tuple[int, RunStatus]:
    return revise_run(target, changes.retry)
