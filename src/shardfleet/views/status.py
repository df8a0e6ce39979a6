"""Looking at runs without changing them."""

import logging
import math
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from shardfleet.fleet.state_file import stored_report
from shardfleet.output.pipeline import (
    agrees_with_its_source,
    former_steps,
    has_success,
    pipeline_record,
    step_records,
    steps_of,
)
from shardfleet.output.records import Records, Summary, Target, records_of
from shardfleet.output.spend import SpendFiles
from shardfleet.planning.identity import ledger_to_read
from shardfleet.planning.tally import reason_for, stored_tally
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.servers.finder import ServerFinder
from shardfleet.servers.services import running_servers
from shardfleet.spec.busy import verdict
from shardfleet.spec.errors import ExitStatus, LedgerError, LedgerScriptError
from shardfleet.spec.receipt import add_counts
from shardfleet.spec.run import Run
from shardfleet.spec.status import MAX_FAILURES_SHOWN, RunState, RunStatus, ShardTally
from shardfleet.views.caveats import stored_caveats
from shardfleet.views.pipeline import status_of_steps, with_steps_together
from shardfleet.views.pool import look_up_waits

log = logging.getLogger(__name__)


@contextmanager
def ledger_if_up(finder: ServerFinder | None = None) -> Iterator[Ledger | None]:
    with finder.running() if finder else running_servers() as urls:
        if urls is None:
            yield None
            return
        with Ledger(urls) as ledger:
            yield ledger


def current_status(run: Target) -> RunStatus:
    """With no servers up, it reads the store."""
    with looking_at(run) as (found, _):
        return found


@contextmanager
def looking_at(run: Target) -> Iterator[tuple[RunStatus, Ledger | None]]:
    """The run's status, and its servers' ledger if they are up."""
    records = records_of(run)
    if isinstance(run, Run) and not any(records_of(one).run() for one in run.served_runs):
        yield status_on(None, run), None
        return
    finder = ServerFinder(records, run.stale_after if isinstance(run, Run) and run.steps else None)
    with ledger_if_up(finder) as server:
        status = status_on(server, run)
        may_run_elsewhere = server is None and status.state == RunState.INCOMPLETE
        host = finder.host_at_work() if may_run_elsewhere else None
        if host:
            for one in (status, *status.steps.values()):
                one.state = RunState.RUNNING if one.state == RunState.INCOMPLETE else one.state
            status.reason = (
                f"{host.who} is working on it. Its servers are out of reach, so this is read from the output."
            )
        yield status, server


def status_on(server: Ledger | None, run: Target) -> RunStatus:
    """Of a run or a pipeline. With no `server`, from its output alone."""
    records = records_of(run)
    if steps := steps_of(run):
        record = pipeline_record(records)
        name = record.name if record else ""
        if isinstance(run, Run):
            name = run.name
        return pipeline_status(
            records, name, {one: _status_if_published(server, step) for one, step in steps.items()}
        )
    if isinstance(run, Run):
        return _status_if_published(server, run)
    return status_of(records, ledger_to_read(records, server))


def _status_if_published(server: Ledger | None, step: Target) -> RunStatus:
    records = records_of(step)
    if records.run() is None:
        name = step.name if isinstance(step, Run) else posixpath.basename(step)
        return RunStatus(name=name, output=records.store.location, state=RunState.UNPUBLISHED)
    return status_of(records, ledger_to_read(records, server))


def pipeline_status(records: Records, name: str, steps: Mapping[str, RunStatus]) -> RunStatus:
    status = status_of_steps(name, records.store.location, steps)
    status.caveats.former_steps = former_steps(records, list(steps))
    is_in_doubt = status.exit_status == ExitStatus.OK and status.ended and not has_success(records)
    if is_in_doubt and not all(agrees_with_its_source(step_records(records, one)) for one in steps):
        status.state = RunState.INCOMPLETE
        status.reason = "A step has been made again since the next one read it."
    return status


def all_statuses() -> list[RunStatus]:
    """Every run that the servers know: those at work, then those that wait, and then the rest, the latest first."""
    with ledger_if_up() as ledger:
        if ledger is None:
            return []
        found = list(filter(None, (RunLedger(ledger, run_id).status() for run_id in ledger.run_ids())))
        look_up_waits(ledger, found)
    latest_first = with_steps_together(found)[::-1]
    return sorted(latest_first, key=_place_in_a_list)


def _place_in_a_list(status: RunStatus) -> tuple[int, int, float]:
    if status.state != RunState.RUNNING:
        return (3 if status.ended else 2), 0, 0
    pool = status.pool
    if pool and pool.wait:
        return 1, -pool.priority, pool.place or math.inf
    return 0, -pool.priority if pool else 0, 0


def status_of(records: Records, ledger: RunLedger | None) -> RunStatus:
    """From the ledger where it knows the run, corrected by the output, which is the truth."""
    live = None
    try:
        live = ledger.status() if ledger else None
        if ledger and live:
            look_up_waits(ledger.ledger, [live])
    except (LedgerError, LedgerScriptError) as error:
        log.warning("%s Reading the store instead.", error.cause)
    summary = records.summary()
    if live is None or (live.state == RunState.COMPLETE and summary is None):
        return stored_status(records)
    if summary is not None and live.state != RunState.COMPLETE:
        _show_as_complete(live, summary)
    if summary is not None:
        live.seats = summary.seats
    live.output = records.store.location
    live.caveats = stored_caveats(records, summary.origins if summary else None)
    live.take_spend(SpendFiles(records).totals())
    return live


def _show_as_complete(status: RunStatus, summary: Summary) -> None:
    status.state = RunState.COMPLETE
    status.shards = ShardTally(total=summary.shards, done=summary.shards)
    status.counts = summary.counts
    status.spend_only = set()
    status.failures = []
    status.eta_seconds = 0


def stored_status(records: Records) -> RunStatus:
    """From the output alone."""
    status = _stored_progress(records)
    status.take_spend(SpendFiles(records).totals())
    return status


def _stored_progress(records: Records) -> RunStatus:
    record = records.require_run()
    summary = records.summary()
    status = RunStatus(
        run_id=record.run_id,
        name=record.name,
        output=records.store.location,
        state=RunState.INCOMPLETE,
        step=record.step,
        fleet=stored_report(records.store),
        caveats=stored_caveats(records, summary.origins if summary else None),
    )
    if summary:
        _show_as_complete(status, summary)
        status.busy, status.bottleneck = verdict(summary.slot_seconds)
        status.slot_seconds = summary.slot_seconds
        status.seats = summary.seats
        return status
    tally = stored_tally(records)
    if tally.state not in (RunState.RUNNING, RunState.COMPLETE):
        status.state = tally.state
    status.reason = reason_for(tally, records.stop())
    held = tally.held + tally.awaited
    queued = tally.total - tally.done - tally.failed - held
    status.shards = ShardTally(
        total=tally.total, done=tally.done, queued=queued, failed=tally.failed, held=held
    )
    for receipt in records.committed().receipts(tally.outputs):
        add_counts(status.counts, receipt["counts"])
    failures = filter(None, map(records.failure, tally.failure_keys[:MAX_FAILURES_SHOWN]))
    status.failures = sorted(failures, key=lambda failure: failure.shard)
    return status
