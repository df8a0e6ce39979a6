"""The monitor: small passes, repeated, over every open run that it leads."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from typing_extensions import Self

from shardfleet.monitor import staleness
from shardfleet.output.records import Records
from shardfleet.planning.reconciler import Reconciler
from shardfleet.planning.stores import RunStores
from shardfleet.queue.base import Broker
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import Order, RollCall, RunLedger, Silent
from shardfleet.queue.run_brokers import RunBrokers
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import (
    BrokerError,
    LedgerError,
    LedgerScriptError,
    ShardfleetError,
    StoreError,
    UsageError,
)
from shardfleet.spec.status import ConsumerStatus
from shardfleet.storage import open_store
from shardfleet.text.units import show_duration

log = logging.getLogger(__name__)

Restarter = Callable[[ConsumerStatus], bool]
PASS_INTERVAL = 0.5
_SETTLE_SECONDS = 3.0  # after an outage of ours or of Redis, for consumers to be heard again


class Monitor:
    """Use it as a context manager; it works in background threads. Several may run: each run has one leader."""

    def __init__(
        self,
        urls: ServerUrls,
        restarters: Sequence[Restarter] = (),
        run_ids: Collection[str] | None = None,
        *,
        on_end: Callable[[RunLedger], None] = lambda ledger: None,
    ) -> None:
        self.last_pass = time.monotonic()
        self._ledger = Ledger(urls)
        self._brokers = RunBrokers(urls)
        self._restarters = restarters
        self._only = run_ids
        self._on_end = on_end  # called for a run that may have ended
        self._token = secrets.token_hex(8)
        self._led: dict[str, str | None] = {}  # run id -> output
        self._open: set[str] = set()
        self._reconcilers: dict[tuple[str, str, Broker], Reconciler] = {}
        self._down_since: dict[str, float] = {}
        self._reported_silence: set[str] = set()
        self._act_after = 0.0
        self._finished = threading.Event()
        # Listing a large store is slow, and must not delay a verdict on a consumer.
        self._threads = [
            threading.Thread(target=self._repeat, args=[one_pass], name=one_pass.__name__, daemon=True)
            for one_pass in (self.recovery_pass, self.reconcile_pass)
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        for thread in self._threads:
            thread.join(5)
        if "Redis" not in self._down_since:
            for run_id in self._led:
                self._ledger.release(f"{run_id}:lock:monitor", self._token)
            for run_id in self._only or ():
                self._on_end(RunLedger(self._ledger, run_id))
        self._brokers.close()
        self._ledger.close()

    @property
    def healthy(self) -> bool:
        """Its passes are still being made, whatever they find."""
        return all(thread.is_alive() for thread in self._threads) and time.monotonic() - self.last_pass < 60

    @property
    def runs_led(self) -> int:
        return len(self._led)

    def _repeat(self, one_pass: Callable[[], None]) -> None:
        while not self._finished.is_set():
            try:
                one_pass()
            except ShardfleetError as error:
                log.debug("%s: %s", one_pass.__name__, error.cause)
            except Exception:
                log.exception("The monitor's %s failed.", one_pass.__name__)
            self._finished.wait(PASS_INTERVAL)

    def _note_outage(self, server: str, error: ShardfleetError | None) -> None:
        if error is not None:
            if server not in self._down_since:
                self._down_since[server] = time.monotonic()
                log.warning("%s", error.cause)
                if server != "Redis":
                    self._tell_runs(error.cause)
        elif server in self._down_since:
            text = f"{server} is back after {show_duration(time.monotonic() - self._down_since.pop(server))}."
            log.warning("%s", text)
            self._tell_runs(text)

    def _tell_runs(self, text: str) -> None:
        for run_id in list(self._led):
            with suppress(LedgerError):
                RunLedger(self._ledger, run_id).record_event("outage", text)

    def recovery_pass(self) -> None:
        """Free the shards of stale consumers, and have them restarted."""
        now = time.monotonic()
        if now - self.last_pass > _SETTLE_SECONDS or "Redis" in self._down_since:
            self._act_after = now + _SETTLE_SECONDS
        self.last_pass = now
        led = {}
        try:
            run_ids = self._ledger.run_ids(ended=False)
            if self._only is not None:
                run_ids = [run_id for run_id in run_ids if run_id in self._only]
            self._tell_of_endings(set(run_ids))
            for run_id in run_ids:
                ledger = RunLedger(self._ledger, run_id)
                roll = self._roll_call_as_leader(ledger)
                if roll is None:
                    continue
                led[run_id] = roll.output
                was_frozen = time.monotonic() - now >= _SETTLE_SECONDS
                if now >= self._act_after and not was_frozen:
                    self._recover(ledger, roll)
        except ShardfleetError as error:
            self._note_outage("Redis", error)
            return
        self._note_outage("Redis", None)
        self._led = led

    def _roll_call_as_leader(self, ledger: RunLedger) -> RollCall | None:
        """None if another monitor leads the run, or this one cannot."""
        lock = f"{ledger.run_id}:lock:monitor"
        if not self._ledger.hold(lock, self._token):
            return None
        try:
            return ledger.roll_call()
        except (UsageError, LedgerScriptError):  # a newer release's run, or a damaged one
            self._ledger.release(lock, self._token)
            return None

    def _tell_of_endings(self, still_open: set[str]) -> None:
        ended, self._open = self._open - still_open, still_open
        for run_id in ended:
            self._on_end(RunLedger(self._ledger, run_id))

    def _recover(self, ledger: RunLedger, roll: RollCall) -> None:
        if staleness.fleet_went_silent(roll.silent, roll.consumers):
            if ledger.run_id not in self._reported_silence:
                self._reported_silence.add(ledger.run_id)
                text = f"{len(roll.silent)} of {roll.consumers} consumers went silent at once; restarts are on hold."
                ledger.record_event("outage", text)
            return
        self._reported_silence.discard(ledger.run_id)
        for silent in roll.silent:
            if step := staleness.next_step(silent, roll.now, has_provider=bool(self._restarters)):
                self._take(step, silent, ledger, roll.now)

    def _take(self, step: staleness.Step, silent: Silent, ledger: RunLedger, now: float) -> None:
        consumer = silent.consumer
        if step == "forget":
            ledger.retire(consumer.id)
            return
        restarts = staleness.recent(silent.restarts, now)
        message = {
            "wait": f"{consumer.id} is stale again; its shards are free, and its restart waits for a backoff.",
            "supervisor": f"{consumer.id} is stale; its shards are free, and its restart is ordered.",
            "given_up": f"{consumer.id} is stale after {len(restarts)} recent restarts, and is left as it is.",
        }.get(step)
        restarts_from_now = [*restarts, now] if step == "supervisor" else None
        if not ledger.order(consumer, Order(step, now), message, restarts_from_now):
            return
        if message:
            log.warning("%s", message)
        if step == "provider":
            threading.Thread(target=self._restart_machine, args=[ledger, consumer], daemon=True).start()

    def _restart_machine(self, ledger: RunLedger, consumer: ConsumerStatus) -> None:
        try:
            if any(restart(consumer) for restart in self._restarters):
                text = f"Restarted the machine of {consumer.id}, whose supervisor did not answer."
                log.warning("%s", text)
                ledger.retire(consumer.id, text)
        except ShardfleetError as error:
            log.warning("Could not restart the machine of %s: %s", consumer.id, error.cause)

    def reconcile_pass(self) -> None:
        """Refill and finalise runs. One whose output this host cannot see is left to its consumers."""
        wanted = [
            (run_id, output, self._brokers.of(RunLedger(self._ledger, run_id)))
            for run_id, output in self._led.items()
            if output
        ]
        self._reconcilers = {key: self._reconcilers.get(key) or self._reconciler(*key) for key in wanted}
        usual = self._brokers.usual
        try:
            if wanted:
                usual.ping()
            for reconciler in self._reconcilers.values():
                with suppress(StoreError, UsageError, LedgerScriptError):
                    reconciler.poll()
        except BrokerError as error:
            self._note_outage(usual.product, error)
        else:
            self._note_outage(usual.product, None)

    def _reconciler(self, run_id: str, output: str, broker: Broker) -> Reconciler:
        return Reconciler(RunStores(Records(open_store(output)), RunLedger(self._ledger, run_id), broker))
