"""The end of every attempt. `settle` is the only code that finishes a lease or acks a delivery."""

import logging
import os
import shutil
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from shardfleet.consumer.io.context import ConsumerContext
from shardfleet.consumer.io.failure_log import FailureLog
from shardfleet.consumer.machine.attempt import Failed, HandedBack, Rejected
from shardfleet.consumer.machine.events import Settled
from shardfleet.consumer.machine.instructions import Settlement
from shardfleet.handler.strays import remove
from shardfleet.handler.wire import CallRequest
from shardfleet.queue.base import Delivery, MissingQueueError, Outgoing, ack, give_back
from shardfleet.queue.ledger.run_ledger import BATCH
from shardfleet.queue.opening import open_broker
from shardfleet.spec.backoff import delays
from shardfleet.spec.errors import BrokerError, LedgerError
from shardfleet.spec.iterables import batched
from shardfleet.spec.status import ENDED

log = logging.getLogger(__name__)
REASON_HEADER = "x-shardfleet-reason"


class Settler:
    def __init__(self, context: ConsumerContext) -> None:
        self._context = context
        self._queues = context.stores.queues
        self._broker = open_broker(context.spec.urls)
        self._failure_log = FailureLog(context.run)

    def take(self, settlements: Sequence[Settlement]) -> None:
        """Deliveries that the ledger never heard of have a lane of their own, so they go back even while it is away."""
        lanes = defaultdict(list)
        for one in settlements:
            lanes["settle" if one.attempt.lease or one.finished else "return"].append(one)
        for lane, share in lanes.items():
            for batch in batched(share, BATCH):
                self._context.do(lane, self.settle, batch)

    def settle(self, settlements: Sequence[Settlement]) -> Settled:
        self._settle_leases(settlements)
        for one in settlements:
            attempt = one.attempt
            if (
                attempt.inputs.copied
                or attempt.inputs.checkpointed
                or (attempt.lease and attempt.lease.tried)
            ):
                discard(None, attempt.folder)
        self._settle_deliveries(settlements)
        return Settled([one.attempt for one in settlements])

    def _settle_leases(self, settlements: Sequence[Settlement]) -> None:
        context = self._context
        if finished := [one.finished for one in settlements if one.finished]:
            self._tell_ledger(
                partial(context.stores.ledger.finish, finished, context.spec.id, context.spec.instance)
            )
        unused = defaultdict(list)  # leases, by token
        for one in settlements:
            if isinstance(one.outcome, Failed | HandedBack) and one.outcome.fault:
                self._record_fault(one, one.outcome)
            elif isinstance(one.outcome, Rejected):
                text = f"Dead-lettered an invalid message ({one.outcome.reason})."
                log.warning("%s", text)
                context.do("look", context.note, "invalid_message", text, "dead_letters")
            elif one.attempt.lease and not one.finished:
                unused[one.attempt.lease.token].append(one.attempt.shard.id)
        for token, shard_ids in unused.items():
            self._tell_ledger(partial(context.ledger.release, shard_ids, token))

    def _settle_deliveries(self, settlements: Sequence[Settlement]) -> None:
        acks = []
        returns = []
        successors: deque[tuple[Outgoing, Delivery | None]] = (
            deque()
        )  # each is acked once its successor is queued
        for one in settlements:
            body, delivery = one.attempt.body, one.attempt.delivery
            if one.dead_letter is not None:
                headers = {REASON_HEADER: one.dead_letter[-8000:]}
                successors.append((Outgoing(self._queues.dead, body, headers=headers), delivery))
            elif delivery is None or not delivery.live:
                continue  # the broker still has a message for it
            elif one.retry_in is not None:
                successors.append((Outgoing(self._queues.after(one.retry_in), body, urgent=True), delivery))
            elif one.give_back:
                returns.append(delivery)
            else:
                acks.append(delivery)
        ack(acks)
        give_back(returns)
        if successors:
            self._context.do("courier", self._pass_on, successors)

    def _tell_ledger(self, script: Callable[[], bool]) -> None:
        if self._context.persist(script):
            self._context.reconcile_due.set()

    def _record_fault(self, one: Settlement, outcome: HandedBack | Failed) -> None:
        context = self._context
        attempt = one.attempt
        shard = attempt.shard
        fault = outcome.fault
        assert fault is not None and attempt.lease is not None

        def write() -> None:
            if fault.cause == "check" and attempt.call and attempt.call.checkpointed:
                context.checkpoints.drop([shard.id])
            if one.failure:
                context.confirm()
                if shard.generation >= context.records.generations().get(shard.id, 0):
                    context.records.write_failure(one.failure)

        context.persist(write)
        release = partial(
            context.ledger.release,
            [shard.id],
            attempt.lease.token,
            history=outcome.history,
            cause=fault.cause,
            failure=one.failure,
            log=f"{fault.log}{fault.error}\n",
        )
        self._tell_ledger(release)
        self._failure_log.note(shard, outcome, is_given_up=one.failure is not None)

    def _pass_on(self, successors: deque[tuple[Outgoing, Delivery | None]]) -> None:
        """This has a lane of its own, so that commits go on while the broker is away."""
        ledger = self._context.stores.ledger
        waits = delays()
        while successors:
            try:
                for confirmed in self._broker.publish([message for message, _ in successors]):
                    deliveries = [successors.popleft()[1] for _ in confirmed]
                    ack(filter(None, deliveries))
            except BrokerError as error:
                with suppress(LedgerError):
                    if isinstance(error, MissingQueueError):
                        if ledger.state() in ENDED:
                            return
                        ledger.request_reconcile()
                if self._context.closing.wait(next(waits)):
                    return

    def close(self) -> None:
        self._broker.close()


def discard(request: CallRequest | None, folder: str | None = None) -> None:
    """Remove a call's scratch folder, its output, and whatever the handler wrote under a longer name."""
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    if request is None:
        return
    shutil.rmtree(request.scratch, ignore_errors=True)
    staging, name = os.path.split(request.output)
    with suppress(OSError):
        for entry in [entry for entry in os.scandir(staging) if entry.name.startswith(name)]:
            remove(entry.path)
