"""Lending this host to several runs at once: it gathers the facts for `lending`, and carries out what that decides."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from statistics import median

from typing_extensions import Self

from shardfleet.consumer.allocation import ConsumerAllocation
from shardfleet.consumer.lending import Demand, Doing, Loan, aged, lend
from shardfleet.consumer.starter import Standbys
from shardfleet.consumer.supervisor import Supervisor, retire_dead_consumers
from shardfleet.host.machine import host_name
from shardfleet.output.previous import PreviousOutputs
from shardfleet.output.records import records_of
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import LedgerError, ShardfleetError, UnreachableError
from shardfleet.spec.run import Run
from shardfleet.spec.status import UNFIT_STATES, ConsumerState, RunState, RunStatus
from shardfleet.spec.steps import naming_the_step

_TICK = 0.05  # seconds
_SHARE_FOR_LOOKING = 0.05  # of a core. A look at the ledger costs more, the more consumers there are
_NOTE_EVERY = 1.0
NOTES_LIFE = 5.0
_HANDOVER = 0.5  # beside the load: one consumer leaves, and the next joins


@dataclass(eq=False)
class Borrower:
    """A run that this host can serve."""

    run: Run
    ledger: RunLedger
    allocation: ConsumerAllocation  # as it would be if the run had the host to itself
    needs_model: bool = True  # as in its demand
    environment: str | None = None
    priority: int = 0
    load_seconds: float | None = None
    error: ShardfleetError | None = (
        None  # that ended one of its seats. It gets no new one until this is cleared
    )
    since: float = field(default_factory=time.monotonic)

    @property
    def group(self) -> str:
        return self.run.outer_location


def borrower_for(
    run: Run, ledger: RunLedger, allocation: ConsumerAllocation, environment: str | None = None
) -> Borrower:
    has_old_results = PreviousOutputs(records_of(run)).exist()
    return Borrower(run, ledger, allocation, needs_model=not has_old_results, environment=environment)


@dataclass
class _Seat:
    """The consumers of one loan, or all of a run that needs none."""

    borrower: Borrower
    loan: Loan
    supervisor: Supervisor
    closing: ExitStack = field(default_factory=ExitStack)
    is_leaving: bool = False
    able_at: float = field(default_factory=time.monotonic)  # when its consumers were last not held up


class Lender:
    """Enter it, `add` the runs, call `await_next_look` and `poll` in turn, and leave it to stop whatever still runs.

    Hosts that serve the same runs give the same `turns`, a name under which they take turns to move cards.
    """

    def __init__(
        self,
        urls: ServerUrls,
        turns: str,
        standbys: Standbys | None,
        echo: Callable[[str], None] | None = None,
    ) -> None:
        self.name = f"{host_name()}/{os.getpid()}/{os.urandom(2).hex()}"  # containers share names and pids
        self.withheld: Set[str] = frozenset()  # cards that are another lender's
        self._borrowers: dict[str, Borrower] = {}
        self._urls = urls
        self._turns = turns
        self._standbys = standbys
        self._echo = echo
        self._seats: list[_Seat] = []
        self._looked_at = time.monotonic()
        self._noted_at = 0.0
        self._look_began = (0.0, time.thread_time())

    def __enter__(self) -> Self:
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

    def add(self, borrower: Borrower) -> None:
        """It takes the place of any other borrower for the same run."""
        earlier = self._borrowers.get(borrower.ledger.run_id)
        if earlier is borrower:
            return
        if earlier:
            self.remove(earlier)
        self._borrowers[borrower.ledger.run_id] = borrower
        with suppress(UnreachableError):
            retire_dead_consumers(borrower.run, borrower.ledger)

    def remove(self, borrower: Borrower) -> None:
        """Its consumers get their grace period. `serves` tells when they have gone."""
        if borrower not in self._borrowers.values():
            return
        del self._borrowers[borrower.ledger.run_id]
        for seat in self._seats:
            if seat.borrower is borrower:
                self._dismiss(seat)
                seat.supervisor.terminate()
        with suppress(LedgerError):
            borrower.ledger.note_lent(self.name, 0, 0, life=0)

    def serves(self, borrower: Borrower) -> bool:
        return any(seat.borrower is borrower for seat in self._seats)

    def await_next_look(self) -> None:
        """Tend the seats until it is time to fetch the statuses again."""
        began, spent_before = self._look_began
        interval = (time.thread_time() - spent_before) / _SHARE_FOR_LOOKING
        while time.monotonic() < began + min(max(_TICK, interval), 1):
            time.sleep(_TICK / 2)
            self._tend_seats()
        self._look_began = (time.monotonic(), time.thread_time())

    def poll(self, statuses: Mapping[str, RunStatus]) -> None:
        """`statuses` are by run id. While any is missing, the loans stay as they are."""
        self._tend_seats()
        if not self._borrowers.keys() <= statuses.keys():
            return
        self._end_useless_seats(statuses)
        self._observe(statuses)
        self._serve_without_loans(statuses)
        with suppress(LedgerError):
            if lend(self._demands(statuses), self._loans()) != self._loans():
                self._move_cards()
            self._keep_standbys(statuses)
            if time.monotonic() - self._noted_at > _NOTE_EVERY:
                self._note_loans()

    # Seats

    def _tend_seats(self) -> None:
        """Hand on each card whose last consumer has left. It asks the servers next to nothing."""
        for seat in list(self._seats):
            with self._ending_on_an_error(seat):
                if seat.supervisor.poll():
                    self._dismiss(seat)
            if seat.is_leaving and not seat.supervisor.consumer_ids:
                self._seats.remove(seat)
                seat.closing.close()
        in_use = {card for seat in self._seats if seat.is_leaving for card in seat.loan.cards}
        for seat in self._seats:
            if seat.supervisor.is_held and not seat.is_leaving and in_use.isdisjoint(seat.loan.cards):
                seat.supervisor.release()

    @contextmanager
    def _ending_on_an_error(self, seat: _Seat) -> Iterator[None]:
        try:
            with naming_the_step(seat.borrower.run.step):
                yield
        except ShardfleetError as error:
            seat.borrower.error = error
            self._dismiss(seat)

    def _open_seat(self, borrower: Borrower, loan: Loan) -> None:
        supervisor = Supervisor(
            borrower.run,
            borrower.allocation.on(loan.cards) if loan.cards else borrower.allocation,
            self._urls,
            borrower.ledger,
            self._echo,
            is_held=True,
            standbys=self._standbys if loan.cards else None,
            environment=borrower.environment,
        )
        seat = _Seat(borrower, loan, supervisor)
        self._seats.append(seat)
        with self._ending_on_an_error(seat):
            seat.closing.enter_context(supervisor)

    def _dismiss(self, seat: _Seat, *, at_a_checkpoint: bool = False) -> None:
        if not seat.is_leaving or at_a_checkpoint:
            seat.is_leaving = True
            seat.supervisor.drain(at_a_checkpoint=at_a_checkpoint)

    def _staying(self) -> list[_Seat]:
        return [seat for seat in self._seats if not seat.is_leaving]

    def _end_useless_seats(self, statuses: Mapping[str, RunStatus]) -> None:
        """A model leaves its card when its run stops, and when it cannot work while another group could."""
        now = time.monotonic()
        with_work = {demand.group for demand in self._demands(statuses) if demand.waiting}
        for seat in self._staying():
            status = statuses[seat.loan.run]
            obstacle = _obstacle_of(seat.supervisor.consumer_ids, status)
            if obstacle is None:
                seat.able_at = now
            if status.state != RunState.RUNNING:
                self._dismiss(seat)
            elif not self.withheld.isdisjoint(seat.loan.cards):
                self._dismiss(seat, at_a_checkpoint=True)
            elif now - seat.able_at > seat.borrower.run.stale_after and with_work - {seat.borrower.group}:
                seat.borrower.error = UnreachableError(obstacle or "")
                self._dismiss(seat)

    def _observe(self, statuses: Mapping[str, RunStatus]) -> None:
        now = time.monotonic()
        for seat in self._staying():
            doing = _doing(seat.supervisor.consumer_ids, statuses[seat.loan.run])
            seat.loan = seat.loan._replace(doing=doing)
        for run_id, borrower in self._borrowers.items():
            loads = [one.load_seconds for one in statuses[run_id].consumers if one.load_seconds is not None]
            if loads:
                borrower.load_seconds = median(loads) + _HANDOVER
        on_cards = [seat for seat in self._staying() if seat.loan.cards]
        loans = aged(self._loans(), self._demands(statuses), now - self._looked_at)
        for seat, loan in zip(on_cards, loans, strict=True):
            seat.loan = loan
        self._looked_at = now

    def _serve_without_loans(self, statuses: Mapping[str, RunStatus]) -> None:
        """Outside a pool, a run on the cores has its consumers from when it may have work until it ends."""
        served = {seat.loan.run for seat in self._seats}
        for run_id, borrower in self._borrowers.items():
            if not borrower.allocation.places and run_id not in served and not borrower.error:
                demand = self._demand_of(borrower, statuses[run_id])
                if demand.waiting or (demand.to_come and demand.needs_model):
                    self._open_seat(borrower, Loan(run_id, ()))

    # Loans

    def _takers(self) -> list[Borrower]:
        return [borrower for borrower in self._borrowers.values() if borrower.allocation.places]

    def _loans(self) -> list[Loan]:
        return [seat.loan for seat in self._staying() if seat.loan.cards]

    def _demands(self, statuses: Mapping[str, RunStatus]) -> list[Demand]:
        """In the order of their publishes. A pipeline's steps have one, and stay as they were added."""

        def published_at(borrower: Borrower) -> float:
            ticket = statuses[borrower.ledger.run_id].ticket
            return ticket.published_at if ticket else 0

        in_order = sorted(self._takers(), key=published_at)
        return [self._demand_of(borrower, statuses[borrower.ledger.run_id]) for borrower in in_order]

    def _demand_of(self, borrower: Borrower, status: RunStatus) -> Demand:
        is_working = status.state == RunState.RUNNING
        allocation = borrower.allocation
        return Demand(
            run=borrower.ledger.run_id,
            cards=[place for place in allocation.places if place not in self.withheld],
            waiting=status.shards.queued if is_working else 0,
            to_come=max(status.shards.held, 1) if is_working and status.is_list_open else 0,
            shard_seconds=status.seconds_a_shard,
            load_seconds=borrower.load_seconds,
            cards_each=allocation.places_each,
            most_seats=0 if borrower.error else allocation.seats,
            seats_elsewhere=sum(seats for host, seats in status.lent.items() if host != self.name),
            needs_model=borrower.needs_model,
            running=status.shards.running,
            group=borrower.group,
            priority=borrower.priority,
            seconds_here=time.monotonic() - borrower.since,
        )

    def _move_cards(self) -> None:
        """Hosts take turns, and each looks again first. Otherwise all would answer the same need."""
        ledgers = [borrower.ledger for borrower in self._takers()]
        with ledgers[0].ledger.lock(f"lock:lend:{self._turns}") as token:
            statuses = (
                {ledger.run_id: ledger.status(failures=0, events=1) for ledger in ledgers} if token else {}
            )
            known = {run_id: status for run_id, status in statuses.items() if status}
            if len(known) < len(ledgers):
                return
            before = self._loans()
            for loan in lend(self._demands(known), before):
                if loan not in before:
                    self._hand_over(loan)
            self._note_loans()
        self._tend_seats()

    def _hand_over(self, loan: Loan) -> None:
        """Within a group a shard is left to end, since that group would only have to take it up again."""
        taker = self._borrowers[loan.run]
        for seat in self._seats:
            if not set(seat.loan.cards).isdisjoint(loan.cards):
                self._dismiss(seat, at_a_checkpoint=seat.borrower.group != taker.group)
        self._open_seat(taker, loan)

    def _keep_standbys(self, statuses: Mapping[str, RunStatus]) -> None:
        """One for each card that may have to move. Their imports must not slow the load of a card that has moved."""
        loans = self._loans()
        takers = self._takers()
        with_work = [
            demand
            for demand in self._demands(statuses)
            if (demand.waiting or demand.to_come) and not self._borrowers[demand.run].environment
        ]
        has_begun = any(borrower.load_seconds for borrower in takers)
        is_moving = has_begun and any(loan.doing is Doing.LOADING for loan in loans)
        if self._standbys and len(with_work) > 1 and not is_moving:
            count = sum(loan.run != with_work[-1].run for loan in loans)
            self._standbys.fill(count, for_rows=all(borrower.run.by_rows for borrower in takers))

    def _note_loans(self) -> None:
        self._noted_at = time.monotonic()
        fit = [seat.loan.run for seat in self._staying() if seat.loan.doing is not Doing.UNFIT]
        for run_id, borrower in self._borrowers.items():
            allocation = borrower.allocation
            most = allocation.seats if allocation.places else allocation.consumers
            borrower.ledger.note_lent(self.name, fit.count(run_id), most, NOTES_LIFE)


def _obstacle_of(consumer_ids: set[str], status: RunStatus) -> str | None:
    """What a seat's consumers wait for, if they all wait and have nothing in hand."""
    own = [consumer for consumer in status.consumers if consumer.id in consumer_ids]
    are_all_waiting = all(consumer.state == ConsumerState.WAITING for consumer in own)
    return (
        own[0].detail if own and are_all_waiting and consumer_ids.isdisjoint(status.lease_holders) else None
    )


def _doing(consumer_ids: set[str], status: RunStatus) -> Doing:
    states = [consumer.state for consumer in status.consumers if consumer.id in consumer_ids]
    if not consumer_ids.isdisjoint(status.lease_holders):
        return Doing.WORK
    if states and all(state in UNFIT_STATES for state in states):
        return Doing.UNFIT
    if not states or ConsumerState.LOADING in states or ConsumerState.WAITING in states:
        return Doing.LOADING
    return Doing.NOTHING
