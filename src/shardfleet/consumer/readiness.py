"""Whether a consumer is fit to take a shard: seat, GPU, disks and a loaded handler."""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path

from shardfleet.consumer.committing import Committer
from shardfleet.consumer.context import Context
from shardfleet.consumer.fetching import Fetcher
from shardfleet.consumer.handler_process import HandlerProcess, LoadOutOfMemoryError
from shardfleet.consumer.judging import Judge
from shardfleet.consumer.seat import Seat, is_shared, room_on
from shardfleet.host.machine import disk_free, has_outgrown
from shardfleet.model.errors import StoppedError, StoreError
from shardfleet.model.gpu import Gpu
from shardfleet.model.units import show_size

log = logging.getLogger(__name__)

_CHECK_INTERVAL = 0.25
_MIN_FREE_DISK = 256 * 1024


class Readiness:
    def __init__(
        self, context: Context, seat: Seat, fetcher: Fetcher, committer: Committer, judge: Judge
    ) -> None:
        self._context = context
        self._seat = seat
        self._fetcher = fetcher
        self._committer = committer
        self._judge = judge
        self._process: HandlerProcess | None = None
        self._baseline_memory: int | None = None
        self._done_at_load = 0
        self._checked = -math.inf
        self._waiting_since: dict[str, float] = {}
        self._room_wanted: tuple[int, float] | None = None  # free bytes to wait for, and until when
        self._room_patience = 1.0

    @property
    def folders(self) -> list[Path]:
        return [folder for folder in (self._context.staging, self._context.spec.scratch) if folder]

    def recheck(self) -> None:
        self._checked = -math.inf

    def unload(self, patience: float = 0) -> None:
        self._context.loaded = False
        if self._process is not None:
            self._process.close(patience)
            self._process = None

    def wait_for_room(self, cards: Sequence[Gpu]) -> None:
        """Stay off a shared card until it has more room. Try now and then anyway: other shards may fit."""
        free, total = room_on(cards) or 0, max(card.memory_total or 0 for card in cards)
        self._room_patience = min(self._room_patience * 2, 120, max(self._context.run.oom_patience / 4, 1))
        self._room_wanted = (free + total // 20, time.monotonic() + self._room_patience)

    def process(self) -> HandlerProcess | None:
        """The handler process, if all is well. Otherwise the context's obstacles say what is not."""
        context = self._context
        if not self._seated() or not self._card_is_fit():
            return None
        if self._process is not None and not self._process.alive:
            self.unload()
        self._mind_memory()
        if self._process is None and not self._load():
            return None
        if context.run_state not in ("running", "partial"):
            return None
        if time.monotonic() - self._checked >= _CHECK_INTERVAL:
            self._checked = time.monotonic()
            self._check_disks()
        return None if context.obstacles else self._process

    def _wait_on(
        self, who: str, reason: str | None, patience: float, error: type[StoreError | StoppedError]
    ) -> bool:
        """Note a reason to wait, and give up once it has stood for `patience`. True if there is none."""
        self._context.obstruct(who, reason)
        if reason is None:
            self._waiting_since.pop(who, None)
        elif time.monotonic() - self._waiting_since.setdefault(who, time.monotonic()) > patience:
            raise error(f"{reason} The wait for that has run out.", "Mend it and start the consumer again.")
        return reason is None

    def _seated(self) -> bool:
        context = self._context
        if self._seat.name is not None:
            return True
        if not self._wait_on(
            "seat", context.persist(self._seat.claim), context.run.oom_patience, StoppedError
        ):
            context.stopping.wait(1)
            return False
        context.persist(self._judge.recall)
        context.beat_now.set()
        return True

    def _card_is_fit(self) -> bool:
        context, seat = self._context, self._seat
        lost = seat.lost_card()
        context.obstruct("down", f"GPU {lost.index} ({lost.uuid}) is lost." if lost else None)
        context.obstruct("quarantined", seat.quarantine)
        if lost or seat.quarantine:
            self.unload()
            return False
        if self._room_wanted is not None:
            wanted, until = self._room_wanted
            if (room_on(seat.cards()) or 0) < wanted and time.monotonic() < until:
                context.obstruct("room", "Waiting for a neighbour to free GPU memory.")
                return False
            self._room_wanted = None
            context.obstruct("room", None)
        return seat.vetted

    def _load(self) -> bool:
        context = self._context
        self._process = HandlerProcess(
            context.run, context.id, context.tail, context.spec.variables | self._seat.variables
        )
        try:
            context.loaded = self._process.load(context.stopping.is_set)
        except LoadOutOfMemoryError:
            self.unload()
            cards = self._seat.cards(fresh=True)
            waited = time.monotonic() - self._waiting_since.setdefault("load", time.monotonic())
            if not is_shared(cards) or waited > context.run.oom_patience:
                raise
            self.wait_for_room(cards)
            return False
        self._waiting_since.pop("load", None)
        self._baseline_memory, self._done_at_load = None, self._judge.done
        context.ready_time.start()
        context.beat_now.set()
        return context.loaded

    def _mind_memory(self) -> None:
        process, context = self._process, self._context
        if process is None or self._judge.done == self._done_at_load:
            return
        if context.run.max_memory is None and time.monotonic() - self._checked < _CHECK_INTERVAL:
            return
        memory = process.memory()
        self._room_patience = 1.0
        self._baseline_memory = self._baseline_memory or memory
        if has_outgrown(memory, self._baseline_memory, context.run.max_memory, context.spec.memory_share):
            log.warning("Replacing the handler process, which has grown to %s.", show_size(memory))
            self.unload(patience=2)

    def _check_disks(self) -> None:
        context = self._context
        try:
            if not context.store.remote or context.staging is None:
                context.records.confirm(context.spec.run_id)
            self._fetcher.inputs.check_root()
            context.staging = context.store.staging(context.id, context.spec.scratch)
            needed = max(self._committer.largest_output, _MIN_FREE_DISK)
            free = disk_free(context.staging)
            problem = None if free is None or free >= needed else f"The disk at {context.staging} is full."
        except StoreError as error:
            problem = error.cause
        self._wait_on("disk", problem, context.run.outage_patience, StoreError)
