"""Using this host's own servers for a run, with a host record that keeps other hosts from doing the same."""

import threading
from contextlib import AbstractContextManager

from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.shared.access import (
    ServerAccess,
    StopForwarder,
    holding_the_record,
    outlasting_store_faults,
)
from shardfleet.servers.shared.errors import DisplacedError
from shardfleet.servers.shared.host_watch import HostWatch


class LocalAccess(ServerAccess):
    """Of the commands that use these servers for the run, one holds the record and the others stand by."""

    def __init__(self, urls: ServerUrls, servers: str, watch: HostWatch, server: Ledger) -> None:
        super().__init__(urls)
        self._servers = servers
        self._watch = watch
        self._server = server
        self._stops = StopForwarder(watch, server)
        self._is_claimed = False
        self._finished = threading.Event()

    def open(self) -> AbstractContextManager[None]:
        return holding_the_record(self._watch, self, self._keep_looking, self._finished.set)

    def claim(self) -> None:
        if self._is_claimed:
            return
        if self._watch.records.run() is None:
            self._watch.records.store.prepare()
        self._server.name_servers(self._servers)
        if not self._keep_record():
            raise DisplacedError
        self._is_claimed = True

    def _keep_looking(self) -> None:
        while not self._finished.wait(self._watch.interval):
            if not self._is_claimed or self.has_failed:
                continue
            with outlasting_store_faults():
                if not self._keep_record():
                    self.fail(DisplacedError())
                self._stops.forward()

    def _keep_record(self) -> bool:
        """Rewrite the record, or take it if it is vacant. False if it names other servers, or their other queue."""
        watch = self._watch
        watch.look()
        if watch.is_held:
            watch.beat()
        elif watch.is_vacant:
            watch.take(self._servers, queue_in_redis=self.urls.queue_in_redis)
        record = watch.record
        return record is None or (record.servers, record.queue_in_redis) == (
            self._servers,
            self.urls.queue_in_redis,
        )
