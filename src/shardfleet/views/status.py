"""Looking at runs without changing them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from shardfleet.fleet.state_file import stored_report
from shardfleet.output.records import Records, Target, key_of, records_of
from shardfleet.planning.identity import ledger_to_read
from shardfleet.planning.tally import reason_for, stored_tally
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.servers.finder import ServerFinder
from shardfleet.servers.services import running_servers
from shardfleet.spec.busy import verdict
from shardfleet.spec.errors import LedgerError, LedgerScriptError, UsageError
from shardfleet.spec.receipt import Counts, add_counts
from shardfleet.spec.run import Run
from shardfleet.spec.status import MAX_FAILURES_SHOWN, RunState, RunStatus, ShardTally
from shardfleet.text.display import one_line, some_of
from shardfleet.views.caveats import stored_caveats

log = logging.getLogger(__name__)


@contextmanager
def _ledger_if_up(finder: ServerFinder | None = None) -> Iterator[Ledger | None]:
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
def looking_at(run: Target) -> Iterator[tuple[RunStatus, RunLedger | None]]:
    records = records_of(run)
    if isinstance(run, Run) and records.run() is None:
        yield RunStatus(name=run.name, output=run.output_location, state=RunState.UNPUBLISHED), None
        return
    finder = ServerFinder(records)
    with _ledger_if_up(finder) as server:
        found = status_of(records, ledger := ledger_to_read(records, server))
        if server is None and found.state == RunState.INCOMPLETE and (host := finder.host_at_work()):
            found.state = RunState.RUNNING
            found.reason = (
                f"{host.who} is working on it. Its servers are out of reach, so this is read from the output."
            )
        yield found, ledger


def all_statuses() -> list[RunStatus]:
    """Every run that the servers know."""
    with _ledger_if_up() as ledger:
        found = [RunLedger(ledger, run_id).status() for run_id in ledger.run_ids()] if ledger else []
    return [one for one in found if one is not None]


def status_of(records: Records, ledger: RunLedger | None) -> RunStatus:
    live = None
    try:
        live = ledger.status() if ledger else None
    except (LedgerError, LedgerScriptError) as error:
        log.warning("%s Reading the store instead.", error.cause)
    summary = records.summary()
    if live is None or (live.state == RunState.COMPLETE and summary is None):
        return stored_status(records)
    if summary is not None and live.state != RunState.COMPLETE:  # the store is the truth
        live.state, live.counts, live.failures = RunState.COMPLETE, summary.counts, []
        live.shards, live.eta_seconds = ShardTally(total=summary.shards, done=summary.shards), 0
    live.output, live.caveats = (
        records.store.location,
        stored_caveats(records, summary.origins if summary else None),
    )
    return live


def stored_status(records: Records) -> RunStatus:
    record = records.require_run()
    result = RunStatus(
        run_id=record.run_id, name=record.name, output=records.store.location, state=RunState.COMPLETE
    )
    result.fleet = stored_report(records.store)
    summary = records.summary()
    result.caveats = stored_caveats(records, summary.origins if summary else None)
    if summary:
        result.shards = ShardTally(total=summary.shards, done=summary.shards)
        result.counts, result.eta_seconds = summary.counts, 0
        result.busy, result.bottleneck = verdict(summary.slot_seconds)
        result.slot_seconds = summary.slot_seconds
        return result

    tally, counts = stored_tally(records), Counts()
    result.failures = [*filter(None, map(records.failure, tally.failure_keys[:MAX_FAILURES_SHOWN]))]
    for receipt in records.committed().receipts(tally.outputs):
        add_counts(counts, receipt["counts"])
    is_open = tally.state in (RunState.RUNNING, RunState.COMPLETE)
    result.state = RunState.INCOMPLETE if is_open else tally.state
    result.reason = reason_for(tally, records.stop())
    result.counts = counts
    queued = tally.total - tally.done - tally.failed - tally.held
    result.shards = ShardTally(
        total=tally.total, done=tally.done, queued=queued, failed=tally.failed, held=tally.held
    )
    result.failures.sort(key=lambda failure: failure.shard)
    return result


def logs(target: Target, name: str | None) -> dict[str, str]:
    """The last output of the shard or consumer with this id, or of every consumer, by heading."""
    records = records_of(target)
    consumers: list[str] = []
    with _ledger_if_up(ServerFinder(records)) as server:
        if ledger := ledger_to_read(records, server):
            consumers = ledger.consumers_with_logs()
            running = [one.id for one in ledger.consumers() if name in one.shards]
            chosen = running or [one for one in consumers if name in (None, one, one.rpartition("-")[0])]
            if chosen:
                return {one: ledger.log("consumer", one) or "" for one in chosen}
            if name is not None and (text := ledger.log("shard", name)):
                return {name: text}
    if name is None:
        keys = sorted(records.failure_keys())[:MAX_FAILURES_SHOWN]
        return {one.shard: one.log + one.error for one in map(records.failure, keys) if one}
    if failure := records.failure(key_of(name)):
        return {name: failure.log + failure.error}
    if any(shard.id == name for shard in records.shards()):
        return {}
    raise UsageError(
        f"The run has no shard or consumer `{one_line(name)}`.",
        f"Consumers with logs: {some_of(consumers)}."
        if consumers
        else "Consumers' logs need the servers to be up.",
    )
