"""Publishing a run, and the commands that put shards back in its queue."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from shardfleet.api import question
from shardfleet.api.checked_plans import checked_plans
from shardfleet.fleet.state_file import StateFile
from shardfleet.output.pipeline import conclude, published_steps, record_steps
from shardfleet.output.records import Target, records_of
from shardfleet.planning import apply, changes
from shardfleet.planning.choices import Choices
from shardfleet.planning.code_check import CodeCheck
from shardfleet.planning.follow import Follower
from shardfleet.planning.identity import new_run_id, own_ledger
from shardfleet.planning.plan import Plan
from shardfleet.planning.plans import Plans
from shardfleet.planning.recipe import differences, require_same_recipe
from shardfleet.planning.reconcile import reconcile
from shardfleet.planning.staleness import Staleness
from shardfleet.planning.stores import RunStores
from shardfleet.planning.tally import Tally
from shardfleet.pool import tickets
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.connections import connected
from shardfleet.servers.finder import ServerFinder
from shardfleet.servers.shared.access import ServerAccess
from shardfleet.spec.errors import BrokerError, UsageError
from shardfleet.spec.run import Run
from shardfleet.spec.status import RunStatus
from shardfleet.spec.steps import naming_the_step
from shardfleet.text.display import one_line, some_of
from shardfleet.text.units import plural
from shardfleet.views.status import pipeline_status, status_of, status_on

log = logging.getLogger(__name__)

_MANY_CONSUMERS = 64
AT_WORK = 3.0  # seconds since a heartbeat


@dataclass(frozen=True)
class Published:
    run_id: str
    queued: int  # shards, by this publish
    status: RunStatus


@contextmanager
def publishing(
    run: Run, choices: Choices, *, import_handler: bool = True
) -> Iterator[tuple[Plans, Published, ServerAccess]]:
    """Publish the run, and keep its servers at hand."""
    with (
        checked_plans(run, choices, import_handler=import_handler) as plans,
        ServerFinder(records_of(run), run.stale_after, is_for_others=True).claimed() as access,
    ):
        yield plans, publish_plans(plans, access.urls), access


def publish_plans(
    plans: Plans, urls: ServerUrls, is_joining: Callable[[RunLedger], bool] = lambda ledger: False
) -> Published:
    """Publish the run, and send it to its pool if it has one."""
    run = plans.run
    if not run.pool:
        return _publish_steps(plans, partial(publish_plan, urls=urls, is_joining=is_joining))
    from shardfleet.pool.publishing import enter_pool, snapshot_for  # which other runs are spared

    snapshot = snapshot_for(run, urls, afresh=plans.choices.overwrite)
    published = _publish_steps(plans, partial(publish_plan, urls=urls, snapshot=snapshot.sha256))
    enter_pool(run, snapshot, urls)
    with Ledger(urls) as server:
        return replace(published, status=status_on(server, run))


def _publish_steps(plans: Plans, publish: Callable[[Plan], Published]) -> Published:
    """Each step after its source, or else the one run."""
    run = plans.run
    if not run.steps:
        return publish(plans.first)
    records = records_of(run)
    record_steps(run)
    if any(plan.changes_work for plan in plans):
        records.mark_incomplete()
    steps = {}
    for name, plan in zip(run.step_runs, plans, strict=True):
        with naming_the_step(plan.run.step):
            steps[name] = publish(plan)
    conclude(records)
    status = pipeline_status(records, run.name, {name: step.status for name, step in steps.items()})
    return Published(status.run_id or "", sum(step.queued for step in steps.values()), status)


def publish_plan(
    plan: Plan,
    urls: ServerUrls,
    *,
    run_id: str | None = None,
    snapshot: str | None = None,
    is_joining: Callable[[RunLedger], bool] = lambda ledger: False,
) -> Published:
    """`run_id` is used if the run begins here. It leaves any pool, unless that has this very `snapshot`.

    `is_joining` tells, under the lock, that another host has begun on the run. What that one decided then stands.
    """
    records = plan.records
    _warn_of_uncut_files(plan, plan.choices.consumers or _MANY_CONSUMERS)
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
            tickets.withdraw(stores, unless_snapshot=snapshot)
            brand_new = records.shards_version() is None
            _apply(stores, plan, has_replaced=has_replaced, is_joining=is_joining(stores.ledger))
            if plan.run.source_location:
                Follower(plan.run, stores, source_goes_on=plan.choices.source_goes_on).follow()
            tally = _reconcile(stores, token, brand_new=brand_new)
        return Published(stores.run_id, tally.published, status_of(records, stores.ledger))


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


def revise_run(target: Target, change: Callable[[RunStores, Target], int]) -> tuple[int, RunStatus]:
    """Make a change under the run's lock, then reconcile. Returns the change's count.

    A pipeline has it made in each step, the last first, while the steps that it reads are still as they were.
    """
    records = records_of(target)
    steps = published_steps(target)
    with ServerFinder(records).claimed() as access, connected(access.urls) as (server, broker):

        def stores_of(one: Target) -> RunStores:
            return RunStores(records_of(one), own_ledger(records_of(one), server), broker)

        count = sum(_revise(stores_of(one), one, change) for one in reversed([*steps.values()] or [target]))
        for step in steps.values():
            if isinstance(step, Run) and step.source_location:
                _follow(stores_of(step), step)
        return count, status_on(server, target)


def _revise(stores: RunStores, target: Target, change: Callable[[RunStores, Target], int]) -> int:
    records = stores.records
    with stores.locked() as token:
        records.confirm(stores.run_id)
        if isinstance(target, Run) and not differences(records.require_run().recipe, target):
            changes.set_limits(records, target)
        count = change(stores, target)
        changes.forget_breach(records)
        _reconcile(stores, token)
    return count


def _follow(stores: RunStores, step: Run) -> None:
    """A step whose keys or code have been edited is left to the next publish."""
    with stores.locked() as token:
        if CodeCheck(step, stores.records, stores.records.run()).is_published:
            Follower(step, stores, source_goes_on=True).follow()
            _reconcile(stores, token)


def retry(target: Target) -> tuple[int, RunStatus]:
    return revise_run(target, lambda stores, _: changes.retry(stores))
