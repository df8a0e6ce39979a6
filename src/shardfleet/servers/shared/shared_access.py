"""Using a run's shared servers, wherever they are: this feeds the election, and carries out what it decides."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from shardfleet.output.pipeline import has_success
from shardfleet.queue.ledger.client import Ledger
from shardfleet.servers import probes
from shardfleet.servers.settings import load_settings
from shardfleet.servers.shared import election
from shardfleet.servers.shared.access import (
    ServerAccess,
    StopForwarder,
    holding_the_record,
    outlasting_store_faults,
)
from shardfleet.servers.shared.election import Election, ElectionEvent, ElectionInstruction
from shardfleet.servers.shared.errors import out_of_reach
from shardfleet.servers.shared.host_watch import HostWatch
from shardfleet.servers.shared.relay import Relay
from shardfleet.servers.shared.serving_host import ServeMetrics, ServingHost
from shardfleet.spec.errors import LedgerError, ShardfleetError

log = logging.getLogger(__name__)

_PING_INTERVAL = 0.25
_FIRST_PING_INTERVAL = 0.05


class Hosting(NamedTuple):
    """What a host needs in order to serve."""

    programs: Path  # the folder in which the servers are installed
    serve_metrics: ServeMetrics


class SharedAccess(ServerAccess):
    """One thread owns the election. The others post events to it, and only read its state."""

    moves = True

    def __init__(self, watch: HostWatch, relay: Relay, hosting: Hosting | None, patience: float) -> None:
        super().__init__(relay.urls)
        self._watch = watch
        self._relay = relay
        self._hosting = hosting
        now = time.monotonic()
        self._election = Election(
            may_serve=hosting is not None,
            stale_after=watch.stale_after,
            patience=patience,
            looked_at=now,
            occupied_at=now,
            reached_at=now,
        )
        self._events: SimpleQueue[ElectionEvent | None] = SimpleQueue()  # None ends the election
        self._own_servers: ServingHost | None = None
        self._started_servers: list[ServingHost] = []
        self._server = Ledger(self.urls)
        self._stops = StopForwarder(watch, self._server)

    @contextmanager
    def open(self) -> Iterator[None]:
        finished = threading.Event()
        threading.Thread(target=self._keep_pinging, args=[finished], name="ping", daemon=True).start()
        try:
            self._look()
            with holding_the_record(self._watch, self, self._hold_election, lambda: self._events.put(None)):
                yield
        finally:
            finished.set()
            self._server.close()
            if self._own_servers and self._election.is_serving:
                self._own_servers.wait_for_others_to_leave()
            for servers in self._started_servers:
                servers.stop(wait=True)

    # For the command's thread

    def check(self) -> None:
        super().check()
        if self._election.error:
            raise self._election.error

    def stand_down(self) -> None:
        self._events.put(election.Leaving())

    def await_ledger(self) -> None:
        while not self._election.is_reached:
            self.check()
            time.sleep(0.02)

    def claim(self) -> None:
        """The run has a host already, or is about to. This waits for that host's RabbitMQ to boot."""
        state = self._election
        deadline = time.monotonic() + state.patience
        while not probes.rabbit_answers(self._relay.ports["amqp"]):
            self.check()
            if not state.is_ready:
                deadline = time.monotonic() + min(state.patience, self.urls.connect_timeout)
            elif state.is_reached and time.monotonic() > deadline and state.record:
                raise out_of_reach(state.record)
            time.sleep(0.1)
        self.check()

    # Events

    def _keep_pinging(self, finished: threading.Event) -> None:
        while not finished.wait(_PING_INTERVAL if self._election.is_reached else _FIRST_PING_INTERVAL):
            servers = self._election.leads_to
            try:
                self._server.ping()
            except ShardfleetError:
                self._events.put(election.Pinged(servers, answered=False))
            else:
                self._events.put(election.Pinged(servers, answered=True))

    def _hold_election(self) -> None:
        pause = self._watch.short_interval
        while self._take_events(until=time.monotonic() + pause):
            pause = self._watch.interval
            with outlasting_store_faults():
                self._look()
                if not self._election.is_settled(time.monotonic()):
                    pause = self._watch.short_interval

    def _take_events(self, until: float) -> bool:
        """False once the election is to end."""
        while True:
            try:
                event = self._events.get(timeout=max(until - time.monotonic(), 0))
            except Empty:
                return True
            if event is None:
                return False
            self._step(event)

    def _look(self) -> None:
        watch = self._watch
        own_servers = self._own_servers if self._election.is_serving else None
        if own_servers and own_servers.fault:
            self.fail(own_servers.fault)
        if self.has_failed:
            return
        record = watch.look()
        may_have_ended = watch.is_vacant or not self._election.is_reached
        look = election.Looked(
            record,
            is_vacant=watch.is_vacant,
            is_ours=watch.is_held,
            has_beaten=watch.has_beaten,
            shares_secret=record is not None and watch.shares_secret(record),
            is_run_complete=may_have_ended and has_success(watch.records),
            have_servers_booted=own_servers is not None and own_servers.endpoint.ready,
        )
        self._step(look)

    def _step(self, event: ElectionEvent) -> None:
        for instruction in election.step(self._election, event, time.monotonic()):
            self._carry_out(instruction)

    # Instructions

    def _carry_out(self, instruction: ElectionInstruction) -> None:
        own_servers = self._own_servers
        match instruction:
            case election.Claim():
                self._claim_record()
            case election.StartServers() if own_servers:
                self._started_servers.append(own_servers)
                own_servers.start()
            case election.StopServers() if own_servers:
                own_servers.stop(wait=False)
            case election.NameServers() if own_servers:
                with suppress(LedgerError):
                    self._server.name_servers(own_servers.id)
                    self._step(election.ServersNamed())
            case election.RewriteRecord() if own_servers:
                self._watch.beat(own_servers.endpoint)
            case election.ForwardStops():
                self._stops.forward()
            case election.LeadTo(record) if record.endpoint:
                self._relay.lead_to(record.servers, record.endpoint)
                self.run_id = record.servers
            case election.Tell(text, is_warning):
                log.log(logging.WARNING if is_warning else logging.INFO, "%s", text)

    def _claim_record(self) -> None:
        watch = self._watch
        assert watch.secret and self._hosting
        if self._own_servers is None or not self._election.is_serving:
            try:
                self._own_servers = ServingHost(
                    watch.secret, self._hosting.programs, self.urls, self._hosting.serve_metrics
                )
            except ShardfleetError as error:
                self.fail(error)
                return
        has_won = watch.take(self._own_servers.id, self._own_servers.endpoint)
        self._step(election.Claimed(watch.record if has_won else None))


@contextmanager
def shared_access(watch: HostWatch, hosting: Hosting | None, patience: float) -> Iterator[SharedAccess]:
    """Join the run's servers, once their Redis answers. With `hosting`, this host may become the one that serves."""
    assert watch.secret is not None
    with Relay(watch.secret, load_settings().connect_timeout) as relay:
        access = SharedAccess(watch, relay, hosting, patience)
        with access.open():
            access.await_ledger()
            yield access
