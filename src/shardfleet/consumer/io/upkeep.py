"""What goes on beside the shards: heartbeats, a look at the disks, and the monitor's share of the work."""

import logging
from contextlib import suppress

from shardfleet.consumer.io.context import ConsumerContext
from shardfleet.consumer.io.log_tail import LogTail
from shardfleet.consumer.machine.events import Inspected, Pulsed, RunChanged
from shardfleet.consumer.machine.instructions import Inspect
from shardfleet.host.machine import disk_free
from shardfleet.planning.reconciler import Reconciler
from shardfleet.queue import message
from shardfleet.queue.base import MissingQueueError, Subscription
from shardfleet.queue.ledger.consumer_ledger import Beat
from shardfleet.spec.errors import LedgerError, RefusedError, StoreError, UnreachableError
from shardfleet.spec.status import ENDED
from shardfleet.text.passwords import has_password
from shardfleet.text.redaction import without_values

log = logging.getLogger(__name__)


class Heartbeats:
    def __init__(self, context: ConsumerContext, tail: LogTail) -> None:
        self._context, self._tail = context, tail
        self._log_sent = 0

    def beat(self, beat: Beat) -> Pulsed:
        context, written = self._context, self._tail.written
        beat.log = self._tail.since(0) if written != self._log_sent else None
        beat.waiting = {shard: self._fit_to_offer(body) for shard, body in beat.waiting.items()}
        beat.stragglers = [(shard, self._fit_to_offer(body), age) for shard, body, age in beat.stragglers]
        try:
            pulse = context.ledger.beat(beat)
        except LedgerError as error:
            return Pulsed(error)
        self._log_sent = written
        if pulse.reconcile:
            context.reconcile_due.set()
        return Pulsed(pulse, beat.token, beat.quarantine, bool(beat.places))

    def _fit_to_offer(self, body: bytes) -> bytes:
        """A manifest's row may hold a signed URL. Then Redis gets only its id, and the shard list has the rest."""
        run_id = self._context.spec.run_id
        text = body.decode(errors="replace")
        if not has_password(text) and without_values(text) == text:
            return body
        return message.encode(run_id, message.decode(run_id, body)._replace(inputs=(), fields={}))

    def leave(self, beat: Beat) -> None:
        """The last beat carries the end of the log."""
        with suppress(UnreachableError, RefusedError):
            self.beat(beat)
            self._context.stores.ledger.retire(self._context.spec.id, blameless=True)


def inspect(context: ConsumerContext, asked: Inspect) -> Inspected:
    free = None
    try:
        if not context.store.remote or context.staging is None:
            context.confirm()
        context.staging = context.store.staging(context.spec.id, context.spec.scratch)
        free = disk_free(context.staging)
        if free is not None and free < asked.room_needed:
            raise StoreError(f"The disk at {context.staging} is full.", "Free some space there.")
    except StoreError as error:
        return Inspected(None, free, error)
    return Inspected(context.staging, free)


def _is_published(context: ConsumerContext) -> bool:
    try:
        context.confirm()  # the list may be that of a run which is about to be replaced
        return context.records.shards_version() is not None
    except UnreachableError:
        return False


def keep_up(context: ConsumerContext, feed: Subscription) -> None:
    """Reconcile when the run needs it, so that it ends without a monitor."""
    reconciler = Reconciler(context.stores)
    ledger = context.stores.ledger
    published = False
    last = False
    while not last:
        due = context.reconcile_due.wait(1)
        context.reconcile_due.clear()
        last = context.closing.is_set()
        published = published or _is_published(context)
        if not published:
            continue
        try:
            if isinstance(feed.error, MissingQueueError) and ledger.state() not in ENDED:
                ledger.request_reconcile()
                due = True
            if due or not feed.holding:
                reconciler.poll()
        except UnreachableError as error:
            log.debug("Could not reconcile: %s", error.cause)
            context.closing.wait(1)
        if due:
            context.post(RunChanged())
            context.closing.wait(0.1)  # another process may be at it
            context.post(RunChanged())
