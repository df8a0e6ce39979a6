"""Which of a host's cards serves which run. No I/O, and no clock.

A card does not idle while any run has work for it, and it changes model rarely, since a load may take minutes:

- A card stays while its run has work.
- It is spare once its run has nothing left, or once it has idled for as long as two to four loads take.
- A spare card goes to a run that has no card, and else to the one with the most work left for each of its cards. It
  moves only if the work there outweighs the load.
- A run with no card takes one from a run that has several, once enough of its work waits.
- However little work a run has, it gets a card in the end: one that has idled for several times as long.

In a pool, runs come in groups: a pipeline's steps are one, and any other run is its own. Between groups:

- A free or a spare card goes to the highest priority, and there to the group that has the fewest cards on all hosts.
- A group takes a card at work from a lower priority, or from its own if the other is left with no fewer cards.
  It takes just one until its model has loaded, so that a run which cannot load displaces little.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

_SHORTEST_PATIENCE = 1.0  # seconds
_PATIENCE_BEFORE_A_FIRST_SHARD = 5.0
# Waiting work, in loads, for which a run that has no card gets an idle one, and a busy one.
_WORTH_AN_IDLE_CARD = 4
_WORTH_A_BUSY_CARD = 10
_PATIENCES_FOR_ANY_WORK = 4
# Seconds for which a new run is left to hosts that have a free card, and to those whose run should give first.
_FOR_FREE_CARDS = 0.5
_FOR_THE_FIRST_TO_GIVE = 3.0


class Demand(NamedTuple):
    """What one run has for this host to do."""

    run: str
    cards: Sequence[str]  # those of the host that it can use
    waiting: int = 0  # shards that could begin now
    to_come: int = 0  # shards that will be able to later
    shard_seconds: float | None = None  # None until it has been measured, like the next
    load_seconds: float | None = None
    cards_each: int = 1  # in a seat
    most_seats: float = math.inf  # on this host
    seats_elsewhere: int = 0
    needs_model: bool = True  # False if what is to come may turn out to be made already
    running: int = 0  # shards in hand, on all hosts
    group: str = ""
    priority: int = 0
    seconds_here: float = math.inf  # since this host could first serve it


class Doing(Enum):
    LOADING = auto()
    WORK = auto()
    NOTHING = auto()
    UNFIT = auto()  # its card is lost or quarantined, so it stays as it is and counts for nothing


class Loan(NamedTuple):
    """One seat: a group of cards that serves one run."""

    run: str
    cards: tuple[str, ...]
    doing: Doing = Doing.LOADING
    idle_seconds: float = 0  # as `aged` counts them


def aged(loans: Sequence[Loan], demands: Sequence[Demand], seconds: float) -> list[Loan]:
    """The loans after so much time. Idling does not count while a load is about to change the group's flow of work."""
    by_run = {demand.run: demand for demand in demands}
    settling = {by_run[loan.run].group for loan in loans if loan.doing is Doing.LOADING}
    seats = Counter(loan.run for loan in loans)

    def idle_seconds(loan: Loan) -> float:
        demand = by_run[loan.run]
        if demand.group in settling or demand.waiting > seats[loan.run]:
            return 0
        return loan.idle_seconds + (seconds if loan.doing is Doing.NOTHING else 0)

    return [loan._replace(idle_seconds=idle_seconds(loan)) for loan in loans]


def lend(demands: Sequence[Demand], loans: Sequence[Loan]) -> list[Loan]:
    """The loans as they should be now. Those that stand are given back as they came. Earlier runs win ties."""
    lending = _Lending(demands, loans)
    while lending.make_one_move():
        pass
    return lending.loans


class _Lending:
    def __init__(self, demands: Sequence[Demand], loans: Sequence[Loan]) -> None:
        self._demands = {demand.run: demand for demand in demands}
        self.loans = [loan for loan in loans if loan.run in self._demands]
        self._new: list[Loan] = []  # none moves twice

    def make_one_move(self) -> bool:
        takers = [demand for demand in self._demands.values() if self._seats_here(demand) < demand.most_seats]
        for taker in sorted(takers, key=self._precedence, reverse=True):
            offered = dict.fromkeys(self._cards_for(taker))
            cards = [card for card in offered if card in taker.cards][: taker.cards_each]
            if len(cards) == taker.cards_each:
                self._new.append(Loan(taker.run, tuple(cards)))
                self.loans = [loan for loan in self.loans if set(cards).isdisjoint(loan.cards)]
                self.loans.append(self._new[-1])
                return True
        return False

    def _seats_here(self, demand: Demand) -> int:
        return sum(loan.run == demand.run and loan.doing is not Doing.UNFIT for loan in self.loans)

    def _seats(self, demand: Demand) -> int:
        return self._seats_here(demand) + demand.seats_elsewhere

    def _group_of(self, demand: Demand) -> list[Demand]:
        return [other for other in self._demands.values() if other.group == demand.group]

    def _share(self, demand: Demand) -> int:
        """The cards that its group has on all hosts. Those of another kind, such as the cores, do not count."""
        alike = [one for one in self._group_of(demand) if not set(one.cards).isdisjoint(demand.cards)]
        return sum(self._seats(one) * one.cards_each for one in alike)

    def _precedence(self, demand: Demand) -> tuple[int, int, tuple[int, float]]:
        return demand.priority, -self._share(demand), self._urgency(demand)

    def _load_seconds(self, demand: Demand) -> float:
        """A model that has not been loaded yet is taken to be like the group's slowest that has."""
        slowest = max(other.load_seconds or 0 for other in self._group_of(demand))
        return demand.load_seconds or slowest

    def _work_left(self, demand: Demand) -> float:
        slowest = max(other.shard_seconds or 0 for other in self._group_of(demand))
        return (demand.waiting + demand.to_come) * (demand.shard_seconds or slowest or 1)

    def _urgency(self, demand: Demand) -> tuple[int, float]:
        if seats := self._seats(demand):
            return 0, self._work_left(demand) / (seats + 1)
        return (2 if demand.waiting else 1), 0

    def _outweighs(self, demand: Demand, loads: float) -> bool:
        """Whether its waiting shards are more work than so many loads. They may be, until one has been measured."""
        if demand.shard_seconds is None:
            return demand.waiting > 0
        return demand.waiting * demand.shard_seconds > loads * self._load_seconds(demand)

    def _cards_for(self, taker: Demand) -> Iterator[str]:
        """The cards that it may have, the cheapest first."""
        seats = self._seats(taker)
        if seats:
            loading = sum(loan.run == taker.run and loan.doing is Doing.LOADING for loan in self.loans)
            gets_spare = taker.waiting > loading and self._outweighs(taker, seats)
            gets_free = gets_spare or self._will_fall_behind(taker)
        else:
            is_all_there = taker.waiting > 0 and not taker.to_come
            gets_spare = is_all_there or self._outweighs(taker, _WORTH_AN_IDLE_CARD)
            gets_free = taker.waiting > 0 or self._loads_ahead(taker) or self._will_fall_behind(taker)
        others = [loan for loan in self.loans if loan.run != taker.run and loan not in self._new]

        lent = {card for loan in self.loans for card in loan.cards}
        if gets_free:
            yield from (card for card in taker.cards if card not in lent)
        for loan in sorted(others, key=lambda loan: loan.doing is Doing.WORK):
            # Another group's last shard may be long, and a card may come free elsewhere meanwhile.
            is_at_hand = loan.doing is not Doing.WORK or self._demands[loan.run].group == taker.group
            is_finished = is_at_hand and self._is_finished(loan)
            if (gets_free and is_finished) or (gets_spare and self._has_idled(loan)):
                yield from loan.cards
        if taker.waiting and not seats:
            for loan in others:
                if self._has_idled(loan, _PATIENCES_FOR_ANY_WORK):
                    yield from loan.cards
        has_loaded = taker.load_seconds is not None
        can_use_more = not seats or (has_loaded and taker.waiting + taker.running > seats)
        if gets_spare and can_use_more and taker.seconds_here > _FOR_FREE_CARDS:
            yield from self._cards_of_other_groups(taker, others)
        if not seats and self._outweighs(taker, _WORTH_A_BUSY_CARD):
            yield from self._cards_of_its_group(taker, others)

    def _loads_ahead(self, demand: Demand) -> bool:
        """Whether its model should be loaded before its first shard comes."""
        return demand.to_come > 0 and demand.needs_model and demand.load_seconds is None

    def _will_fall_behind(self, demand: Demand) -> bool:
        """Whether a card that is about to move should come here, though the work is still to come.

        If it went to the work that waits now, it would have to move a second time.
        """
        if demand.shard_seconds is None or not demand.to_come or not demand.needs_model:
            return False
        seconds_left = self._work_left(demand) / max(self._seats(demand), 1)
        is_moving = any(other.waiting > self._seats(other) for other in self._group_of(demand))
        return is_moving and seconds_left > _WORTH_AN_IDLE_CARD * self._load_seconds(demand)

    def _is_finished(self, loan: Loan) -> bool:
        """Any shard that it has in hand is its last."""
        demand = self._demands[loan.run]
        return loan.doing is not Doing.UNFIT and not (demand.waiting or demand.to_come)

    def _has_idled(self, loan: Loan, times: float = 1) -> bool:
        """For as long as it would take to leave and come back, and for a shard of another run to reach it."""
        demand = self._demands[loan.run]
        there_and_back = 2 * self._load_seconds(demand)
        slowest_shard = max(other.shard_seconds or 0 for other in self._group_of(demand))
        shortest = _PATIENCE_BEFORE_A_FIRST_SHARD if demand.shard_seconds is None else _SHORTEST_PATIENCE
        patience = max(there_and_back + min(slowest_shard, there_and_back), shortest)
        return loan.doing is Doing.NOTHING and loan.idle_seconds > times * patience

    def _cards_of_other_groups(self, taker: Demand, loans: Sequence[Loan]) -> Iterator[str]:
        """Those to which it has the better right. The lowest priority gives first, and there the largest share."""
        rivals = {
            run: other
            for run, other in self._demands.items()
            if other.group != taker.group
            and self._seats(other)
            and not set(other.cards).isdisjoint(taker.cards)
        }
        shares = {rival.group: self._share(rival) for rival in rivals.values()}
        takers_share = self._share(taker) + taker.cards_each

        def right_to_stay(rival: Demand) -> tuple[int, int]:
            return rival.priority, -shares[rival.group]

        left = [loan for loan in loans if loan.run in rivals and loan.doing is not Doing.UNFIT]
        left = [loan for loan in left if not set(loan.cards).isdisjoint(taker.cards)]
        while left:
            loan = min(left, key=lambda one: (right_to_stay(rivals[one.run]), one.doing is Doing.WORK))
            left.remove(loan)
            giver = rivals[loan.run]
            first_to_give = min(right_to_stay(rival) for rival in rivals.values() if shares[rival.group])
            if right_to_stay(giver) > first_to_give and taker.seconds_here < _FOR_THE_FIRST_TO_GIVE:
                return
            is_fair = (
                giver.priority == taker.priority and shares[giver.group] - len(loan.cards) >= takers_share
            )
            if giver.priority < taker.priority or is_fair:
                shares[giver.group] -= len(loan.cards)
                yield from loan.cards

    def _cards_of_its_group(self, taker: Demand, loans: Sequence[Loan]) -> Iterator[str]:
        """Those of runs that have several seats, and keep one. The run with the least work for each gives first."""
        givers = [demand for demand in self._group_of(taker) if self._seats(demand) > 1]
        for giver in sorted(givers, key=self._urgency):
            its_own = [loan for loan in loans if loan.run == giver.run and not self._is_spare(loan)]
            at_work = [loan for loan in its_own if loan.doing in (Doing.WORK, Doing.NOTHING)]
            at_work.sort(key=lambda loan: loan.doing is Doing.WORK)
            for loan in at_work[: self._seats(giver) - 1]:
                yield from loan.cards

    def _is_spare(self, loan: Loan) -> bool:
        return self._is_finished(loan) or self._has_idled(loan)
