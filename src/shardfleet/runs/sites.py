"""From what the user named to a run's store and servers."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardfleet.broker.client import Broker
from shardfleet.fleet.state_file import FOLDER as FLEET_FOLDER
from shardfleet.ledger.client import Ledger
from shardfleet.ledger.run_ledger import RunLedger
from shardfleet.model import locations
from shardfleet.model.backoff import patiently
from shardfleet.model.errors import LedgerError, LedgerScriptError, UnreachableError
from shardfleet.model.run import Run
from shardfleet.model.servers import ServerUrls
from shardfleet.model.text import one_line
from shardfleet.outputs import copies
from shardfleet.outputs.records import Records, RunRecord
from shardfleet.producer.revise import new_run_id
from shardfleet.producer.site import Site
from shardfleet.runs.hosting.finding import Finder
from shardfleet.servers.access import wait_for_broker
from shardfleet.storage import open_store

log = logging.getLogger(__name__)

Target = Run | str | os.PathLike[str]  # a run, or its output location


def records_of(target: Target) -> Records:
    if isinstance(target, Run):
        return Records(open_store(target.output_location))
    location = locations.resolve(os.path.expanduser(target), os.getcwd())
    return Records(open_store(location.rstrip("/") or "/"))


def say(text: str) -> None:
    log.info("%s", text)


class WaitNotice:
    """Logs each reason for a wait once."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, error: UnreachableError) -> None:
        if error.cause not in self._said:
            self._said.add(error.cause)
            log.warning("%s Waiting.", error.cause)


@contextmanager
def connected(urls: ServerUrls) -> Iterator[tuple[Ledger, Broker]]:
    """Both servers, once they answer."""
    wait_for_broker(urls)
    with Ledger(urls) as ledger, Broker(urls) as broker:
        for reach in (ledger.ping, broker.connect):
            patiently(reach, urls.connect_timeout, WaitNotice())
        yield ledger, broker


@contextmanager
def site_of(records: Records) -> Iterator[Site]:
    """A published run, with its servers."""
    with Finder(records).claimed() as access, connected(access.urls) as (ledger, broker):
        yield Site(records, own_ledger(records, ledger), broker)


def _original_of(records: Records, record: RunRecord, server: Ledger | None) -> str | None:
    served = None
    with suppress(LedgerError, LedgerScriptError):
        served = RunLedger(server, record.run_id).output() if server else None
    return copies.original_of(records, record, [served])


def own_run_id(records: Records, server: Ledger | None) -> str:
    """For a command that changes the run. A copied folder becomes a run of its own."""
    record = records.require_run()
    if original := _original_of(records, record, server):
        log.warning(
            "%s is a copy of %s, and is now a run of its own.",
            *map(one_line, (records.store.location, original)),
        )
        records.store.delete(
            [entry.name for entry in records.store.list(FLEET_FOLDER)]
        )  # the original's machines
        record = copies.make_own(records, record, new_run_id())
    return record.run_id


def own_ledger(records: Records, server: Ledger) -> RunLedger:
    return RunLedger(server, own_run_id(records, server))


def ledger_to_read(records: Records, server: Ledger | None) -> RunLedger | None:
    """None for a copied folder, since what the servers hold under its id is another folder's."""
    record = records.require_run()
    return RunLedger(server, record.run_id) if server and not _original_of(records, record, server) else None
