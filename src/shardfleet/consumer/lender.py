"""Lending this host to several runs at once: it gathers the facts for `lending`, and carries out what that decides."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from statistics import median

from typing_extensions import Self

from shardfleet.consumer.allocation import ConsumerAllocation
from shardfleet.consumer.lending import Demand, Doing, Loan, aged, lend
from shardfleet.consumer.starter import Standbys
from shardfleet.consumer.supervisor import Supervisor, retire_dead_consumers
from shardfleet.host.machine import host_name
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import LedgerError
from shardfleet.spec.run import Run
from shardfleet.spec.status import UNFIT_STATES, ConsumerState, RunState, RunStatus
from shardfleet.spec.steps import naming_the_step
from shardfleet.text.display import one_line

_NOTE_EVERY = 1.0  # seconds
_NOTES_LIFE = 5.0
_HANDOVER = 0.5  # beside the load: one consumer leaves, and the next joins
_WORKING = (RunState.RUNNING, RunState.PARTIAL)


@dataclass
class Borrower:
    """A run that this host can serve."""

    run: Run
    ledger: RunLedger
    allocation: ConsumerAllocation  # as it would be if the run had the host to itself
    needs_model: bool = True  # as in its demand
    load_seconds: float | None = None

    @property
    def is_on_the_cores(self) -> bool:
        return not self.allocation.gpus_each


@dataclass
class _Seat:
    """The consumers of one loan, or all of a run that is on the cores."""

    borrower: Borrower
    loan: Loan
    supervisor: Supervisor
    closing: ExitStack = field(default_factory=ExitStack)
    is_leaving: bool = False


class Lender:
    """Enter it, call `poll` often, and leave it to stop whatever still runs."""

    def __init__(
        self, borrowers: Sequence[Borrower], urls: ServerUrls, echo: Callable[[str], None] | None = None
    ) -> None:
        self._borrowers = {borrower.ledger.run_id: borrower for borrower in borrowers}
        self._urls = urls
        self._echo = echo
        self._name = f"{host_name()}/{os.getpid()}/{os.urandom(2).hex()}"  # containers share names and pids
        self._on_cards = [borrower for borrower in borrowers if not borrower.is_on_the_cores]
        self._standbys = _standbys_for(self._on_cards, pipes_stderr=bool(echo))
        self._seats: list[_Seat] = []
        self._looked_at = time.monotonic()
        self._noted_at = 0.0

    def __enter__(self) -> Self:
        with suppress(LedgerError):
            for borrower in self._borrowers.values():
                retire_dead_consumers(borrower.run, borrower.ledger)
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as closing:
            if self._standbys:
                closing.callback(self._standbys.close)
            for seat in self._seats:
                closing.push(seat.closing)
                seat.supervisor.terminate()
            self._seats = []
        with suppress(LedgerError):
            self._note_loans()

    def poll(self, statuses: Mapping[str, RunStatus]) -> None:
        """`statuses` are by run id. While any is missing, the loans stay as they are."""
        self.tend_seats()
        if not self._borrowers.keys() <= statuses.keys():
            return
        self._observe(statuses)
        self._serve_on_the_cores(statuses)
        with suppress(LedgerError):
            if lend(self._demands(statuses), self._loans()) != self._loans():
                self._move_cards()
            self._keep_standbys(statuses)
            if time.monotonic() - self._noted_at > _NOTE_EVERY:
                self._note_loans()

    # Seats

    def tend_seats(self) -> None:
        """Hand on each card whose last consumer has left. It asks the servers next to nothing."""
        for seat in list(self._seats):
            with naming_the_step(seat.borrower.run.step):
                has_ended = seat.supervisor.poll()
            if has_ended:
                self._dismiss(seat)
            if seat.is_leaving and not seat.supervisor.consumer_ids:
                self._seats.remove(seat)
                seat.closing.close()
        in_use = {card for seat in self._seats if seat.is_leaving for card in seat.loan.cards}
        for seat in self._seats:
            if seat.supervisor.is_held and not seat.is_leaving and in_use.isdisjoint(seat.loan.cards):
                seat.supervisor.release()

    def _open_seat(self, borrower: Borrower, loan: Loan) -> None:
        allocation = borrower.allocation.on(loan.cards) if loan.cards else borrower.allocation
        standbys = self._standbys if loan.cards else None
        supervisor = Supervisor(
            borrower.run, allocation, self._urls, borrower.ledger, self._echo, is_held=True, standbys=standbys
        )
        seat = _Seat(borrower, loan, supervisor)
        seat.closing.enter_context(supervisor)
        self._seats.append(seat)

    def _dismiss(self, seat: _Seat) -> None:
        if not seat.is_leaving:
            seat.is_leaving = True
            seat.supervisor.drain()

    def _staying(self) -> Iterator[_Seat]:
        return (seat for seat in self._seats if not seat.is_leaving)

    def _observe(self, statuses: Mapping[str, RunStatus]) -> None:
        now = time.monotonic()
        for seat in self._staying():
            doing = _doing(seat.supervisor.consumer_ids, statuses[seat.loan.run])
            seat.loan = seat.loan._replace(doing=doing)
        for run_id, borrower in self._borrowers.items():
            if loads := [
                one.load_seconds for one in statuses[run_id].consumers if one.load_seconds is not None
            ]:
                borrower.load_seconds = median(loads) + _HANDOVER
        on_cards = [seat for seat in self._staying() if seat.loan.cards]
        loans = aged(self._loans(), self._demands(statuses), now - self._looked_at)
        for seat, loan in zip(on_cards, loans, strict=True):
            seat.loan = loan
        self._looked_at = now

    # The cores

    def _serve_on_the_cores(self, statuses: Mapping[str, RunStatus]) -> None:
        """Such a run has its consumers from when it may have work until it ends."""
        served = {seat.loan.run for seat in self._seats}
        for run_id, borrower in self._borrowers.items():
            if borrower.is_on_the_cores and run_id not in served:
                demand = self._demand_of(borrower, statuses[run_id])
                if demand.waiting or (demand.to_come and demand.needs_model):
                    self._open_seat(borrower, Loan(run_id, ()))

    # The cards

    def _loans(self) -> list[Loan]:
        return [seat.loan for seat in self._staying() if seat.loan.cards]

    def _demands(self, statuses: Mapping[str, RunStatus]) -> list[Demand]:
        return [self._demand_of(borrower, statuses[borrower.ledger.run_id]) for borrower in self._on_cards]

    def _demand_of(self, borrower: Borrower, status: RunStatus) -> Demand:
        is_working = status.state in _WORKING
        return Demand(
            run=borrower.ledger.run_id,
            cards=borrower.allocation.gpus,
            waiting=status.shards.queued if is_working else 0,
            to_come=max(status.shards.held, 1) if is_working and status.is_list_open else 0,
            shard_seconds=status.seconds_a_shard,
            load_seconds=borrower.load_seconds,
            cards_each=borrower.allocation.gpus_each,
            most_seats=borrower.allocation.seats,
            seats_elsewhere=sum(seats for host, seats in status.lent.items() if host != self._name),
            needs_model=borrower.needs_model,
        )

    def _move_cards(self) -> None:
        """Hosts take turns, and each looks again first. Otherwise all would answer the same need."""
        ledgers = [borrower.ledger for borrower in self._on_cards]
        name = min(ledger.run_id for ledger in ledgers)  # which hosts that serve the same runs agree on
        with ledgers[0].ledger.lock(f"lock:lend:{name}") as token:
            statuses = (
                {ledger.run_id: ledger.status(failures=0, events=1) for ledger in ledgers} if token else {}
            )
            known = {run_id: status for run_id, status in statuses.items() if status}
            if len(known) < len(ledgers):
                return
            before = self._loans()
            wanted = lend(self._demands(known), before)
            for seat in list(self._staying()):
                if seat.loan.cards and seat.loan not in wanted:
                    self._dismiss(seat)
            for loan in wanted:
                if loan not in before:
                    self._open_seat(self._borrowers[loan.run], loan)
            self._note_loans()
        self.tend_seats()

    def _keep_standbys(self, statuses: Mapping[str, RunStatus]) -> None:
        """One for each card that may have to move. Their imports must not slow the load of a card that has moved."""
        loans = self._loans()
        with_work = [demand for demand in self._demands(statuses) if demand.waiting or demand.to_come]
        has_begun = any(borrower.load_seconds for borrower in self._on_cards)
        is_moving = has_begun and any(loan.doing is Doing.LOADING for loan in loans)
        if self._standbys and len(with_work) > 1 and not is_moving:
            self._standbys.fill(sum(loan.run != with_work[-1].run for loan in loans))

    def _note_loans(self) -> None:
        self._noted_at = time.monotonic()
        fit = [seat.loan.run for seat in self._staying() if seat.loan.doing is not Doing.UNFIT]
        for run_id, borrower in self._borrowers.items():
            allocation = borrower.allocation
            most = allocation.consumers if borrower.is_on_the_cores else allocation.seats
            borrower.ledger.note_lent(self._name, fit.count(run_id), most, _NOTES_LIFE)


def _doing(consumer_ids: set[str], status: RunStatus) -> Doing:
    states = [consumer.state for consumer in status.consumers if consumer.id in consumer_ids]
    if not consumer_ids.isdisjoint(status.lease_holders):
        return Doing.WORK
    if states and all(state in UNFIT_STATES for state in states):
        return Doing.UNFIT
    if not states or ConsumerState.LOADING in states or ConsumerState.WAITING in states:
        return Doing.LOADING
    return Doing.NOTHING


def _standbys_for(borrowers: Sequence[Borrower], *, pipes_stderr: bool) -> Standbys | None:
    if not borrowers:
        return None
    allocation = borrowers[0].allocation
    one_seat = allocation.on(allocation.gpus[: allocation.gpus_each])
    for_rows = all(borrower.run.by_rows for borrower in borrowers)
    title = one_line(borrowers[0].run.outer_location)
    return Standbys(title, one_seat.on_the_host, for_rows=for_rows, pipes_stderr=pipes_stderr)
