"""Working on a pipeline's steps from this machine, for `run` and `consume` alike."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from shardfleet.api.local_consumers import FitnessWatch
from shardfleet.api.wait import STATUS_INTERVAL, OnStatus
from shardfleet.consumer.allocation import ConsumerAllocation
from shardfleet.consumer.lender import Lender, borrower_for
from shardfleet.consumer.starter import Standbys
from shardfleet.monitor.monitor import Monitor
from shardfleet.output.pipeline import conclude, has_success
from shardfleet.output.records import records_of
from shardfleet.planning.identity import own_ledger
from shardfleet.planning.run_upkeep import RunUpkeep
from shardfleet.queue.ledger.client import Ledger
from shardfleet.servers.shared.access import ServerAccess
from shardfleet.spec.errors import HostError, LedgerError, UnreachableError
from shardfleet.spec.run import Run
from shardfleet.spec.status import ConsumerStatus, RunState, RunStatus
from shardfleet.spec.steps import naming_the_step
from shardfleet.text.display import one_line
from shardfleet.views.notifications import tell_if_ended
from shardfleet.views.pipeline import as_one_status

log = logging.getLogger(__name__)


def allocations_for(
    steps: Sequence[Run], gpus: str | None, *, is_alone: bool
) -> dict[str, ConsumerAllocation]:
    """By output. Unless this host `is_alone`, it leaves to others the steps that it cannot serve."""
    found = {}
    refusals = []
    for step in steps:
        try:
            with naming_the_step(step.step):
                found[step.output_location] = ConsumerAllocation.for_run(step, gpus)
        except HostError as error:
            refusals.append(error)
    if refusals and (is_alone or not found):
        raise refusals[0]
    for refusal in refusals:
        log.warning("%s Leaving that step to other hosts.", refusal.cause)
    return found


class StepWork:
    """`run` is a pipeline whose steps are published, or one such step."""

    def __init__(
        self,
        run: Run,
        allocations: dict[str, ConsumerAllocation],
        access: ServerAccess,
        server: Ledger,
        *,
        source_goes_on: bool,
        echo: Callable[[str], None] | None = None,
    ) -> None:
        self._run = run
        self._steps = run.served_runs
        self._access = access
        self._echo = echo
        self._ledgers = [own_ledger(records_of(step), server) for step in self._steps]
        self._upkeep = RunUpkeep(self._steps, self._ledgers, access.urls, source_goes_on=source_goes_on)
        self._borrowers = [
            borrower_for(step, ledger, allocations[step.output_location])
            for step, ledger in zip(self._steps, self._ledgers, strict=True)
            if step.output_location in allocations
        ]
        self._reached_at = time.monotonic()
        self._told_of: set[str] = set()

    def work(self, on_status: OnStatus, *, is_in_charge: bool) -> RunState:
        """Returns once every step has ended. `run` `is_in_charge`: it monitors, and ends with a --limit too."""
        try:
            with ExitStack() as stack:
                stack.enter_context(self._upkeep)
                lender = stack.enter_context(self._lender())
                stack.callback(self._access.stand_down)
                if is_in_charge:
                    run_ids = [ledger.run_id for ledger in self._ledgers]
                    stack.enter_context(Monitor(self._access.urls, run_ids=run_ids, on_end=tell_if_ended))
                state = self._until_over(lender, on_status, is_in_charge)
        except BaseException:
            for ledger in self._ledgers if is_in_charge else ():
                with suppress(UnreachableError):
                    ledger.leave()
            raise
        conclude(records_of(self._run.outer_location))
        tell_if_ended(self._ledgers[-1])
        return state

    def _lender(self) -> Lender:
        on_cards = [borrower.allocation for borrower in self._borrowers if borrower.allocation.places]
        standbys = None
        if on_cards:
            one_seat = on_cards[0].on(on_cards[0].places[: on_cards[0].places_each])
            title = one_line(self._run.outer_location)
            standbys = Standbys(title, one_seat.on_the_host, pipes_stderr=bool(self._echo))
        lender = Lender(self._access.urls, self._ledgers[0].run_id, standbys, self._echo)
        for borrower in self._borrowers:
            lender.add(borrower)
        return lender

    def _until_over(self, lender: Lender, on_status: OnStatus, is_in_charge: bool) -> RunState:
        fitness = FitnessWatch()
        status_due = 0.0
        while True:
            lender.await_next_look()
            statuses = self._look()
            if self._has_success_unseen(statuses):
                return RunState.COMPLETE
            self._access.check()
            lender.poll({status.run_id or "": status for status in statuses})
            self._raise_any_error()
            if len(statuses) < len(self._steps):
                continue
            whole = as_one_status(self._run, statuses)
            if self._is_over(statuses, is_in_charge):
                return whole.state
            if time.monotonic() >= status_due:
                status_due = time.monotonic() + STATUS_INTERVAL
                on_status(whole)
                self._tell_of_stops(statuses)
            if is_in_charge:
                fitness.require_a_fit_consumer(_on_cards(whole.consumers) or whole.consumers)

    def _raise_any_error(self) -> None:
        for error in (self._upkeep.error, *(borrower.error for borrower in self._borrowers)):
            if error:
                raise error

    def _look(self) -> list[RunStatus]:
        """The statuses of the steps that the ledger knows."""
        try:
            found = [ledger.status(failures=0, events=1) for ledger in self._ledgers]
        except LedgerError:
            if time.monotonic() - self._reached_at > self._steps[0].outage_patience:
                raise
            return []
        self._reached_at = time.monotonic()
        return [status for status in found if status]

    def _has_success_unseen(self, statuses: Sequence[RunStatus]) -> bool:
        """Shared servers go with the run's end, perhaps before this host has heard of it."""
        with suppress(UnreachableError):
            return not statuses and has_success(records_of(self._run))
        return False

    def _is_over(self, statuses: Sequence[RunStatus], is_in_charge: bool) -> bool:
        """A step that has ended opens again if its source has changed since, so that must be ruled out."""

        def have_all_ended(found: Sequence[RunStatus]) -> bool:
            ended = [one for one in found if one.ended or (is_in_charge and one.state == RunState.PARTIAL)]
            return len(ended) == len(self._steps)

        with suppress(LedgerError):
            if have_all_ended(statuses) and not self._upkeep.is_behind():
                return have_all_ended(self._look())
        return False

    def _tell_of_stops(self, statuses: Sequence[RunStatus]) -> None:
        """The steps before it go on, so it would be long before the summary said so."""
        for status in statuses:
            has_stopped = status.state in (RunState.BLOCKED, RunState.FAILED) and status.is_list_open
            if has_stopped and status.reason and status.name not in self._told_of:
                self._told_of.add(status.name)
                log.warning(
                    "%s is %s: %s", one_line(status.name), status.state, status.reason.splitlines()[0]
                )


def _on_cards(consumers: Sequence[ConsumerStatus]) -> list[ConsumerStatus]:
    """Those on the cores cannot stand in for them."""
    return [consumer for consumer in consumers if consumer.gpus]
