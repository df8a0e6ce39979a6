"""`monitor`: the passes over every run, with the metrics beside them."""

import logging
import time
from contextlib import ExitStack, suppress
from typing import NoReturn

from shardfleet.fleet.providers.docker import ContainerRestarter
from shardfleet.monitor.containers import unless_alive
from shardfleet.monitor.monitor import Monitor
from shardfleet.queue.ledger.client import Ledger
from shardfleet.servers.services import use_servers
from shardfleet.spec.errors import LedgerError
from shardfleet.views.http import PortTakenError
from shardfleet.views.metrics.reader import ServerReader
from shardfleet.views.metrics.server import MetricsServer
from shardfleet.views.notifications import tell_if_ended

log = logging.getLogger(__name__)


def monitor_forever(bind: str, port: int, container_label: str | None, *, needs_port: bool) -> NoReturn:
    with ExitStack() as stack:
        docker = None if container_label is None else ContainerRestarter(container_label)
        try:
            server = stack.enter_context(MetricsServer(bind, port))
        except PortTakenError as error:
            if needs_port:
                raise
            server = None  # a second monitor on one host is still of use as a standby
            log.info(f"{error.cause} Going on without metrics. {error.fix}")
        urls = stack.enter_context(use_servers(log.info))
        ledger = stack.enter_context(Ledger(urls))
        with suppress(LedgerError):  # an outage is reported and outlasted; a refusal would never end
            ledger.ping()
        restarters = [unless_alive(docker.restart, ledger)] if docker else []
        passes = stack.enter_context(Monitor(urls, restarters, on_end=tell_if_ended))
        log.info(f"Monitoring {urls}")
        if server is not None:
            reader = stack.enter_context(ServerReader(urls))
            stack.enter_context(server.serving(reader.read, lambda: passes.healthy))
            log.info(f"Metrics are at {server.url}/metrics")
        while True:
            time.sleep(1)
