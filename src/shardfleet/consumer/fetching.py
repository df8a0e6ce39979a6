"""The first stage: decode deliveries, skip what is done, and download the next inputs while the handler runs."""

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from shardfleet.broker import message
from shardfleet.broker.subscription import Delivery
from shardfleet.consumer.context import Context, Work
from shardfleet.consumer.courier import Courier
from shardfleet.inputs.fetching import InputFiles
from shardfleet.ledger.run_ledger import Finished
from shardfleet.model.blame import DEFER_DELAY
from shardfleet.model.failure import History
from shardfleet.outputs.records import key_of

T = TypeVar("T")
_LOCAL_CHUNK = 256


class Fetcher:
    def __init__(
        self, context: Context, courier: Courier, postponement: Callable[[Work, History], float | None]
    ) -> None:
        self.look_ahead = 1  # shards to have downloaded ahead of the handler
        self.inputs = InputFiles(context.run)
        self._context = context
        self._courier = courier
        self._postponement = postponement
        self._changed = threading.Condition()
        self._arrived: deque[Work] = deque()
        self._invalid: deque[tuple[Delivery, str]] = deque()
        self._fetching: list[Work] = []
        self._ready: deque[Work] = deque()
        self._numbers = itertools.count()
        self._pool = ThreadPoolExecutor(8, thread_name_prefix="fetch")
        self._downloading = context.store.remote or self.inputs.copied
        context.spawn("fetch", self._work)

    @property
    def downloads(self) -> bool:
        return self._downloading

    def receive(self, deliveries: Sequence[Delivery]) -> None:
        """Called on the broker connection's thread, so it waits for nothing."""
        works = []
        for delivery in deliveries:
            try:
                job = message.decode(self._context.spec.run_id, delivery.body)
                if not self.inputs.allows(job):
                    raise message.InvalidMessageError("malformed: an input path leaves the input folder")
                works.append(Work(job, delivery.body, delivery))
            except message.InvalidMessageError as error:
                self._invalid.append((delivery, str(error)))
        with self._changed:
            self._arrived += works
            self._changed.notify()

    def add_first(self, work: Work) -> None:
        with self._changed:
            self._arrived.appendleft(work)
            self._changed.notify()

    def take(self, count: int) -> list[Work]:
        with self._changed:
            works = [self._ready.popleft() for _ in range(min(count, len(self._ready)))]
            if self._arrived:
                self._changed.notify()
        return works

    def put_back(self, works: Sequence[Work]) -> None:
        with self._changed:
            self._ready.extendleft(reversed(works))

    def waiting(self) -> list[Work]:
        with self._changed:
            return [*self._ready, *self._fetching, *self._arrived]

    def give_back(self) -> None:
        with self._changed:
            works = [*self._ready, *self._arrived]
            self._ready.clear()
            self._arrived.clear()
        self._courier.give_back(works)
        for work in works:
            work.drop_downloads()

    def _room(self) -> int:
        return self.look_ahead - len(self._ready) if self._downloading else _LOCAL_CHUNK

    def _work(self) -> None:
        context = self._context
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._invalid or (self._arrived and self._room() > 0))
                self._fetching = [
                    self._arrived.popleft() for _ in range(min(self._room(), len(self._arrived)))
                ]
            while self._invalid:
                delivery, reason = self._invalid.popleft()
                self._courier.reject(delivery.body, delivery, reason)
            started = time.monotonic()
            ready = context.persist(self._prepare) if self._fetching else []
            context.spent["fetch"] += time.monotonic() - started
            with self._changed:
                self._fetching = []
                self._ready.extend(work for work in ready if work.source != "probe")
                self._ready.extendleft(work for work in ready if work.source == "probe")
            context.wake.set()

    def _each(self, action: Callable[[Work], T], works: Sequence[Work], parallel: bool) -> Iterable[T]:
        return self._pool.map(action, works) if parallel and len(works) > 1 else map(action, works)

    def _prepare(self) -> list[Work]:
        """Safe to repeat: what it settles leaves `_fetching`."""
        context, store = self._context, self._context.store
        context.records.confirm(context.spec.run_id)
        generations = context.records.generations()
        works = self._fetching
        for work in works:
            work.name = work.job.output_name(context.run.suffix)
        outdated = [work for work in works if work.job.generation < generations.get(work.job.id, 0)]
        found = self._each(lambda work: store.stat(work.name), works, store.remote)
        done = [work for work, entry in zip(works, found, strict=True) if entry and work not in outdated]
        store.make_durable(work.name for work in done)
        if done and context.site.ledger.finish([Finished(work.job.id, work.job.generation) for work in done]):
            context.reconcile_due.set()
        self._courier.ack(outdated + done)
        self._forget(outdated + done)

        if copied := [work for work in self._fetching if self.inputs.needs_copy(work.job)]:
            self._downloading = True
            self._skip_deferred(copied)
        keys = context.checkpoints.keys() if self._fetching else set()
        for work in self._fetching if keys else ():
            work.checkpointed = key_of(work.job.id) in keys
        list(self._each(self._fetch, self._fetching, bool(copied)))
        return self._fetching

    def _forget(self, works: Sequence[Work]) -> None:
        if works:
            self._fetching = [work for work in self._fetching if work not in works]

    def _skip_deferred(self, works: Sequence[Work]) -> None:
        """A shard that cannot start here yet comes round every second. Do not download it each time."""
        context = self._context
        grants = context.ledger.begin([work.job for work in works], 0, peek=True)
        for work, verdict in zip(works, grants.verdicts, strict=True):
            delay = None
            if work.job.id in context.in_hand or (verdict == "held" and work.source != "backup"):
                delay = DEFER_DELAY
            elif history := grants.histories.get(work.job.id):
                delay = self._postponement(work, history)
            if delay is not None:
                self._courier.defer(work, delay)
                self._forget([work])

    def _fetch(self, work: Work) -> None:
        work.drop_downloads()
        if self.inputs.needs_copy(work.job):
            work.downloads = Path(self._context.spec.scratch, f"in-{next(self._numbers)}")
        try:
            work.inputs = self.inputs.fetch(work.job, work.downloads)
        except FileNotFoundError as error:
            work.missing_input = os.fspath(error.filename or work.job.id)
