"""The end of every attempt. `settle` is the only code that finishes a lease or acks a delivery."""

import logging
import os
import shutil
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from shardfleet.consumer.io.context import ConsumerContext
from shardfleet.consumer.machine.attempt import Failed, HandedBack, Rejected
from shardfleet.consumer.machine.events import Settled
from shardfleet.consumer.machine.instructions import Settlement
from shardfleet.handler.strays import remove
from shardfleet.handler.wire import CallRequest
from shardfleet.queue.broker import subscription
from shardfleet.queue.broker.client import Broker
from shardfleet.queue.broker.connection import MissingQueueError
from shardfleet.queue.broker.outgoing import Outgoing
from shardfleet.queue.broker.subscription import Delivery
from shardfleet.queue.ledger.run_ledger import BATCH
from shardfleet.spec.backoff import delays
from shardfleet.spec.errors import BrokerError, LedgerError
from shardfleet.spec.status import ENDED
from shardfleet.text.display import one_line

log = logging.getLogger(__name__)
REASON_HEADER = "x-shardfleet-reason"


class Settler:
    def __init__(self, context: ConsumerContext) -> None:
        self._context = context
        self._queues = context.stores.queues
        self._broker = Broker(context.spec.urls)

    def take(self, settlements: Sequence[Settlement]) -> None:
        """Deliveries that the ledger never heard of go back even while it is away."""
        lanes = defaultdict(list)
        for one in settlements:
            lanes["settle" if one.attempt.lease or one.finished else "return"].append(one)
        for lane, share in lanes.items():
            for start in range(0, len(share), BATCH):
                self._context.do(lane, self.settle, share[start : start + BATCH])

    def settle(self, settlements: Sequence[Settlement]) -> Settled:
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
                log.warning("%s", text := f"Dead-lettered an invalid message ({one.outcome.reason}).")
                context.do("look", context.note, "invalid_message", text, "dead_letters")
            elif one.attempt.lease and not one.finished:
                unused[one.attempt.lease.token].append(one.attempt.shard.id)
        for token, shards in unused.items():
            self._tell_ledger(partial(context.ledger.release, shards, token))

        acks, returns = [], []
        successors: deque[tuple[Outgoing, Delivery | None]] = deque()
        for attempt, _, _, _, retry_in, dead_letter, give_back in settlements:
            if (
                attempt.inputs.copied
                or attempt.inputs.checkpointed
                or (attempt.lease and attempt.lease.tried)
            ):
                discard(None, attempt.folder)
            if dead_letter is not None:
                headers = {REASON_HEADER: dead_letter[-8000:]}
                successors.append(
                    (Outgoing(self._queues.dead, attempt.body, headers=headers), attempt.delivery)
                )
            elif attempt.delivery is None or not attempt.delivery.live:
                continue  # the broker still has a message for it
            elif retry_in is not None:
                successors.append(
                    (Outgoing(self._queues.after(retry_in), attempt.body, urgent=True), attempt.delivery)
                )
            elif give_back:
                returns.append(attempt.delivery)
            else:
                acks.append(attempt.delivery)
        subscription.ack(acks)
        subscription.give_back(returns)
        if successors:
            context.do("courier", self._pass_on, successors)
        return Settled([one.attempt for one in settlements])

    def _tell_ledger(self, script: Callable[[], bool]) -> None:
        if self._context.persist(script):
            self._context.reconcile_due.set()

    def _record_fault(self, one: Settlement, outcome: HandedBack | Failed) -> None:
        context, attempt, shard, fault = self._context, one.attempt, one.attempt.shard, outcome.fault
        assert fault is not None and attempt.lease is not None

        def write() -> None:
            if fault.cause == "check" and attempt.call and attempt.call.checkpointed:
                context.checkpoints.drop([shard.id])
            if one.failure:
                context.confirm()
                if shard.generation >= context.records.generations().get(shard.id, 0):
                    context.records.write_failure(one.failure)

        context.persist(write)
        self._tell_ledger(
            partial(
                context.ledger.release, [shard.id], attempt.lease.token,
                history=outcome.history, cause=fault.cause, failure=one.failure, log=f"{fault.log}{fault.error}\n",
            )
        )  # fmt: skip
        if one.failure:
            log.error("Gave up on %s: %s", one_line(shard.id), fault.summary)
        elif isinstance(outcome, Failed):
            charge = f"attempt {outcome.attempts} of {context.run.max_attempts}"
            log.warning("%s will be tried again (%s): %s", one_line(shard.id), charge, fault.summary)
        elif fault.cause != "recipe":  # which has stopped the run, with its own message
            log.warning("%s will be tried again (not charged): %s", one_line(shard.id), fault.summary)

    def _pass_on(self, errands: deque[tuple[Outgoing, Delivery | None]]) -> None:
        """In a lane of its own, so that commits go on while the broker is away."""
        ledger, waits = self._context.stores.ledger, delays()
        while errands:
            try:
                for confirmed in self._broker.publish([successor for successor, _ in errands]):
                    subscription.ack(filter(None, [errands.popleft()[1] for _ in confirmed]))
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
    """A call's scratch folder, its output, and whatever the handler wrote under a longer name."""
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    if request is None:
        return
    shutil.rmtree(request.scratch, ignore_errors=True)
    staging, name = os.path.split(request.output)
    with suppress(OSError):
        for entry in [entry for entry in os.scandir(staging) if entry.name.startswith(name)]:
            remove(entry.path)
