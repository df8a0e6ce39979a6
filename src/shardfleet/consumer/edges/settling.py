"""The end of every attempt. `settle` is the only code that finishes a lease or acks a delivery."""

import logging
import os
import shutil
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from shardfleet.broker import subscription
from shardfleet.broker.client import Broker
from shardfleet.broker.connection import MissingQueueError
from shardfleet.broker.outgoing import Outgoing
from shardfleet.broker.subscription import Delivery
from shardfleet.consumer.attempt import Failed, HandedBack, Rejected
from shardfleet.consumer.edges.wiring import Wiring
from shardfleet.consumer.events import Settled
from shardfleet.consumer.instructions import Settlement
from shardfleet.handler.output import remove
from shardfleet.handler.wire import Task
from shardfleet.ledger.run_ledger import BATCH
from shardfleet.model.backoff import delays
from shardfleet.model.errors import BrokerError, LedgerError
from shardfleet.model.status import ENDED
from shardfleet.model.text import one_line

log = logging.getLogger(__name__)
REASON_HEADER = "x-shardfleet-reason"


class Settler:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._queues = wiring.site.queues
        self._broker = Broker(wiring.spec.urls)

    def take(self, settlements: Sequence[Settlement]) -> None:
        """Deliveries that the ledger never heard of go back even while it is away."""
        lanes = defaultdict(list)
        for one in settlements:
            lanes["settle" if one.attempt.lease or one.finished else "return"].append(one)
        for lane, share in lanes.items():
            for start in range(0, len(share), BATCH):
                self._wiring.do(lane, self.settle, share[start : start + BATCH])

    def settle(self, settlements: Sequence[Settlement]) -> Settled:
        wiring = self._wiring
        if finished := [one.finished for one in settlements if one.finished]:
            self._tell_ledger(
                partial(wiring.site.ledger.finish, finished, wiring.spec.id, wiring.spec.instance)
            )
        unused = defaultdict(list)  # leases, by token
        for one in settlements:
            if isinstance(one.outcome, Failed | HandedBack) and one.outcome.fault:
                self._record_fault(one, one.outcome)
            elif isinstance(one.outcome, Rejected):
                log.warning("%s", text := f"Dead-lettered an invalid message ({one.outcome.reason}).")
                wiring.do("look", wiring.note, "invalid_message", text, "dead_letters")
            elif one.attempt.lease and not one.finished:
                unused[one.attempt.lease.token].append(one.attempt.job.id)
        for token, shards in unused.items():
            self._tell_ledger(partial(wiring.ledger.release, shards, token))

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
            wiring.do("courier", self._pass_on, successors)
        return Settled([one.attempt for one in settlements])

    def _tell_ledger(self, script: Callable[[], bool]) -> None:
        if self._wiring.persist(script):
            self._wiring.reconcile_due.set()

    def _record_fault(self, one: Settlement, outcome: HandedBack | Failed) -> None:
        wiring, attempt, job, fault = self._wiring, one.attempt, one.attempt.job, outcome.fault
        assert fault is not None and attempt.lease is not None

        def write() -> None:
            if fault.cause == "check" and attempt.call and attempt.call.checkpointed:
                wiring.checkpoints.drop([job.id])
            if one.failure:
                wiring.confirm()
                if job.generation >= wiring.records.generations().get(job.id, 0):
                    wiring.records.write_failure(one.failure)

        wiring.persist(write)
        self._tell_ledger(
            partial(
                wiring.ledger.release, [job.id], attempt.lease.token,
                history=outcome.history, cause=fault.cause, failure=one.failure, log=f"{fault.log}{fault.error}\n",
            )
        )  # fmt: skip
        if one.failure:
            log.error("Gave up on %s: %s", one_line(job.id), fault.summary)
        elif isinstance(outcome, Failed):
            charge = f"attempt {outcome.attempts} of {wiring.run.max_attempts}"
            log.warning("%s will be tried again (%s): %s", one_line(job.id), charge, fault.summary)
        elif fault.cause != "recipe":  # which has stopped the run, with its own message
            log.warning("%s will be tried again (not charged): %s", one_line(job.id), fault.summary)

    def _pass_on(self, errands: deque[tuple[Outgoing, Delivery | None]]) -> None:
        """In a lane of its own, so that commits go on while the broker is away."""
        ledger, waits = self._wiring.site.ledger, delays()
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
                if self._wiring.closing.wait(next(waits)):
                    return

    def close(self) -> None:
        self._broker.close()


def discard(task: Task | None, folder: str | None = None) -> None:
    """A call's scratch folder, its output, and whatever the handler wrote under a longer name."""
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    if task is None:
        return
    shutil.rmtree(task.scratch, ignore_errors=True)
    staging, name = os.path.split(task.output)
    with suppress(OSError):
        for entry in [entry for entry in os.scandir(staging) if entry.name.startswith(name)]:
            remove(entry.path)
