"""What goes on beside the shards: heartbeats, a look at the disks, and the monitor's share of the work."""

import logging
from contextlib import suppress

from shardfleet.broker import message
from shardfleet.broker.connection import MissingQueueError
from shardfleet.broker.subscription import Subscription
from shardfleet.consumer.edges.log_tail import LogTail
from shardfleet.consumer.edges.wiring import Wiring
from shardfleet.consumer.events import Inspected, Pulsed, RunChanged
from shardfleet.consumer.instructions import Inspect
from shardfleet.host.machine import disk_free
from shardfleet.host.redaction import without_values
from shardfleet.ledger.consumer_ledger import Beat
from shardfleet.model.errors import LedgerError, RefusedError, StoreError, UnreachableError
from shardfleet.model.status import ENDED
from shardfleet.model.text import has_password
from shardfleet.producer.reconcile import Reconciler

log = logging.getLogger(__name__)


class Heart:
    def __init__(self, wiring: Wiring, tail: LogTail) -> None:
        self._wiring, self._tail = wiring, tail
        self._log_sent = 0

    def beat(self, beat: Beat) -> Pulsed:
        wiring, written = self._wiring, self._tail.written
        beat.log = self._tail.since(0) if written != self._log_sent else None
        beat.waiting = {shard: self._fit_to_offer(body) for shard, body in beat.waiting.items()}
        beat.stragglers = [(shard, self._fit_to_offer(body), age) for shard, body, age in beat.stragglers]
        try:
            pulse = wiring.ledger.beat(beat)
        except LedgerError as error:
            return Pulsed(error)
        self._log_sent = written
        if pulse.reconcile:
            wiring.reconcile_due.set()
        return Pulsed(pulse, beat.token, beat.quarantine, bool(beat.places))

    def _fit_to_offer(self, body: bytes) -> bytes:
        """A manifest's row may hold a signed URL. Then Redis gets only its id, and the shard list has the rest."""
        run_id, text = self._wiring.spec.run_id, body.decode(errors="replace")
        if not has_password(text) and without_values(text) == text:
            return body
        return message.encode(run_id, message.decode(run_id, body)._replace(inputs=(), fields={}))

    def leave(self, beat: Beat) -> None:
        """The last beat carries the end of the log."""
        with suppress(UnreachableError, RefusedError):
            self.beat(beat)
            self._wiring.site.ledger.retire(self._wiring.spec.id, blameless=True)


def inspect(wiring: Wiring, asked: Inspect) -> Inspected:
    free = None
    try:
        if not wiring.store.remote or wiring.staging is None:
            wiring.confirm()
        wiring.staging = wiring.store.staging(wiring.spec.id, wiring.spec.scratch)
        if (free := disk_free(wiring.staging)) is not None and free < asked.room_needed:
            raise StoreError(f"The disk at {wiring.staging} is full.", "Free some space there.")
    except StoreError as error:
        return Inspected(None, free, error)
    return Inspected(wiring.staging, free)


def keep_up(wiring: Wiring, feed: Subscription) -> None:
    """Reconcile when the run needs it, so that it ends without a monitor."""
    reconciler, ledger, published, last = Reconciler(wiring.site), wiring.site.ledger, False, False
    while not last:
        due = wiring.reconcile_due.wait(1)
        wiring.reconcile_due.clear()
        last = wiring.closing.is_set()
        try:
            if not published:
                wiring.confirm()  # the list may be that of a run which is about to be replaced
            if not (published := published or wiring.records.shards_version() is not None):
                continue
            if isinstance(feed.error, MissingQueueError) and ledger.state() not in ENDED:
                ledger.request_reconcile()
                due = True
            if due or not feed.holding:
                reconciler.poll()
        except UnreachableError as error:
            log.debug("Could not reconcile: %s", error.cause)
            wiring.closing.wait(1)
        if due:
            wiring.closing.wait(0.1)
            wiring.post(RunChanged())
