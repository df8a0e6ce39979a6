"""Being the host that serves a shared run: its RabbitMQ, its Redis and its metrics."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

from shardfleet.output.host_record import SharedEndpoint
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.addresses import network_identity
from shardfleet.servers.shared.secret import Secret
from shardfleet.servers.shared.servers import SharedServers
from shardfleet.spec.errors import LedgerError, ShardfleetError

log = logging.getLogger(__name__)

_IN_USE = 3  # seconds since a connection last spoke
_LINGER = 5.0


# Given the servers, the address to listen on, the host's endpoint and the token that lets a scraper in.
# It gives the port that it has taken, if any.
ServeMetrics = Callable[[ServerUrls, str, SharedEndpoint, str], AbstractContextManager[int | None]]


class ServingHost:
    """The servers are run from a thread of their own, so that booting and stopping never hold up the host record."""

    def __init__(self, secret: Secret, prefix: Path, urls: ServerUrls, serve_metrics: ServeMetrics) -> None:
        self._servers = SharedServers(secret, prefix)
        self.id = self._servers.id
        self.endpoint: SharedEndpoint = self._servers.endpoint
        self.fault: ShardfleetError | None = None
        self._urls = urls
        self._token = secret.token
        self._serve_metrics = serve_metrics
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="serving", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, *, wait: bool) -> None:
        self._stop.set()
        if wait:
            self._thread.join(60)

    def wait_for_others_to_leave(self) -> None:
        """Give the other hosts a moment to read how the run ended, or to hand their shards back."""
        deadline = time.monotonic() + _LINGER
        with suppress(ShardfleetError), Ledger(self._urls) as server:
            # This connection is one, and the one that counts peers is another.
            while self.endpoint.ready and len(server.clients()) > 2 and time.monotonic() < deadline:
                time.sleep(0.05)

    def _serve(self) -> None:
        local = self._servers.local
        try:
            with self._servers.running() as state, Ledger(self._urls) as server, ExitStack() as stack:
                local.wait_for_redis(state)
                local.wait_for_rabbit(state, unless=self._stop.is_set)
                if not self._stop.is_set():
                    self._start_metrics(stack)
                while not self._stop.is_set():
                    self.endpoint = self.endpoint.model_copy(
                        update={"ready": True, "peers": self._peers(server)}
                    )
                    self._stop.wait(0.5)
        except ShardfleetError as error:
            self.fault = error

    def _start_metrics(self, stack: ExitStack) -> None:
        serving = self._serve_metrics(self._urls, self._servers.bound_to, self.endpoint, self._token)
        if port := stack.enter_context(serving):
            self.endpoint = self.endpoint.model_copy(
                update={"ports": self.endpoint.ports | {"metrics": port}}
            )

    def _peers(self, server: Ledger) -> int:
        """How many other hosts are using the servers."""
        with suppress(LedgerError):
            hosts = {name for name, idle in server.clients() if name and idle <= _IN_USE}
            return len(hosts - {network_identity()})
        return 0
