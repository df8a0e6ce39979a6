"""Telling the ledger what this consumer holds, and hearing what has changed."""

import os
import threading
import time
from collections import deque

from shardfleet.broker.subscription import Subscription
from shardfleet.consumer.context import Context, Work
from shardfleet.consumer.fetching import Fetcher
from shardfleet.consumer.judging import Judge
from shardfleet.consumer.seat import Seat
from shardfleet.host.machine import disk_free, host_name, pid_space
from shardfleet.ledger.consumer_ledger import Beat
from shardfleet.model.errors import LedgerError
from shardfleet.model.pacing import heartbeat_interval
from shardfleet.model.receipt import Counts, add_counts
from shardfleet.model.status import ENDED, UNFIT_STATES, ConsumerStatus

_OFFER_AFTER = 0.2
_OFFER_AGAIN = 1.5
_MAX_OFFER_BYTES = 256 * 1024
_RATE_WINDOW = 60.0


class Rates:
    """The handler's counts per second, over the last minute or its last two reports."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, Counts]] = deque()

    def update(self, now: float, totals: Counts, busy: bool) -> dict[str, float]:
        samples = self._samples
        if not busy and not totals:
            samples.clear()  # time before the first shard is no part of the rate
        if not samples or totals != samples[-1][1]:
            samples.append((now, totals))
        while len(samples) > 2 and now - samples[1][0] > _RATE_WINDOW:
            samples.popleft()
        since, before = samples[0]
        if len(samples) < 2:
            return {}
        return {name: max(amount - before.get(name, 0), 0) / (now - since) for name, amount in totals.items()}


class Heartbeat:
    def __init__(
        self, context: Context, seat: Seat, fetcher: Fetcher, judge: Judge, feed: Subscription
    ) -> None:
        self.heard = threading.Event()  # the ledger has had a first beat
        self.disk_free: int | None = None  # set from another thread, since asking a dead disk can hang
        self._context = context
        self._seat = seat
        self._fetcher = fetcher
        self._judge = judge
        self._feed = feed
        self._rates = Rates()
        self._identity = {"host": host_name(), "pid": os.getpid(), "pid_space": pid_space()}
        self._log_sent = 0
        self._finished = threading.Event()
        self._thread = context.spawn("heartbeat", self._work)

    def measure_disk(self) -> None:
        self.disk_free = disk_free(self._context.staging) if self._context.staging else None

    def close(self) -> None:
        """Returns after one last beat, which carries the end of the log."""
        self._finished.set()
        self._context.beat_now.set()
        self._thread.join(2)

    def _work(self) -> None:
        context = self._context
        interval, last_heard = heartbeat_interval(context.run.stale_after), time.monotonic()
        while True:
            last = self._finished.is_set()
            context.beat_now.clear()
            try:
                self._beat()
                last_heard = time.monotonic()
                context.obstruct("ledger", None)
                self.heard.set()
            except LedgerError as error:
                context.obstruct("ledger", error.cause)
                if time.monotonic() - last_heard > context.run.outage_patience and not context.in_hand:
                    raise
            if last:
                return
            time.sleep(0.01)
            context.beat_now.wait(interval - 0.01)

    def _state(self) -> tuple[str, str | None]:
        context, obstacles = self._context, dict(self._context.obstacles)
        obstacles.pop("ledger", None)
        if context.stopping.is_set():
            return "stopping", None
        if context.current is not None:
            return "busy", None
        for state in UNFIT_STATES:
            if state in obstacles:
                return state, obstacles[state]
        if obstacles:
            return "waiting", next(iter(obstacles.values()))
        if not context.loaded:
            return "loading", None
        if self._feed.error is not None and context.run_state == "running":
            return "waiting", self._feed.error.cause
        return "busy" if context.in_hand else "idle", None

    def _record(self, current: Work | None, now: float) -> ConsumerStatus:
        context, judge = self._context, self._judge
        state, detail = self._state()
        totals = dict(context.counted)
        if current is not None:
            add_counts(totals, current.fresh_counts)
        return ConsumerStatus(
            id=context.id,
            state=state,
            detail=detail,
            shard=current and current.job.id,
            shard_seconds=current and max(now - current.started, 0),
            progress=current and current.progress,
            gpus=self._seat.cards(),
            rates=self._rates.update(now, totals, current is not None),
            disk_free=self.disk_free,
            stale_after=context.run.stale_after,
            seat=self._seat.name,
            slot=context.spec.slot,
            instance=context.spec.instance,
            done=judge.done,
            failed=judge.failed,
            streak=judge.streak,
            holding=max(self._feed.holding, len(context.in_hand)),
            **self._identity,
        )

    def _offers(self, now: float) -> dict[str, bytes]:
        """Shards that wait behind the one being handled. Renewed, since a taker may have put one off."""
        offers, size = {}, 0
        for work in sorted(self._fetcher.waiting(), key=lambda work: work.offered):
            if work.delivery and now - work.offered > _OFFER_AGAIN and size < _MAX_OFFER_BYTES:
                work.offered, offers[work.job.id] = now, work.body
                size += len(work.body)
        return offers

    def _beat(self) -> None:
        context, seat, now = self._context, self._seat, time.monotonic()
        token = context.token  # read first: leases with later tokens are left alone
        in_hand, current, written = dict(context.in_hand), context.current, context.tail.written
        running = [work for work in in_hand.values() if work.leased]
        tokens = {work: work.token for work in running}
        places, quarantine = seat.places, seat.quarantine
        beat = Beat(
            record=self._record(current, now),
            token=token,
            in_hand=list(in_hand),
            running=[(work.job.id, tokens[work], work.job.generation) for work in running],
            claims=seat.claims,
            places=places,
            quarantine=quarantine,
            suspects=self._judge.suspects,
            spent=context.time_spent(),
            log=context.tail.since(0) if written != self._log_sent else None,
        )
        if current is not None and now - current.started > _OFFER_AFTER:
            beat.waiting = self._offers(now)
            if context.run.backups and current.attempt == 1 and now - current.offered > _OFFER_AGAIN:
                current.offered = now
                beat.straggler = (current.job.id, current.body, now - current.started)
        pulse = context.ledger.beat(beat)
        self._log_sent = written

        for work in running:
            if work.token == tokens[work]:
                work.revoked, work.outranked = work.job.id in pulse.revoked, work.job.id in pulse.outranked
        if places and seat.quarantine == quarantine:
            seat.quarantine = pulse.quarantine
            if not seat.vetted:
                seat.vetted = True
                context.wake.set()
        if pulse.state != context.run_state:
            context.run_state = pulse.state
            context.wake.set()
        if pulse.reconcile:
            context.reconcile_due.set()
        if pulse.state in ENDED and not context.stopping.is_set():
            context.stop(0)
