"""Being the host that serves a shared run: its RabbitMQ, its Redis and its metrics."""

import logging
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from shardfleet.ledger.client import Ledger
from shardfleet.model.errors import LedgerError, ShardfleetError, UsageError
from shardfleet.model.hosting import Endpoint
from shardfleet.model.servers import ServerUrls
from shardfleet.monitor.metrics_reader import ServerReader
from shardfleet.monitor.metrics_server import MetricsServer
from shardfleet.servers.addresses import in_url, network_identity
from shardfleet.servers.secret import Secret
from shardfleet.servers.shared import SharedServers

log = logging.getLogger(__name__)

_IN_USE = 3  # seconds since a connection last spoke
_FAREWELL = 5.0


class Serving:
    """On a thread of its own, so that booting and stopping never hold up the record."""

    def __init__(self, secret: Secret, prefix: Path, urls: ServerUrls) -> None:
        self._servers = SharedServers(secret, prefix)
        self.id = self._servers.id
        self.endpoint: Endpoint = self._servers.endpoint
        self.fault: ShardfleetError | None = None
        self._urls, self._token = urls, secret.token
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="serving", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, *, wait: bool) -> None:
        self._stop.set()
        if wait:
            self._thread.join(60)

    def see_others_off(self) -> None:
        """Give the other hosts a moment to read how the run ended, or to hand their shards back."""
        deadline = time.monotonic() + _FAREWELL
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
                    self._serve_metrics(stack)
                while not self._stop.is_set():
                    self.endpoint = self.endpoint.model_copy(
                        update={"ready": True, "peers": self._peers(server)}
                    )
                    self._stop.wait(0.5)
        except ShardfleetError as error:
            self.fault = error

    def _serve_metrics(self, stack: ExitStack) -> None:
        endpoint = self.endpoint
        try:
            metrics = stack.enter_context(MetricsServer(self._servers.bound_to, endpoint.ports["metrics"]))
        except UsageError as error:
            log.warning("%s Going on without them.", error.cause)
            return
        reader = stack.enter_context(ServerReader(self._urls))
        stack.enter_context(metrics.serving(reader.read, lambda: True, self._token))
        address = f"http://{in_url(endpoint.addresses[0])}:{endpoint.ports['metrics']}/metrics"
        print(f"Metrics are at {address}?token={self._token}", file=sys.stderr)  # a log would mask the token

    def _peers(self, server: Ledger) -> int:
        with suppress(LedgerError):
            hosts = {name for name, idle in server.clients() if name and idle <= _IN_USE}
            return len(hosts - {network_identity()})
        return 0
