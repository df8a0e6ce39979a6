"""A command's use of a run's servers, and what the local and the shared kind have in common."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardfleet.output.pipeline import served_records
from shardfleet.output.records import StopRecord
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.shared.host_watch import HostWatch
from shardfleet.spec.errors import ShardfleetError, StoreError

log = logging.getLogger(__name__)


class ServerAccess:
    """This base class is for servers that the environment names, which need no host record."""

    moves = False  # whether other servers may take their place behind the same URLs
    run_id: str | None = None  # for a run that is about to begin, if several hosts must agree on it

    def __init__(self, urls: ServerUrls) -> None:
        self.urls = urls
        self._error: Exception | None = None

    def claim(self) -> None:
        """Call it before changing the run. Raises DisplacedError if another host has it."""

    def check(self) -> None:
        """Call it now and then while working. It raises once these servers can no longer be used."""
        if self._error:
            raise self._error

    def fail(self, error: Exception) -> None:
        self._error = error

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def stand_down(self) -> None:
        """The command is ending, so it should start no servers."""


@contextmanager
def holding_the_record(
    watch: HostWatch, access: ServerAccess, keep: Callable[[], None], stop: Callable[[], None]
) -> Iterator[None]:
    """Run `keep` on a thread until `stop` ends it, and then give up the host record.

    An unexpected error there ends the command, which would otherwise work on with a record that has gone stale.
    """

    def keep_or_fail() -> None:
        try:
            keep()
        except Exception as error:
            access.fail(error)

    thread = threading.Thread(target=keep_or_fail, name="host record", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop()
        thread.join(10)
        if not thread.is_alive():
            with suppress(StoreError):
                watch.release()


@contextmanager
def outlasting_store_faults() -> Iterator[None]:
    """For one look at the host record. The next one tries again."""
    try:
        yield
    except ShardfleetError as error:
        log.debug("Keeping the host record: %s", error.cause)


class StopForwarder:
    """Tells the servers of a pause, a cancellation or a resumption that came through the store alone."""

    def __init__(self, watch: HostWatch, server: Ledger) -> None:
        self._records = watch.records
        self._server = server
        self._seen: dict[str, StopRecord | None] = {}  # by output

    def forward(self) -> None:
        for records in served_records(self._records):
            stop = records.stop()
            if stop == self._seen.get(records.store.location):
                continue
            if record := records.run():
                RunLedger(self._server, record.run_id).request_reconcile()
                self._seen[records.store.location] = stop
