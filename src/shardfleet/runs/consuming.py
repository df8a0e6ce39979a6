"""`consume`: wait for the servers and the run, then supervise this machine's consumers."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from shardfleet.handler.loading import handler_file
from shardfleet.ledger.client import Ledger
from shardfleet.model.backoff import delays, patiently
from shardfleet.model.errors import ShardfleetError, StoreError, UnreachableError, UsageError
from shardfleet.model.run import Run
from shardfleet.model.servers import ServerUrls
from shardfleet.model.status import ENDED, RunState
from shardfleet.model.text import one_line
from shardfleet.model.units import plural
from shardfleet.outputs.records import Records, RunRecord
from shardfleet.producer.recipe import require_same_recipe
from shardfleet.runs.sites import WaitNotice, own_ledger, records_of, say
from shardfleet.servers.access import use_servers
from shardfleet.supervisor.crew import Crew
from shardfleet.supervisor.supervisor import Supervisor

log = logging.getLogger(__name__)

_IDENTITY_INTERVAL = 2.0


def consume(run: Run, gpus: str | None) -> None:
    """Returns when the run has ended."""
    if run.handler:
        handler_file(run.handler, run.base_dir)
    if (record := records_of(run).run()) is not None:
        require_same_recipe(run, record)
    with use_servers(say, wait=False) as urls, Ledger(urls) as server:
        _serve(run, gpus, urls, server, WaitNotice())
    say("The run has ended.")


def consume_forever(load: Callable[[], Run], gpus: str | None) -> None:
    """Serve each run that is published to the output, reading the run file afresh, and idle in between."""
    with use_servers(say, wait=False) as urls, Ledger(urls) as server:
        said, waits = "", delays(1, 60)
        while True:
            try:
                _serve(load(), gpus, urls, server, WaitNotice(), patience=0)
                news, waits, pause = "The run has ended; waiting for more work.", delays(1, 60), 1.0
            except ShardfleetError as error:
                news, pause = f"{error}", 1.0 if isinstance(error, UnreachableError) else next(waits)
            if news != said:
                log.warning("%s", said := news)
            time.sleep(pause)


def _published(records: Records) -> RunRecord:
    record = records.run()
    if record is None or records.shards_version() is None:
        raise StoreError(
            f"No run has been published to {records.store.location} yet.",
            "Run `shardfleet publish`, or check that the output is mounted here.",
        )
    return record


def _serve(
    run: Run,
    gpus: str | None,
    urls: ServerUrls,
    server: Ledger,
    notice: WaitNotice,
    patience: float | None = None,
) -> None:
    patience = run.outage_patience if patience is None else patience
    records = records_of(run)
    patiently(server.ping, patience, notice)
    record = patiently(lambda: _published(records), patience, notice)
    ledger = patiently(lambda: own_ledger(records, server), patience, notice)
    state = patiently(ledger.state, patience, notice)
    if records.summary() is not None or (
        state in ENDED and state != RunState.COMPLETE and _still_ended(state, records)
    ):
        return
    require_same_recipe(run, record)
    try:
        crew = Crew.for_run(run, gpus)
    except UsageError as error:
        with suppress(UnreachableError):
            ledger.record_event("consumer_failed", str(error))
        raise
    if state in ENDED:  # it was reopened in the store, or through other servers
        ledger.set_state(RunState.RUNNING)
        ledger.request_reconcile()
    say(f"Starting {plural(crew.consumers, 'consumer')} for {one_line(run.name)}, on {urls}.")
    with Supervisor(run, crew, urls, ledger) as supervisor:
        checked = time.monotonic()
        while not supervisor.poll():
            time.sleep(0.05)
            if time.monotonic() - checked > _IDENTITY_INTERVAL and not records.store.remote:
                checked = time.monotonic()
                _require_same_run(records, ledger.run_id)


def _still_ended(state: str | None, records: Records) -> bool:
    has_failures = state in (RunState.FAILED, RunState.COMPLETE_WITH_FAILURES)
    return bool(records.failure_keys()) if has_failures else records.stop() is not None


def _require_same_run(records: Records, run_id: str) -> None:
    """An output that is merely absent may come back. One that holds a newer run will not."""
    try:
        record = records.run()
    except StoreError:
        return
    if record is not None and record.run_id != run_id:
        raise StoreError(f"{records.store.location} now holds another run.", "Start the consumer again.")
