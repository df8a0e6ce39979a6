"""`consume`: wait for the servers and the run, then supervise this machine's consumers."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError

from shardfleet.api.step_work import StepWork, allocations_for
from shardfleet.consumer.allocation import ConsumerAllocation
from shardfleet.consumer.handler_check import check_handler
from shardfleet.consumer.supervisor import Supervisor
from shardfleet.output.code_versions import CodeVersions
from shardfleet.output.pipeline import has_success
from shardfleet.output.receipts import SET_ASIDE, altered_outputs
from shardfleet.output.records import Records, RunRecord, records_of
from shardfleet.planning import changes
from shardfleet.planning.code_check import require_published_code
from shardfleet.planning.identity import own_ledger, require_same_run
from shardfleet.planning.recipe import differences, require_same_recipe
from shardfleet.planning.stores import RunStores
from shardfleet.planning.tally import stored_tally
from shardfleet.pool.host import PoolHost
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.opening import open_broker
from shardfleet.servers.finder import ServerFinder
from shardfleet.servers.services import use_servers
from shardfleet.servers.settings import load_settings
from shardfleet.servers.shared.access import ServerAccess
from shardfleet.servers.shared.errors import DisplacedError
from shardfleet.spec.backoff import WaitNotice, delays, patiently
from shardfleet.spec.errors import (
    CallError,
    ExitStatus,
    ShardfleetError,
    StoreError,
    UnreachableError,
    UsageError,
)
from shardfleet.spec.pool import PoolHostKeys
from shardfleet.spec.run import Run
from shardfleet.spec.run_file import explain
from shardfleet.spec.status import ENDED, MOST_NAMED, RunState
from shardfleet.spec.steps import naming_the_step
from shardfleet.text.display import one_line, some_of
from shardfleet.text.units import plural
from shardfleet.usercode.imports import handler_file
from shardfleet.usercode.project import Project, places_of
from shardfleet.views.notifications import tell_if_ended

log = logging.getLogger(__name__)

_IDENTITY_INTERVAL = 2.0


def consume(run: Run, gpus: str | None) -> int:
    """Returns when the run has ended, with the exit status that `run` would have."""
    for one in run.served_runs:
        with naming_the_step(one.step):
            _require_fit_to_serve(one)
    with ExitStack() as servers:
        state = _serve(run, gpus, servers, run.outage_patience)
    log.info("The run has ended as %s.", state)
    exit_status = ENDED.get(state, ExitStatus.STOPPED)
    for one in run.served_runs if exit_status != ExitStatus.OK else ():
        with suppress(StoreError):
            stop = records_of(one).stop()
            if stop and stop.reason:
                log.info("%s", stop.reason)
    return exit_status


def _require_fit_to_serve(run: Run) -> None:
    if run.handler:
        handler_file(run.handler, run.base_dir)
    records = records_of(run)
    if record := records.run():
        _require_published(run, records, record)
        if records.summary() is not None:
            _require_still_right(run)


def _require_published(run: Run, records: Records, record: RunRecord) -> None:
    require_same_recipe(run, record.recipe)
    require_published_code(run, Project(places_of(run)), CodeVersions(records))


def _require_still_right(run: Run) -> None:
    """Check a complete run's outputs, since no reconcile will look at them again."""
    records = records_of(run)
    if altered := altered_outputs(records):
        names = some_of([receipt["output"] for receipt in altered], MOST_NAMED)
        raise UsageError(
            f"The size or the content of {plural(len(altered), 'output')} is not what its receipt says: {names}.",
            f"--keep-changed takes such a file as the output. To move it to {SET_ASIDE} and make it again:\n"
            "  shardfleet run RUN --redo-changed",
        )
    if breach := changes.breach_in_complete_run(records, run):
        raise CallError("check", breach.reason, "To make them again:\n  shardfleet run RUN --retry-failed")


def consume_forever(load: Callable[[], Run], gpus: str | None, health_file: Path | None = None) -> None:
    """Serve each run that is published to the output, reading the run file afresh, and idle in between."""
    last_news = ""
    waits = delays(1, 60)
    _set_health(health_file, False)
    with use_servers(log.info, wait=False):
        while True:
            pause = 1.0
            try:
                run = load()
                if health_file and not health_file.exists():
                    for one in run.served_runs:
                        check_handler(one)
                    _set_health(health_file, True)
                with ExitStack() as servers:
                    _serve(run, gpus, servers, patience=0)
                news = "The run has ended; waiting for more work."
                waits = delays(1, 60)
            except UnreachableError as error:
                news = str(error)
            except ShardfleetError as error:
                news = str(error)
                pause = next(waits)
                _set_health(health_file, False)
            if news != last_news:
                last_news = news
                log.warning("%s", news)
            time.sleep(pause)


def serve_pool(keys: Mapping[str, Any], gpus: str | None, health_file: Path | None = None) -> NoReturn:
    """Serve whatever is published to the pool that `keys` name."""
    try:
        given = PoolHostKeys.model_validate(keys)
    except ValidationError as error:
        raise explain(error, PoolHostKeys) from None
    if not given.pool:
        raise UsageError("--pool is empty.", "Give the pool's name, or a run file.")
    _set_health(health_file, False)
    with use_servers(log.info, wait=False) as urls, Ledger(urls) as server:
        patiently(server.ping, math.inf, WaitNotice())
        host = PoolHost(given.pool, urls, server, gpus, given.consumers)
        _set_health(health_file, True)
        host.serve(tell_if_ended)


def _set_health(file: Path | None, is_healthy: bool) -> None:
    try:
        if file and is_healthy:
            file.touch()
        elif file:
            file.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write {file}: {error.strerror}.", "Give --health-file another path."
        ) from None


def _published(records: Records) -> RunRecord:
    record = records.run()
    if record is None or records.shards_version() is None:
        raise StoreError(
            f"No run has been published to {records.store.location} yet.",
            "Run `shardfleet publish`, or check that the output is mounted here.",
        )
    return record


def _serve(run: Run, gpus: str | None, servers: ExitStack, patience: float) -> RunState:
    records = records_of(run)
    notice = WaitNotice()
    finder = ServerFinder(records, run.stale_after, is_for_others=True)
    if urls := load_settings().urls:  # a wrong password should not wait for a run to be published
        with Ledger(urls) as server:
            patiently(server.ping, patience, notice)
    while True:
        patiently(lambda: [_published(records_of(one)) for one in run.served_runs], patience, notice)
        if has_success(records):
            return RunState.COMPLETE
        with (
            suppress(DisplacedError),
            finder.access(patience, servers) as access,
            Ledger(access.urls) as server,
        ):
            work = _work_on_steps if run.steps or run.step else _work
            return work(run, gpus, access, server, notice, patience)
        finder.await_turn(patient=True, outage_patience=patience)


def _work(
    run: Run, gpus: str | None, access: ServerAccess, server: Ledger, notice: WaitNotice, patience: float
) -> RunState:
    records = records_of(run)
    urls = access.urls
    record = patiently(lambda: _published(records), patience, notice)
    ledger = patiently(lambda: own_ledger(records, server), patience, notice)
    if record.limits != run.limits and not differences(record.recipe, run):
        patiently(lambda: _set_limits(run, records, ledger, access), patience, notice)
    state = patiently(ledger.state, patience, notice)
    if state in ENDED and state != RunState.COMPLETE and _still_ended(state, records):
        return state
    patiently(lambda: _require_published(run, records, record), patience, notice)
    try:
        allocation = ConsumerAllocation.for_run(run, gpus)
    except UsageError as error:
        with suppress(UnreachableError):
            ledger.record_event("consumer_failed", str(error))
        raise
    access.claim()
    if records.summary() is not None:
        return RunState.COMPLETE
    if state in ENDED:  # it was reopened in the store, or through other servers
        ledger.set_state(RunState.RUNNING)
        ledger.request_reconcile()
    log.info(f"Starting {plural(allocation.consumers, 'consumer')} for {one_line(run.name)}, on {urls}.")
    with Supervisor(run, allocation, urls, ledger) as supervisor:
        checked = time.monotonic()
        while not supervisor.poll():
            access.check()
            time.sleep(0.05)
            if time.monotonic() - checked > _IDENTITY_INTERVAL and not records.store.remote:
                checked = time.monotonic()
                require_same_run(records, ledger.run_id)
    with suppress(UnreachableError):
        state = ledger.state()
        if state in ENDED:
            tell_if_ended(ledger)
            return state
    return patiently(lambda: stored_tally(records).state, patience, notice)


def _work_on_steps(
    run: Run, gpus: str | None, access: ServerAccess, server: Ledger, notice: WaitNotice, patience: float
) -> RunState:
    def take_up(step: Run) -> None:
        records = records_of(step)
        record = _published(records)
        ledger = own_ledger(records, server)
        _require_published(step, records, record)
        access.claim()
        if record.limits != step.limits:
            _set_limits(step, records, ledger, access)
        if _has_been_reopened(ledger.state(), records):
            ledger.set_state(RunState.RUNNING)
            ledger.request_reconcile()

    for step in run.served_runs:
        with naming_the_step(step.step):
            patiently(partial(take_up, step), patience, notice)
    allocations = allocations_for(run.served_runs, gpus, is_alone=False)
    log.info(f"Serving {plural(len(allocations), 'step')} of {one_line(run.name)}, on {access.urls}.")
    work = patiently(
        lambda: StepWork(run, allocations, access, server, source_goes_on=True), patience, notice
    )
    return work.work(lambda status: None, is_in_charge=False)


def _has_been_reopened(state: RunState | None, records: Records) -> bool:
    """In the store, or through other servers."""
    return state in ENDED and state != stored_tally(records).state


def _set_limits(run: Run, records: Records, ledger: RunLedger, access: ServerAccess) -> None:
    """Its shards will be made to this run file's limits, so those are what the run is judged by."""
    access.claim()
    with open_broker(access.urls) as broker, RunStores(records, ledger, broker).locked():
        changes.set_limits(records, run)
    ledger.request_reconcile()


def _still_ended(state: RunState | None, records: Records) -> bool:
    has_failures = state in (RunState.FAILED, RunState.COMPLETE_WITH_FAILURES)
    stop = records.stop()
    if has_failures:
        return bool(records.failure_keys()) or (stop is not None and stop.state == state)
    return stop is not None
