"""From what the user named to a run's store and servers."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from shardfleet.broker.client import Broker
from shardfleet.ledger.client import Ledger
from shardfleet.ledger.run_ledger import RunLedger
from shardfleet.model import locations
from shardfleet.model.backoff import patiently
from shardfleet.model.errors import UnreachableError
from shardfleet.model.run import Run
from shardfleet.model.servers import ServerUrls
from shardfleet.outputs.records import Records
from shardfleet.producer.site import Site
from shardfleet.servers.access import use_servers, wait_for_broker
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
    run_id = records.require_run().run_id
    with use_servers(say) as urls, connected(urls) as (ledger, broker):
        yield Site(records, RunLedger(ledger, run_id), broker)
