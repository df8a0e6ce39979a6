"""From what the user named to a run's store and servers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from shardfleet.output.records import Records
from shardfleet.planning.identity import own_ledger
from shardfleet.planning.stores import RunStores
from shardfleet.queue.broker.client import Broker
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.finder import ServerFinder
from shardfleet.servers.services import wait_for_broker
from shardfleet.spec.backoff import WaitNotice, patiently

log = logging.getLogger(__name__)


@contextmanager
def connected(urls: ServerUrls) -> Iterator[tuple[Ledger, Broker]]:
    """Both servers, once they answer."""
    wait_for_broker(urls)
    with Ledger(urls) as ledger, Broker(urls) as broker:
        for reach in (ledger.ping, broker.connect):
            patiently(reach, urls.connect_timeout, WaitNotice())
        yield ledger, broker


@contextmanager
def stores_of(records: Records) -> Iterator[RunStores]:
    """A published run, with its servers."""
    with ServerFinder(records).claimed() as access, connected(access.urls) as (ledger, broker):
        yield RunStores(records, own_ledger(records, ledger), broker)
