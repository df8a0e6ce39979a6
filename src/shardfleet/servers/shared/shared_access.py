"""Using a run's shared servers, wherever they are, and starting the next ones when their host goes."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardfleet.output.host_record import HostRecord, is_cut_off
from shardfleet.queue.ledger.client import Ledger
from shardfleet.servers import probes
from shardfleet.servers.addresses import in_url
from shardfleet.servers.settings import load_settings
from shardfleet.servers.shared.access import ServerAccess, StopForwarder, repeating
from shardfleet.servers.shared.host_watch import DisplacedError, HostWatch
from shardfleet.servers.shared.relay import Relay
from shardfleet.servers.shared.serving_host import ServeMetrics, ServingHost
from shardfleet.spec.errors import LedgerError, ShardfleetError, UnreachableError
from shardfleet.text.display import one_line

log = logging.getLogger(__name__)

_PING_INTERVAL = 0.25
_WORTH_TELLING = 5.0  # seconds without reaching servers that are said to be ready
_SHARERS_FIRST = 3.0  # for a host with --share to take a vacant run, before one without does


def out_of_reach(record: HostRecord) -> UnreachableError:
    assert record.endpoint is not None
    ports, addresses = record.endpoint.ports, " or ".join(map(in_url, record.endpoint.addresses))
    return UnreachableError(
        f"Cannot reach the run's servers on {record.who}, at {one_line(addresses)}, "
        f"ports {ports['amqp']} and {ports['redis']}.",
        "On every host, set SHARDFLEET_ADDRESS to an address at which the others reach it, "
        "and SHARDFLEET_PORTS to a range that the firewall lets through.",
    )


class SharedAccess(ServerAccess):
    """With `prefix`, the place of the servers' programs, this host may serve."""

    moves = True

    def __init__(
        self,
        watch: HostWatch,
        relay: Relay,
        prefix: Path | None,
        patience: float,
        serve_metrics: ServeMetrics | None,
    ) -> None:
        self._serve_metrics = serve_metrics
        super().__init__(relay.urls)
        self._watch, self._relay, self._prefix, self._patience = watch, relay, prefix, patience
        self._serving: ServingHost | None = None
        self._retired: list[ServingHost] = []
        self._leads_to: str | None = None
        self._is_ready = self._is_reached = self._had_contact = self._told = self._leaving = False
        self._reached_at = self._occupied_at = self._stepped_at = time.monotonic()
        self._contact = (
            threading.Lock()
        )  # over the flags that the ping thread and the record's thread both change
        self._server = Ledger(self.urls)
        self._orders = StopForwarder(watch, self._server)

    @contextmanager
    def open(self) -> Iterator[None]:
        finished = threading.Event()
        threading.Thread(target=self._keep_pinging, args=[finished], name="ping", daemon=True).start()
        try:
            self._step()
            with repeating(self._step, self._watch, self):
                try:
                    yield
                finally:
                    self.stand_down()
        finally:
            finished.set()
            self._server.close()
            if self._serving:
                self._serving.see_others_off()
            for serving in filter(None, (*self._retired, self._serving)):
                serving.stop(wait=True)

    def stand_down(self) -> None:
        self._leaving = True

    def await_ledger(self) -> None:
        while not self._is_reached:
            self.check()
            time.sleep(0.02)

    def claim(self) -> None:
        """The run has a host already, or is about to. This waits for that host's RabbitMQ to boot."""
        deadline = time.monotonic() + self._patience
        while not probes.rabbit_answers(self._relay.ports["amqp"]):
            self.check()
            if not self._is_ready:
                deadline = time.monotonic() + min(self._patience, self.urls.connect_timeout)
            elif self._is_reached and time.monotonic() > deadline and self._watch.record:
                raise out_of_reach(self._watch.record)
            time.sleep(0.1)
        self.check()

    def _keep_pinging(self, finished: threading.Event) -> None:
        while not finished.wait(_PING_INTERVAL if self._is_reached else 0.05):
            try:
                leads_to = self._leads_to
                self._server.ping()
            except ShardfleetError:
                self._is_reached = False
                continue
            with self._contact:
                if leads_to == self._leads_to:
                    self._is_reached, self._reached_at, self._told = True, time.monotonic(), False
                    self._had_contact = self._serving is None

    def _step(self) -> float:
        watch, serving = self._watch, self._serving
        if serving and serving.fault:
            self._fault = serving.fault
        if self._fault:
            return watch.interval
        record, now = watch.look(), time.monotonic()
        if now - self._stepped_at > max(watch.stale_after, 5):  # we were frozen ourselves
            self._reached_at = now
        self._stepped_at = now
        if serving and (watch.is_held or (record is None and watch.take(serving.id, serving.endpoint))):
            return self._serve(serving)
        if serving:
            log.warning("Another host has taken the run over, so the servers here stop.")
            serving.stop(wait=False)
            self._retired.append(serving)
            self._serving = None
        elif record is None or watch.is_vacant or self._is_cut_off(record, now):
            self._fill_vacancy(record, now)
        else:
            self._occupied_at = now
            self._follow(record, now)
        is_settled = self._is_ready and self._is_reached and now - self._reached_at < 1 and not self._serving
        return watch.interval if is_settled else watch.glance

    def _serve(self, serving: ServingHost) -> float:
        watch, endpoint = self._watch, serving.endpoint
        if endpoint.ready and not self._is_ready:
            with suppress(LedgerError):
                self._server.name_servers(serving.id)
                self._is_ready = True
        watch.beat(endpoint)
        if self._is_ready and self._is_reached:
            self._orders.pass_on()
        return watch.interval

    def _is_cut_off(self, record: HostRecord, now: float) -> bool:
        with self._contact:
            unreached_for = (
                now - self._reached_at if record.servers == self._leads_to and self._is_ready else 0
            )
            had_contact = self._had_contact and self._prefix is not None
        return is_cut_off(record, unreached_for, had_contact=had_contact)

    def _fill_vacancy(self, record: HostRecord | None, now: float) -> None:
        watch = self._watch
        if self._leaving:
            return
        if (
            self._leads_to and watch.records.summary() is not None
        ):  # its host left because the run is complete
            if not self._is_reached:
                self._fault = DisplacedError()
        elif self._prefix is None:
            if now - self._occupied_at > _SHARERS_FIRST:
                self._fault = DisplacedError()
        else:
            assert watch.secret and self._serve_metrics
            try:
                serving = ServingHost(watch.secret, self._prefix, self.urls, self._serve_metrics)
            except ShardfleetError as error:
                self._fault = error
                return
            if watch.take(serving.id, serving.endpoint):
                gone = f"{record.who} has gone silent or is cut off. " if record else ""
                log.info("%sStarting the run's RabbitMQ and Redis here.", gone)
                with self._contact:
                    self._serving, self._had_contact = serving, False
                serving.start()
                assert watch.record is not None
                self._lead_to(watch.record, now)

    def _follow(self, record: HostRecord, now: float) -> None:
        if record.endpoint is None or not self._watch.shares_secret(record):
            self._fault = DisplacedError()
            return
        if record.servers != self._leads_to:
            if self._prefix:
                log.info("Joining the run that %s serves.", record.who)
            self._lead_to(record, now)
        if not self._is_ready:
            self._is_ready, self._reached_at = record.endpoint.ready, now
        unreached_for = now - self._reached_at
        if unreached_for > self._patience and self._watch.has_beaten:
            self._fault = out_of_reach(record)
        elif unreached_for > _WORTH_TELLING and not self._told:
            self._told = True
            log.warning("%s If this lasts:\n%s", out_of_reach(record).cause, out_of_reach(record).fix)

    def _lead_to(self, record: HostRecord, now: float) -> None:
        assert record.endpoint is not None
        with self._contact:
            self._relay.lead_to(record.servers, record.endpoint)
            self._leads_to = self.run_id = record.servers
            self._is_ready, self._is_reached, self._reached_at = False, False, now


@contextmanager
def shared_access(
    watch: HostWatch, prefix: Path | None, patience: float, serve_metrics: ServeMetrics | None
) -> Iterator[SharedAccess]:
    assert watch.secret is not None
    with Relay(watch.secret, load_settings().connect_timeout) as relay:
        access = SharedAccess(watch, relay, prefix, patience, serve_metrics)
        with access.open():
            access.await_ledger()
            yield access
