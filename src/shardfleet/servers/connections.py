"""Connecting to a run's servers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from shardfleet.queue.base import Broker
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.opening import open_broker
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.services import wait_for_broker
from shardfleet.spec.backoff import WaitNotice, patiently

log = logging.getLogger(__name__)


@contextmanager
def connected(urls: ServerUrls) -> Iterator[tuple[Ledger, Broker]]:
    """Both servers, once they answer."""
    wait_for_broker(urls)
    with Ledger(urls) as ledger, open_broker(urls) as broker:
        for reach in (ledger.ping, broker.ping):
            patiently(reach, urls.connect_timeout, WaitNotice())
        yield ledger, broker
