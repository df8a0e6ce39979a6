"""A market, a run and a clock in memory, around the real controller. The rate limits are Vast.ai's."""

import heapq
import itertools
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from shardfleet.fleet.controller import Controller
from shardfleet.fleet.machines import Clock
from shardfleet.fleet.providers.base import (
    ApiPace,
    Launch,
    Machine,
    Offer,
    OfferGoneError,
    Provider,
    ProviderError,
)
from shardfleet.fleet.state import FleetState
from shardfleet.fleet.view import MachineOutput, MachineView, Rules, RunView
from shardfleet.spec.errors import LedgerError, StoreError

START = 1_000_000.0


@dataclass
class Box:
    id: str
    label: str
    host: int
    price: float
    created_at: float
    phase: str = "booting"  # then loading, idle, busy; or frozen, quarantined, preempted
    life: int = 0  # raised to call off what was scheduled
    tally: MachineOutput = field(default_factory=MachineOutput)
    failures: int = 0
    restarts: int = 0
    busy_since: float = 0
    idle_since: float = 0
    destroyed_at: float | None = None


class World(Provider, Clock):
    name = "vast"
    pace = ApiPace(batch=4, destroy_gap=3, search_gap=120, settle=120, teardown_patience=180)

    def __init__(self, shards: int, shard_seconds: float = 600, hosts: int = 40, seed: int = 1) -> None:
        self.total, self.queued, self.done = shards, shards, 0
        self.shard_seconds = shard_seconds
        self.hosts = hosts  # on offer; may change as time passes
        self.mean_life: float | None = None
        self.snatched = 0.0  # the share of offers that someone else takes first
        self.on_boot: Callable[[Box], str] = lambda box: "idle"
        self.cured_by_restart = True
        self.passes_checks = True
        self.paused = False
        self.away: set[str] = set()  # of "servers", "store", "listing", "destroy"
        self.boxes: list[Box] = []
        self.live: dict[str, Box] = {}
        self.peak = 0
        self.reports: list = []
        self.saved = FleetState(
            run_id="0123456789ab", provider="vast", step_started_at=START
        ).model_dump_json()
        self.on_create: Callable[[Box], None] = lambda box: None
        self._random = random.Random(seed)
        self._time = START
        self._events: list = []
        self._order = itertools.count()
        self._lock = threading.RLock()

    def controller(self, rules: Rules) -> Controller:
        """A fresh one, which knows only what was saved."""
        state = FleetState.model_validate_json(self.saved)
        return Controller(state, rules, self, lambda label: Launch(["agent"], {}), self, self)

    def bill(self) -> float:
        return (
            sum(box.price * ((box.destroyed_at or self._time) - box.created_at) for box in self.boxes) / 3600
        )

    # The clock

    def now(self) -> float:
        return self._time

    def after(self, seconds: float, event: Callable[[], object]) -> None:
        heapq.heappush(self._events, (self._time + seconds, next(self._order), event))

    def sleep(self, seconds: float) -> None:
        end = self._time + seconds
        assert end < START + 14 * 86400, "the fleet never ended"
        while self._events and self._events[0][0] <= end:
            self._time, _, event = heapq.heappop(self._events)
            event()
        self._time = end

    # The machines

    def _later(self, box: Box, seconds: float, event: Callable[[], object]) -> None:
        life = box.life
        self.after(seconds, lambda: box.life == life and event())

    def _boot(self, box: Box) -> None:
        box.phase = self.on_boot(box)
        self.hand_out()

    def hand_out(self) -> None:
        for box in self.live.values() if self.queued and not self.paused else ():
            if box.phase == "idle" and self.queued:
                self.queued -= 1
                box.phase, box.busy_since = "busy", self._time
                self._later(
                    box, self.shard_seconds * self._random.uniform(0.8, 1.2), lambda b=box: self._finish(b)
                )

    def _finish(self, box: Box) -> None:
        box.phase, box.idle_since = "idle", self._time
        if self.passes_checks:
            self.done += 1
            box.tally.shards += 1
            box.tally.counts["audio_seconds"] = box.tally.shards * 90_000
        else:
            self.queued += 1
            box.failures += 1
        self.hand_out()

    def strike(self, box: Box, phase: str) -> None:
        self.queued += box.phase == "busy"
        box.phase = phase
        box.life += 1
        self.hand_out()

    # The provider

    def offers(self) -> list[Offer]:
        taken = {box.host for box in self.live.values()}
        free = (host for host in range(self.hosts) if host not in taken)
        return [Offer(str(host), "RTX 4090", 0.30 + host / 4000, str(host)) for host in free]

    def create(self, offer: Offer, label: str, launch: Launch) -> str:
        with self._lock:
            assert label in self.saved, "a machine was asked for before its label was saved"
            self.sleep(4.5)
            if self._random.random() < self.snatched:
                raise OfferGoneError("no_such_ask")
            box = Box(str(len(self.boxes) + 1), label, int(offer.id), offer.price, self._time)
            self.boxes.append(box)
            self.live[box.id] = box
            self.peak = max(self.peak, len(self.live))
            self._later(box, self._random.uniform(120, 300), lambda: self._boot(box))
            if self.mean_life:
                self._later(
                    box, self._random.expovariate(1 / self.mean_life), lambda: self.strike(box, "preempted")
                )
            self.on_create(box)
            return box.id

    def list(self, expected=()):
        self.sleep(1 + len(self.live) // 25)
        if "listing" in self.away:
            raise ProviderError("Vast.ai answered 410: deprecated_endpoint")
        states = {"booting": "booting", "preempted": "stopped"}
        return [
            Machine(box.id, box.label, states.get(box.phase, "running"), price=box.price, host=str(box.host))
            for box in self.live.values()
        ]

    def restart(self, machine_id: str) -> None:
        box = self.live[machine_id]
        box.restarts += 1
        if self.cured_by_restart:
            self._later(box, 40, lambda: self._boot(box))

    def destroy(self, machine_id: str) -> None:
        with self._lock:
            self.sleep(3)
            if "destroy" in self.away:
                raise ProviderError("Vast.ai answered 500")
            if box := self.live.pop(machine_id, None):
                box.destroyed_at = self._time
                self.strike(box, f"destroyed while {box.phase}")

    # The run

    def view(self) -> RunView:
        if "servers" in self.away:
            raise LedgerError("Redis is away.")
        heard = ("loading", "idle", "busy", "quarantined")
        machines = {
            b.label: MachineView((b.phase,) if b.phase in heard else (), b.tally, b.failures)
            for b in self.boxes
        }
        if self.done == self.total:
            return RunView("complete", 0, machines, exit_status=0)
        return RunView("paused" if self.paused else "running", self.total - self.done, machines)

    def exit_reports(self, labels):
        return {}

    def save(self, state: FleetState, funded_until: float | None) -> None:
        if "store" in self.away:
            raise StoreError("The bucket is away.")
        self.saved = state.model_dump_json(exclude_none=True)

    def announce(self, report) -> None:
        self.reports.append(report.model_copy(update={"hosts": []}))
