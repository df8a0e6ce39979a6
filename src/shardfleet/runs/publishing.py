"""Publishing a run, and the commands that put shards back in its queue."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from shardfleet.consumer.edges.handler_process import check_handler
from shardfleet.handler.loading import handler_file
from shardfleet.ledger.run_ledger import RunLedger
from shardfleet.model import locations
from shardfleet.model.errors import BrokerError, UsageError
from shardfleet.model.run import Run
from shardfleet.model.servers import ServerUrls
from shardfleet.model.status import RunStatus
from shardfleet.model.text import some_of
from shardfleet.model.units import plural
from shardfleet.producer import revise
from shardfleet.producer.plan import Plan
from shardfleet.producer.reconcile import Tally, reconcile
from shardfleet.producer.site import Site
from shardfleet.runs.failures import receipts_with_failed_rows
from shardfleet.runs.inspection import status_of
from shardfleet.runs.sites import Target, connected, records_of, say, site_of
from shardfleet.servers.access import use_servers

log = logging.getLogger(__name__)

_MANY_CONSUMERS = 64


@dataclass(frozen=True)
class Published:
    run_id: str
    tally: Tally
    status: RunStatus


def publish(run: Run, *, limit: int | None = None, keep_changed: bool = False) -> RunStatus:
    """Queue the shards that have no output yet. Safe to repeat at any time."""
    with checked_plan(run, keep_changed=keep_changed) as plan, use_servers(say) as urls:
        return publish_plan(plan, urls, limit=limit, keep_changed=keep_changed).status


def checked_plan(run: Run, *, keep_changed: bool = False, import_handler: bool = True) -> Plan:
    """Find everything that can be refused without touching the output or the servers."""
    _require_writable(run.output_location)
    if run.handler:
        handler_file(run.handler, run.base_dir)
    with ExitStack() as cleanup:
        plan = cleanup.enter_context(Plan(run, records_of(run)))
        if not keep_changed:
            plan.refuse_changed_inputs()
        if import_handler:
            check_handler(run)
        cleanup.pop_all()
    return plan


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
    limit: int | None = None,
    keep_changed: bool = False,
    consumers: int | None = None,
) -> Published:
    """`run_id` is used if this is the first publish. `consumers` is how many there will be, if that is known."""
    run, records = plan.run, plan.records
    if plan.cutter and plan.cutter.uncut and plan.total < (consumers or _MANY_CONSUMERS):
        log.warning(
            "A compressed file cannot be cut into shards (%s), so at most %s can work at once. "
            "Unpack it, or split it into more files.",
            some_of(plan.cutter.uncut, 3), plural(plan.total, "consumer"),
        )  # fmt: skip
    run_id = run_id or revise.new_run_id()
    with connected(urls) as (ledger, broker):
        record = revise.start_run(plan, run_id)
        site = Site(records, RunLedger(ledger, record.run_id), broker)
        with site.locked() as token:
            # Another publish may have changed the list while we waited.
            with plan if records.shards_version() == plan.based_on else Plan(run, records) as current:
                if not keep_changed:
                    current.refuse_changed_inputs()
                _apply(current)
                brand_new = current.based_on is None
            revise.unblock(site)
            revise.limit_to(records, limit)
            tally = _reconcile(site, token, brand_new=brand_new)
        return Published(record.run_id, tally, status_of(records, site.ledger))


def _apply(plan: Plan) -> None:
    if plan.dropped:
        log.warning(
            "Dropping %s whose input has gone: %s.", plural(len(plan.dropped), "shard"), some_of(plan.dropped)
        )
    revise.apply(plan)


def _reconcile(site: Site, token: str, *, brand_new: bool = False) -> Tally:
    confirmed: list[int] = []
    try:
        return reconcile(site, token, brand_new=brand_new, on_confirmed=confirmed.append)
    except BrokerError as error:
        raise BrokerError(
            f"{error.cause} It had confirmed {plural(sum(confirmed), 'shard')}.",
            f"{error.fix} Then repeat the command: it queues only what is missing.",
        ) from None


def revise_run(target: Target, change: Callable[[Site], int]) -> tuple[int, RunStatus]:
    """Make a change under the run's lock, then reconcile. Returns the change's count."""
    records = records_of(target)
    with site_of(records) as site:
        with site.locked() as token:
            count = change(site)
            _reconcile(site, token)
        return count, status_of(records, site.ledger)


def retry(target: Target) -> tuple[int, RunStatus]:
    return revise_run(target, revise.retry)


def redo(
    target: Target,
    shard_ids: Sequence[str],
    *,
    changed: bool,
    consumer: str | None,
    code_hash: str | None,
    failed_rows: bool = False,
) -> tuple[int, RunStatus]:
    if not (shard_ids or changed or consumer or code_hash or failed_rows):
        raise UsageError(
            "Nothing was chosen to redo.",
            "Give shard ids, --changed, --failed-rows, --consumer or --code-hash.",
        )
    if changed and not isinstance(target, Run):
        raise UsageError("--changed has to list the inputs.", "Give the run file in place of the output.")
    records = records_of(target)
    if failed_rows:
        shard_ids = [*shard_ids, *(receipt["id"] for receipt in receipts_with_failed_rows(records))]
    chosen = [job.id for job in revise.select(records, shard_ids, consumer, code_hash)]

    def discard(site: Site) -> int:
        with ExitStack() as cleanup:
            plan = (
                cleanup.enter_context(Plan(target, records)) if changed and isinstance(target, Run) else None
            )
            jobs = revise.select(records, chosen + (plan.changed_done if plan else []), None, None)
            revise.discard_outputs(records, jobs)
            if plan:
                _apply(plan)
        return len(jobs)

    return revise_run(target, discard)
