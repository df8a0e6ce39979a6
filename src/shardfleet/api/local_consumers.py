"""The consumers that `run` starts on this machine."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from typing_extensions import Self

from shardfleet.api.head_start import HeadStart
from shardfleet.api.wait import STATUS_INTERVAL, OnStatus
from shardfleet.consumer.supervisor import Supervisor
from shardfleet.monitor.monitor import Monitor
from shardfleet.planning.choices import Choices
from shardfleet.planning.identity import new_run_id, own_ledger
from shardfleet.planning.plan import Plan
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.servers.shared.access import ServerAccess
from shardfleet.spec.errors import HostError, LedgerError, ShardfleetError
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.spec.status import ENDED, UNFIT_STATES, ConsumerState, ConsumerStatus, RunState, RunStatus
from shardfleet.views.notifications import tell_if_ended

log = logging.getLogger(__name__)

_TICKS = (0.01, 0.1)  # the shortest and the longest, like the next
_STATUS_INTERVALS = (STATUS_INTERVAL, 1.0)
_TELL_OF_LOADING_AFTER = 3.0
_UNFIT_PATIENCE = 5.0


class LocalConsumers:
    """Leaving it stops them. `ledger` is that of the run which they serve."""

    def __init__(
        self,
        plan: Plan,
        head_start: HeadStart,
        access: ServerAccess,
        server: Ledger,
        echo: Callable[[str], None] | None,
    ) -> None:
        self._plan = plan
        self._allocation = head_start.allocation
        self._standbys = head_start.standbys
        self._access = access
        self._echo = echo
        self._running = ExitStack()
        self._began = time.monotonic()
        self._supervisor: Supervisor | None = None
        if plan.record is None:
            self.ledger = RunLedger(server, access.run_id or new_run_id())
            return
        if not access.moves:
            access.claim()
        self.ledger = own_ledger(plan.records, server)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._running.close()
        finally:
            if error is not None:
                with suppress(ShardfleetError):
                    self.ledger.leave()

    def start_early(self) -> None:
        """Start them before the publish if that is safe, so that the handler loads while RabbitMQ boots.

        For a new run this waits for the load, since a handler that cannot load must leave the output untouched.
        """
        plan = self._plan
        if plan.salvage.going or (plan.record is not None and not self._only_resumes()):
            return
        with suppress(LedgerError):
            self.ledger.arrive()
        first_shards = []
        if plan.run.by_rows and not plan.afresh and not plan.salvage.maps:
            first_shards = plan.first_to_do(self._allocation.consumers)[: plan.choices.limit]
            if plan.choices.head:
                first_shards = [shard for shard in first_shards if shard.id in plan.tasks.released]
        supervisor = self._start(first_shards)
        if plan.record is None:
            self._await_load(supervisor)

    def _only_resumes(self) -> bool:
        """Whether consumers that start before the publish will neither find the run ended, nor take too many shards."""
        plan = self._plan
        if plan.changes_work or plan.is_an_upgrade or plan.choices.is_partial:
            return False
        if plan.records.stop() or plan.records.failure_keys() or plan.records.summary():
            return False
        try:
            return self.ledger.state() not in ENDED
        except LedgerError:
            return False

    def _start(self, first_shards: Sequence[ShardSpec] = ()) -> Supervisor:
        supervisor = Supervisor(
            self._plan.run,
            self._allocation,
            self._access.urls,
            self.ledger,
            self._echo,
            first_shards,
            standbys=self._standbys,
        )
        self._supervisor = self._running.enter_context(supervisor)
        return supervisor

    def _await_load(self, supervisor: Supervisor) -> None:
        tell_at = time.monotonic() + _TELL_OF_LOADING_AFTER
        while True:
            self._access.check()
            supervisor.poll()
            with suppress(LedgerError):
                states = {consumer.state for consumer in self.ledger.consumers()}
                if not states.isdisjoint({ConsumerState.IDLE, *UNFIT_STATES}):
                    return
            if time.monotonic() > tell_at:
                tell_at = math.inf
                log.info("Loading the handler...")
            self._pause()

    def turn_to(self, run_id: str) -> None:
        """Another command may have published the run first, under an id of its own."""
        if run_id != self.ledger.run_id:
            self._running.close()
            self._supervisor = None
            self.ledger = RunLedger(self.ledger.ledger, run_id)

    def work(self, on_status: OnStatus) -> None:
        """Keep them and a monitor running until the run is over."""
        supervisor = self._supervisor or self._start()
        self._running.callback(self._access.stand_down)
        status_due = time.monotonic()
        fitness = FitnessWatch()
        with Monitor(self._access.urls, run_ids=[self.ledger.run_id], on_end=tell_if_ended):
            while not supervisor.poll():
                self._access.check()
                self._pause()
                if time.monotonic() < status_due:
                    continue
                status_due = time.monotonic() + self._by_age(_STATUS_INTERVALS, 1 / 10)
                if status := self._status():
                    on_status(status)
                    if is_over(status, self._plan.choices):
                        return
                    fitness.require_a_fit_consumer(status.consumers)

    def _pause(self) -> None:
        time.sleep(self._by_age(_TICKS, 1 / 100))

    def _by_age(self, bounds: tuple[float, float], share: float) -> float:
        """A short run must be seen to end at once. In a long one, each look takes a core from the model."""
        shortest, longest = bounds
        return min(max((time.monotonic() - self._began) * share, shortest), longest)

    def _status(self) -> RunStatus | None:
        try:
            return self.ledger.status(failures=0, events=1)
        except LedgerError:
            return None


class FitnessWatch:
    """Ends a command whose consumers have all been unfit for a while."""

    def __init__(self) -> None:
        self._fit_at = time.monotonic()

    def require_a_fit_consumer(self, consumers: Sequence[ConsumerStatus]) -> None:
        if not consumers or any(consumer.state not in UNFIT_STATES for consumer in consumers):
            self._fit_at = time.monotonic()
        elif time.monotonic() - self._fit_at > _UNFIT_PATIENCE:
            reasons = sorted({consumer.detail or consumer.state for consumer in consumers})
            raise HostError(
                "No consumer is fit to work:\n  " + "\n  ".join(reasons),
                "Mend the machine. Then lift any quarantine, and run again:\n  shardfleet resume RUN",
            )


def is_over(status: RunStatus, choices: Choices) -> bool:
    """Whether the run has ended, or has done all that this command's limit lets through."""
    return status.ended or (choices.is_partial and status.state == RunState.PARTIAL)
