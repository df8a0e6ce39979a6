"""One ticket on one host: when its runs borrow cards, when they are tried again, and when they are blocked."""

import logging
import math
import threading
import time
from collections.abc import Iterable, Mapping

from shardfleet.consumer.lender import NOTES_LIFE, Borrower, Lender
from shardfleet.output.records import records_of
from shardfleet.planning.reconcile import reconcile
from shardfleet.planning.stores import RunStores
from shardfleet.pool import tickets
from shardfleet.pool.uv import DependencyError
from shardfleet.pool.visit import HostMeans, Visit
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.opening import open_broker
from shardfleet.spec import backoff
from shardfleet.spec.errors import HostError, ShardfleetError, UsageError
from shardfleet.spec.pool import Hindrance, Ticket, Wait
from shardfleet.spec.status import RunState, RunStatus
from shardfleet.text.display import one_line
from shardfleet.text.units import plural

log = logging.getLogger(__name__)

_FORGOTTEN_AFTER = 30.0  # seconds for which Redis may not know a run
_NOTE_EVERY = 1.0


def has_nowhere_to_work(status: RunStatus) -> bool:
    """Whether no host serves the run, or is about to. Only then is one host's failure taken for the run's own."""
    is_awaited = any(one.kind == Wait.PREPARING for one in status.hindrances.values())
    return status.state == RunState.RUNNING and not is_awaited and not any(status.lent.values())


def _reason_from(error: ShardfleetError) -> str:
    if "ModuleNotFoundError" in error.cause:
        return (
            f"{error.cause}\nName its package in `dependencies`, or put the module in the handler's folder."
        )
    return str(error)


class _Setback:
    """An error, and the rest that follows it. Rests grow from two seconds to five minutes."""

    def __init__(self) -> None:
        self.error: ShardfleetError | None = None
        self.blocks = False  # it is the run's own fault, unless another host shows otherwise
        self._count = 0
        self._until = 0.0

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._until

    def begin(self, error: ShardfleetError, *, blocks: bool) -> None:
        self.error = error
        self.blocks = blocks
        self._until = time.monotonic() + backoff.delay(self._count, 2, 300)
        self._count += 1

    def cut_short(self) -> None:
        self.blocks = False
        self._count = 0
        self._until = 0


class Guest:
    def __init__(self, ticket: Ticket, means: HostMeans, lender: Lender) -> None:
        self.ticket = ticket
        self.is_over = False
        self._means = means
        self._lender = lender
        self._visit: Visit | None = None
        self._leaving: list[Visit] = []  # whose consumers still use their files
        self._setback = _Setback()  # of the whole ticket
        self._setbacks = {run_id: _Setback() for run_id in ticket.runs}
        self._unknown_since = math.inf  # to Redis
        self._noted: dict[str, tuple[Hindrance | None, float]] = {}

    def poll(self, statuses: Mapping[str, RunStatus]) -> None:
        """`statuses` are those that Redis has, by run id."""
        own = {run_id: statuses[run_id] for run_id in self.ticket.runs if run_id in statuses}
        asking = {run_id: status for run_id, status in own.items() if self._asks_for_this(run_id, status)}
        if self._is_wanted(statuses, asking):
            self._take_news(asking)
            self._tend_visit(asking)
            self._borrow(statuses, asking)
            self._note_hindrances(asking)
            self._block_what_cannot_work(asking)
        else:
            self._end_visit()
            self.is_over = not self._leaving
        for visit in list(self._leaving):
            if not any(map(self._lender.serves, list(visit.borrowers.values()))):
                visit.end()
                self._leaving.remove(visit)

    def close(self) -> None:
        """Once the lender has stopped."""
        visits = [*self._leaving, *filter(None, [self._visit])]
        for visit in visits:
            visit.end()
        for visit in visits:
            visit.join(2)

    def _asks_for_this(self, run_id: str, status: RunStatus) -> bool:
        ticket = status.ticket
        if ticket is None or ticket.work != self.ticket.work:
            return False
        return not tickets.flaw_in(ticket, run_id, self._means.secret)

    @property
    def _awaits_a_reconcile(self) -> bool:
        """Whether Redis has only just lost it."""
        return 0 <= time.monotonic() - self._unknown_since < _FORGOTTEN_AFTER

    def _is_wanted(self, statuses: Mapping[str, RunStatus], asking: Mapping[str, RunStatus]) -> bool:
        is_known = self.ticket.runs.keys() <= statuses.keys()
        self._unknown_since = math.inf if is_known else min(self._unknown_since, time.monotonic())
        if self._awaits_a_reconcile or not all(status.ended for status in asking.values()):
            return True
        # A step that has ended opens again if its source has changed since.
        return (
            len(asking) > 1 and self._visit is not None and not self._visit.error and self._visit.is_behind()
        )

    def _take_news(self, asking: Mapping[str, RunStatus]) -> None:
        """Another publish may have another priority, and may have mended whatever was wrong."""
        latest = next((status.ticket for status in asking.values()), None)
        if latest and latest != self.ticket:
            self.ticket = latest
            for setback in (self._setback, *self._setbacks.values()):
                setback.cut_short()

    # The visit

    def _tend_visit(self, asking: Mapping[str, RunStatus]) -> None:
        visit = self._visit
        if visit and visit.error:
            log.warning("Cannot serve %s: %s", one_line(self.ticket.output), visit.error)
            self._setback.begin(visit.error, blocks=isinstance(visit.error, DependencyError))
            self._end_visit()
        elif visit and visit.is_ready:
            self._setback.error = None
            if asking.keys() - visit.borrowers.keys() - visit.unfit.keys():  # it began in mid-publish
                self._end_visit()
        is_running = any(status.state == RunState.RUNNING for status in asking.values())
        if self._visit is None and is_running and not self._setback.is_resting:
            self._setback.blocks = False
            self._visit = Visit(self.ticket, self._means)

    def _end_visit(self) -> None:
        visit, self._visit = self._visit, None
        if visit:
            self._leaving.append(visit)
            for borrower in list(visit.borrowers.values()):
                self._lender.remove(borrower)

    # Cards

    def _borrow(self, statuses: Mapping[str, RunStatus], asking: Mapping[str, RunStatus]) -> None:
        if self._visit is None or not self._visit.is_ready:
            return
        self._visit.set_pace(is_at_work=any(map(self._lender.serves, self._visit.borrowers.values())))
        for run_id, borrower in self._visit.borrowers.items():
            if run_id in asking:
                borrower.priority = self.ticket.priority
                self._lender.add(borrower)
                self._rest_after_errors(borrower, self._setbacks[run_id])
            elif run_id in statuses or not self._awaits_a_reconcile:
                self._lender.remove(borrower)

    def _rest_after_errors(self, borrower: Borrower, setback: _Setback) -> None:
        if borrower.error and not setback.error:
            log.warning("Cannot serve %s: %s", one_line(borrower.run.name), borrower.error)
            has_loaded_somewhere = borrower.load_seconds is not None
            setback.begin(
                borrower.error, blocks=isinstance(borrower.error, UsageError) and not has_loaded_somewhere
            )
        elif setback.error and not setback.is_resting:
            borrower.error = setback.error = None
            setback.blocks = False

    # Telling others

    def _hindrance(self, run_id: str) -> Hindrance | None:
        visit = self._visit
        error = self._setback.error
        if not error and visit and not visit.is_ready:
            return Hindrance(kind=Wait.PREPARING, text=visit.doing)
        if not error and visit:
            borrower = visit.borrowers.get(run_id)
            error = self._refusal_of(borrower) if borrower else visit.unfit.get(run_id)
        return Hindrance(kind=Wait.REFUSED, text=str(error)) if error else None

    def _refusal_of(self, borrower: Borrower) -> ShardfleetError | None:
        needed = borrower.allocation.places_each
        held = len(set(borrower.allocation.places) - self._lender.withheld)
        if held < needed:
            return HostError(
                f"The run requires {plural(needed, 'GPU')}, and this host lends {held} that suit it."
            )
        return borrower.error

    def _note_hindrances(self, asking: Mapping[str, RunStatus]) -> None:
        now = time.monotonic()
        for run_id in asking:
            hindrance = self._hindrance(run_id)
            before, noted_at = self._noted.get(run_id, (None, 0))
            if hindrance != before or (hindrance and now - noted_at > _NOTE_EVERY):
                RunLedger(self._means.server, run_id).note_hindrance(self._lender.name, hindrance, NOTES_LIFE)
                self._noted[run_id] = (hindrance, now)

    def _block_what_cannot_work(self, asking: Mapping[str, RunStatus]) -> None:
        for run_id, status in asking.items():
            self._block_if(self._setbacks[run_id], {run_id: status})
        self._block_if(self._setback, asking)

    def _block_if(self, setback: _Setback, statuses: Mapping[str, RunStatus]) -> None:
        running = {run_id: one for run_id, one in statuses.items() if one.state == RunState.RUNNING}
        if not running:  # if it is resumed, it is tried again first
            setback.blocks = False
        if setback.error and setback.blocks and all(map(has_nowhere_to_work, running.values())):
            setback.blocks = False
            threading.Thread(
                target=self._block, args=[running, _reason_from(setback.error)], daemon=True
            ).start()

    def _block(self, run_ids: Iterable[str], reason: str) -> None:
        means = self._means
        try:
            with open_broker(means.urls) as broker:
                for run_id in run_ids:
                    stores = RunStores(
                        records_of(self.ticket.runs[run_id]), RunLedger(means.server, run_id), broker
                    )
                    with stores.locked() as token:
                        if tickets.is_presented(stores, self.ticket) and not stores.records.stop():
                            stores.records.set_stop(RunState.BLOCKED, reason)
                            reconcile(stores, token)
        except ShardfleetError as error:  # it fails again after its rest, and is blocked then
            log.warning("Could not block %s: %s", one_line(self.ticket.output), error.cause)
