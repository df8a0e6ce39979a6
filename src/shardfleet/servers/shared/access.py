"""A command's use of a run's servers, and its plainest kind: those that listen on this host's loopback."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardfleet.output.records import StopRecord
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.shared.host_watch import DisplacedError, HostWatch
from shardfleet.spec.errors import ShardfleetError, StoreError

log = logging.getLogger(__name__)


class ServerAccess:
    """As it stands, that of named servers, which need no record."""

    moves = False  # whether other servers may take their place behind the same URLs
    run_id: str | None = None  # for a run that is about to begin, if several hosts must agree on it

    def __init__(self, urls: ServerUrls) -> None:
        self.urls = urls
        self._fault: Exception | None = None

    def claim(self) -> None:
        """Call it before changing the run. Raises DisplacedError if another host has it."""

    def check(self) -> None:
        """Call it now and then while working."""
        if self._fault:
            raise self._fault

    def fail(self, error: Exception) -> None:
        self._fault = error

    def stand_down(self) -> None:
        """The command is ending, so it should start no servers."""


@contextmanager
def repeating(step: Callable[[], float], watch: HostWatch, access: ServerAccess) -> Iterator[None]:
    """Call `step` on a thread, each time after the wait that it last gave. Then give up the record.

    An error that nobody expects ends the command, which would otherwise work on with a record that has lapsed.
    """
    finished = threading.Event()

    def repeat() -> None:
        pause = watch.glance
        while not finished.wait(pause):
            try:
                pause = step()
            except ShardfleetError as error:
                log.debug("Keeping the host record: %s", error.cause)
                pause = watch.interval
            except Exception as error:
                access.fail(error)
                return

    thread = threading.Thread(target=repeat, name="host record", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join(10)
        if not thread.is_alive():
            with suppress(StoreError):
                watch.release()


class StopForwarder:
    """Passes on a pause, a cancellation or a resumption that came through the store alone."""

    def __init__(self, watch: HostWatch, server: Ledger) -> None:
        self._records, self._server = watch.records, server
        self._seen: StopRecord | None = None

    def pass_on(self) -> None:
        if (stop := self._records.stop()) != self._seen and (run := self._records.run()):
            RunLedger(self._server, run.run_id).request_reconcile()
            self._seen = stop


class LocalAccess(ServerAccess):
    """Of the commands that use these servers for the run, one holds the record and the others stand by."""

    def __init__(self, urls: ServerUrls, servers: str, watch: HostWatch, server: Ledger) -> None:
        super().__init__(urls)
        self._servers, self._watch, self._server = servers, watch, server
        self._orders = StopForwarder(watch, server)
        self._claimed = False

    def claim(self) -> None:
        if self._claimed:
            return
        if self._watch.records.run() is None:
            self._watch.records.store.prepare()
        self._server.name_servers(self._servers)
        self._keep()
        self._claimed = True

    def step(self) -> float:
        if self._claimed and not self._fault:
            try:
                self._keep()
            except DisplacedError as error:
                self._fault = error
            self._orders.pass_on()
        return self._watch.interval

    def _keep(self) -> None:
        watch = self._watch
        watch.look()
        if watch.is_held:
            watch.beat()
        elif watch.is_vacant:
            watch.take(self._servers)
        if watch.record is not None and watch.record.servers != self._servers:
            raise DisplacedError
