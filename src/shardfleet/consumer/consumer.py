"""A consumer: fetch, handle and commit as overlapping stages, with a heartbeat beside them."""

import logging
import shutil
import time
from contextlib import suppress

from shardfleet.broker import message
from shardfleet.broker.connection import MissingQueueError
from shardfleet.broker.subscription import Subscription
from shardfleet.consumer.committing import Committer
from shardfleet.consumer.context import Context, Work
from shardfleet.consumer.courier import Courier
from shardfleet.consumer.fetching import Fetcher
from shardfleet.consumer.handling import Handling
from shardfleet.consumer.heartbeat import Heartbeat
from shardfleet.consumer.judging import Judge
from shardfleet.consumer.readiness import Readiness
from shardfleet.consumer.seat import Seat
from shardfleet.model import pacing
from shardfleet.model.errors import LedgerError, RefusedError, UnreachableError
from shardfleet.model.status import ENDED
from shardfleet.producer.reconcile import Reconciler

log = logging.getLogger(__name__)

_COMMIT_PATIENCE = 5.0  # past the grace period, for outputs that are finished


class Consumer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._seat = seat = Seat(context)
        self._courier = courier = Courier(context)
        self._fetcher = fetcher = Fetcher(context, courier, lambda *tried: self._judge.postponement(*tried))
        self._committer = committer = Committer(context, courier, seat)
        self._judge = judge = Judge(context, courier, fetcher, seat)
        self._readiness = readiness = Readiness(context, seat, fetcher, committer, judge)
        self._handling = Handling(context, seat, readiness, fetcher, committer, courier, judge)
        # The broker drops a silent link after up to three of its heartbeats, which returns a frozen consumer's
        # deliveries at about the time that its leases lapse.
        link_heartbeat = max(int(context.run.stale_after / 3), 1)
        self._feed = Subscription(
            context.spec.urls, context.site.queues.work, link_heartbeat, fetcher.receive
        )
        self._heartbeat = Heartbeat(context, seat, fetcher, judge, self._feed)
        self._upkeep = context.spawn("upkeep", self._keep_up)
        self._batch = 1
        self._idle_since = self._next_look = time.monotonic()

    def run(self) -> None:
        """Work until the run ends or `context.stop` is called. Raises whatever else ended it."""
        context = self._context
        try:
            context.spec.scratch.mkdir(parents=True, exist_ok=True, mode=0o700)
            while not context.stopping.is_set():
                self._step()
        except BaseException as error:
            context.fail(error)
        self._close()
        if context.error is not None:
            raise context.error

    def _step(self) -> None:
        context = self._context
        context.wake.clear()
        if not self._heartbeat.heard.wait(0.1):
            return
        self._judge.consider_quarantine()
        process = self._readiness.process()
        if process is None or time.monotonic() < self._judge.rest_until:
            self._feed.set_window(0)
            self._fetcher.give_back()
            context.wake.wait(0.1)
            return
        self._tune()
        if not self._committer.wait(max(self._batch * 2, 2), 0.1):
            return
        if works := self._fetcher.take(self._batch):
            if not self._handling.handle(works, process):
                context.stopping.wait(0.1)
            self._idle_since = time.monotonic()
            self._next_look = self._idle_since + (0 if works[0].source == "spare" else 0.05)
            return
        if time.monotonic() >= self._next_look:
            self._look_for_spare_work()
        context.wake.wait(min(max(self._next_look - time.monotonic(), 0.01), 0.25))

    def _tune(self) -> None:
        self._batch = pacing.next_batch_size(self._batch, self._handling.shard_seconds)
        self._fetcher.look_ahead = self._batch
        self._feed.set_window(pacing.window(self._batch, self._fetcher.downloads))

    def _look_for_spare_work(self) -> None:
        """With nothing delivered, take a shard that waits behind a busy consumer, or race a straggler."""
        context, now = self._context, time.monotonic()
        self._next_look = now + pacing.idle_poll_interval(now - self._idle_since)
        if self._fetcher.waiting():
            return
        with suppress(LedgerError, message.InvalidMessageError):
            spare = context.ledger.spare_work(context.run.stale_after, backups=context.run.backups)
            if spare.waiting is not None:
                job = message.decode(context.spec.run_id, spare.waiting)
                self._fetcher.add_first(Work(job, spare.waiting, None, "spare"))
            for straggler in spare.stragglers if self._judge.streak == 0 else ():
                job = message.decode(context.spec.run_id, straggler.body)
                expected = pacing.expected_seconds(spare.samples, job.size)
                worth_it = pacing.worth_a_backup(straggler.elapsed, straggler.progress, expected)
                if worth_it and job.id not in context.in_hand and context.ledger.claim_backup(job.id):
                    self._fetcher.add_first(Work(job, straggler.body, None, "backup"))
                    return

    def _keep_up(self) -> None:
        """Do the monitor's share of the work, so that a run ends without one."""
        context = self._context
        reconciler, broker_seen = Reconciler(context.site), time.monotonic()
        while not context.stopping.is_set():
            due = context.reconcile_due.wait(1)
            context.reconcile_due.clear()
            self._heartbeat.measure_disk()
            trouble = self._feed.error
            if trouble is None or context.in_hand:
                broker_seen = time.monotonic()
            elif (
                isinstance(trouble, RefusedError)
                or time.monotonic() - broker_seen > context.run.outage_patience
            ):
                raise trouble
            if context.run_state is None and not self._published():
                continue
            try:
                if isinstance(trouble, MissingQueueError) and context.site.ledger.state() not in ENDED:
                    context.site.ledger.request_reconcile()
                    due = True
                if due or not self._feed.holding:
                    reconciler.poll()
            except UnreachableError as error:
                log.debug("Could not reconcile: %s", error.cause)
                context.stopping.wait(1)
            if due:
                context.stopping.wait(0.1)
                context.beat_now.set()

    def _published(self) -> bool:
        with suppress(UnreachableError):
            return self._context.records.shards_version() is not None
        return False

    def _close(self) -> None:
        context = self._context
        self._feed.set_window(0)
        self._fetcher.give_back()
        deadline = max(context.hand_back_at, time.monotonic()) + _COMMIT_PATIENCE
        while not self._committer.wait(0, 0.1) and context.error is None and time.monotonic() < deadline:
            pass
        self._judge.consider_quarantine(now=True)
        self._readiness.unload(patience=2)
        self._courier.close(patience=2)
        context.reconcile_due.set()
        self._upkeep.join(_COMMIT_PATIENCE)
        self._heartbeat.close()
        context.give_up.set()
        with suppress(UnreachableError, RefusedError):
            if "ledger" not in context.obstacles:
                context.site.ledger.retire(context.id, blameless=True)
        self._feed.close()
        context.site.broker.close()
        self._seat.close()
        for folder in self._readiness.folders:
            shutil.rmtree(folder, ignore_errors=True)
