"""What a consumer's threads share."""

import logging
import math
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from shardfleet.broker.client import Broker
from shardfleet.broker.subscription import Delivery
from shardfleet.consumer.log_tail import LogTail
from shardfleet.consumer.spec import ConsumerSpec
from shardfleet.ledger.client import Ledger
from shardfleet.ledger.consumer_ledger import ConsumerLedger
from shardfleet.ledger.run_ledger import RunLedger
from shardfleet.model.backoff import patiently
from shardfleet.model.errors import UnreachableError
from shardfleet.model.job import Job
from shardfleet.model.receipt import Counts
from shardfleet.outputs.checkpoints import Checkpoints
from shardfleet.outputs.records import Records
from shardfleet.producer.site import Site
from shardfleet.storage import open_store

log = logging.getLogger(__name__)
T = TypeVar("T")

Origin = Literal["queue", "spare", "backup", "probe"]


@dataclass(slots=True, eq=False)
class Work:
    """One shard on its way through a consumer."""

    job: Job
    body: bytes
    delivery: Delivery | None  # None when it came from the ledger; its message is then someone else's
    source: Origin = "queue"
    offered: float = -math.inf
    name: str = ""
    # Set by fetch.
    inputs: list[str] = field(default_factory=list)
    downloads: Path | None = None
    missing_input: str | None = None
    checkpointed: bool = False
    # Set by handle.
    token: int = 0
    leased: bool = False
    revoked: bool = False
    outranked: bool = False
    attempt: int = 1
    ooms: int = 0
    output: str = ""
    scratch: str = ""
    started: float = 0
    progress: float | None = None
    seconds: float = 0
    counts: Counts = field(default_factory=dict)
    inherited: Counts = field(default_factory=dict)  # the part of `counts` that came with a checkpoint
    code_hash: str = ""
    log: str = ""

    @property
    def fresh_counts(self) -> Counts:
        return {name: amount - self.inherited.get(name, 0) for name, amount in self.counts.items()}

    def drop_downloads(self) -> None:
        if self.downloads is not None:
            shutil.rmtree(self.downloads, ignore_errors=True)
            self.downloads = None


class Stopwatch:
    """Started and stopped by one thread, and read by any."""

    def __init__(self) -> None:
        self._state: tuple[float, float | None] = (0.0, None)

    def start(self) -> None:
        self._state = (self.seconds, time.monotonic())

    def stop(self) -> None:
        self._state = (self.seconds, None)

    @property
    def seconds(self) -> float:
        total, since = self._state
        return total if since is None else total + time.monotonic() - since


class Context:
    def __init__(self, spec: ConsumerSpec, tail: LogTail) -> None:
        self.spec = spec
        self.id = spec.id
        self.run = spec.run
        self.tail = tail
        self.store = open_store(spec.run.output_location)
        self.records = Records(self.store)
        self.checkpoints = Checkpoints(self.store)
        self.site = Site(self.records, RunLedger(Ledger(spec.urls), spec.run_id), Broker(spec.urls))
        self.ledger = ConsumerLedger(self.site.ledger, spec.id)

        self.run_state: str | None = None
        self.loaded = False
        self.staging: Path | None = None
        self.token = 0
        self.in_hand: dict[str, Work] = {}  # begun, and not yet finished or released
        self.current: Work | None = None
        self.obstacles: dict[str, str] = {}  # why no new shard is taken, by who says so
        self.spent = dict.fromkeys(("fetch", "commit", "backup"), 0.0)
        self.handler_time = Stopwatch()
        self.ready_time = Stopwatch()  # since the handler first loaded
        self.counted: Counts = {}

        self.wake = threading.Event()  # for the handling thread
        self.beat_now = threading.Event()
        self.reconcile_due = threading.Event()
        self.stopping = threading.Event()  # take no new shard
        self.hand_back_at = math.inf
        self.give_up = threading.Event()  # wait for nothing more
        self.error: BaseException | None = None

    def time_spent(self) -> dict[str, float]:
        """Seconds per phase. Handle and idle add up to the whole; fetch and commit overlap them."""
        handle = self.handler_time.seconds
        return self.spent | {"handle": handle, "idle": max(self.ready_time.seconds - handle, 0)}

    def stop(self, grace: float) -> None:
        self.hand_back_at = min(self.hand_back_at, time.monotonic() + grace)
        self.stopping.set()
        self.wake.set()
        self.beat_now.set()

    def fail(self, error: BaseException) -> None:
        if not self.stopping.is_set() or not isinstance(error, UnreachableError):
            self.error = self.error or error
        self.stop(0)

    def spawn(self, name: str, body: Callable[[], None]) -> threading.Thread:
        """Start a thread whose failure ends the consumer."""

        def guarded() -> None:
            try:
                body()
            except BaseException as error:
                self.fail(error)

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        return thread

    def obstruct(self, who: str, reason: str | None) -> None:
        """Set or clear one reason to take no new shard."""
        if reason == self.obstacles.get(who):
            return
        if reason is None:
            self.obstacles.pop(who, None)
        else:
            if reason not in self.obstacles.values():
                log.warning("Taking no new shard. %s", reason)
            self.obstacles[who] = reason
        self.wake.set()

    def persist(self, action: Callable[[], T]) -> T:
        """Repeat `action` through an outage, taking no new shard meanwhile."""
        who = threading.current_thread().name

        def out_of_time(seconds: float) -> bool:
            return self.give_up.wait(seconds) or time.monotonic() > self.hand_back_at

        try:
            return patiently(
                action, self.run.outage_patience, lambda e: self.obstruct(who, e.cause), out_of_time
            )
        finally:
            self.obstruct(who, None)

    def let_go(self, works: Iterable[Work]) -> None:
        for work in works:
            work.leased = False
            if self.in_hand.get(work.job.id) is work:
                del self.in_hand[work.job.id]
