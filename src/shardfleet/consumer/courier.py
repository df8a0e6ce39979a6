"""Passing deliveries on. Each is acked only once the broker has confirmed its successor."""

import logging
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from shardfleet.broker import subscription
from shardfleet.broker.client import Broker
from shardfleet.broker.connection import MissingQueueError
from shardfleet.broker.outgoing import Outgoing
from shardfleet.broker.subscription import Delivery
from shardfleet.consumer.context import Context, Work
from shardfleet.model.backoff import delays
from shardfleet.model.errors import BrokerError, LedgerError
from shardfleet.model.status import ENDED

log = logging.getLogger(__name__)
REASON_HEADER = "x-shardfleet-reason"


class _Errand(NamedTuple):
    successor: Outgoing
    delivery: Delivery | None


class Courier:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._queues = context.site.queues
        self._broker = Broker(context.spec.urls)
        self._errands: deque[_Errand] = deque()
        self._changed = threading.Condition()
        context.spawn("courier", self._work)

    @staticmethod
    def ack(works: Iterable[Work]) -> None:
        subscription.ack(work.delivery for work in works if work.delivery)

    @staticmethod
    def give_back(works: Iterable[Work]) -> None:
        subscription.give_back(work.delivery for work in works if work.delivery)

    def defer(self, work: Work, seconds: float) -> None:
        """Have the shard delivered again later, ahead of untried ones."""
        work.drop_downloads()
        if work.delivery and work.delivery.live:  # otherwise the broker still has a message for it
            self._add(_Errand(Outgoing(self._queues.after(seconds), work.body, urgent=True), work.delivery))

    def dead_letter(self, body: bytes, delivery: Delivery | None, reason: str) -> None:
        self._add(
            _Errand(Outgoing(self._queues.dead, body, headers={REASON_HEADER: reason[-8000:]}), delivery)
        )

    def reject(self, body: bytes, delivery: Delivery | None, reason: str) -> None:
        """Dead-letter a message that is not a shard of this run."""
        log.warning("Dead-lettered an invalid message (%s).", reason)
        self.dead_letter(body, delivery, reason)
        with suppress(LedgerError):
            text = f"Dead-lettered an invalid message ({reason})."
            self._context.site.ledger.record_event("invalid_message", text, self._context.id, "dead_letters")

    def _add(self, errand: _Errand) -> None:
        with self._changed:
            self._errands.append(errand)
            self._changed.notify_all()

    def close(self, patience: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._errands, patience)
        self._broker.close()

    def _work(self) -> None:
        context, waits = self._context, delays()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._errands)
                successors = [errand.successor for errand in self._errands]
            try:
                for confirmed in self._broker.publish(successors):
                    subscription.ack(
                        errand.delivery for errand in self._take(len(confirmed)) if errand.delivery
                    )
                waits = delays()
            except BrokerError as error:
                if isinstance(error, MissingQueueError):
                    self._queue_is_gone()
                if context.give_up.wait(next(waits)):
                    return

    def _take(self, count: int) -> list[_Errand]:
        with self._changed:
            self._changed.notify_all()
            return [self._errands.popleft() for _ in range(count)]

    def _queue_is_gone(self) -> None:
        context = self._context
        if context.run_state in ENDED:
            self._take(1)
            return
        with suppress(LedgerError):
            context.site.ledger.request_reconcile()
