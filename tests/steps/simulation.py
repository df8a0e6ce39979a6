"""Hosts that lend their cards by `lend`, on a simulated clock. Each run's shards become the next run's."""

from collections import Counter
from dataclasses import dataclass, field

from shardfleet.consumer.lending import Demand, Doing, Loan, aged, lend


@dataclass
class Work:
    name: str
    shard_seconds: float
    load_seconds: float = 1
    cards_each: int = 1
    on_the_cores: bool = False
    waiting: int = 0
    running: int = 0
    done: int = 0
    first_call: float | None = None
    last_call: float = 0


@dataclass
class Seat:
    loan: Loan
    busy_until: float


@dataclass
class Host:
    cards: list
    seats: list = field(default_factory=list)
    load_seconds: dict = field(default_factory=dict)


class Simulation:
    def __init__(self, works, shards, cards, hosts=1, tick=0.05):
        self.tick = tick
        self.works = {work.name: work for work in works}
        self.shards = shards
        self.hosts = [Host([f"{host}.{card}" for card in range(cards)]) for host in range(hosts)]
        self.loads = Counter()
        self.now = 0
        self._ends = []  # (when, work) of the shards in hand
        works[0].waiting = shards

    @property
    def seconds(self):
        """From the first call to the last."""
        works = self.works.values()
        return max(work.last_call for work in works) - min(work.first_call for work in works)

    @property
    def ideal(self):
        work = sum(one.shard_seconds * one.cards_each for one in self.works.values() if not one.on_the_cores)
        return work * self.shards / sum(len(host.cards) for host in self.hosts)

    def play(self):
        in_series = sum(
            (one.shard_seconds + one.load_seconds + 1) * self.shards for one in self.works.values()
        )
        while any(work.done < self.shards for work in self.works.values()):
            assert self.now < 2 * in_series, "it never ends"
            self._finish_shards()
            for work in self.works.values():
                if work.on_the_cores and work.waiting and not work.running:
                    self._begin(work)
            for host in self.hosts:
                self._work(host)
                self._lend(host)
            self.now += self.tick
        return self

    def _finish_shards(self):
        works = list(self.works.values())
        for when, work in [end for end in self._ends if end[0] <= self.now]:
            self._ends.remove((when, work))
            work.running -= 1
            work.done += 1
            for following in works[works.index(work) + 1 :][:1]:
                following.waiting += 1

    def _begin(self, work):
        work.waiting -= 1
        work.running += 1
        work.first_call = self.now if work.first_call is None else work.first_call
        work.last_call = self.now + work.shard_seconds
        self._ends.append((work.last_call, work))
        return work.last_call

    def _work(self, host):
        for seat in host.seats:
            if seat.busy_until > self.now:
                continue
            work = self.works[seat.loan.run]
            host.load_seconds[work.name] = work.load_seconds
            if work.waiting:
                seat.busy_until = self._begin(work)
            seat.loan = seat.loan._replace(doing=Doing.WORK if seat.busy_until > self.now else Doing.NOTHING)

    def _lend(self, host):
        elsewhere = Counter(
            seat.loan.run for other in self.hosts if other is not host for seat in other.seats
        )
        demands = [
            Demand(
                work.name,
                host.cards,
                waiting=work.waiting,
                to_come=self.shards - work.waiting - work.running - work.done,
                shard_seconds=work.shard_seconds if work.done else None,
                load_seconds=host.load_seconds.get(work.name),
                cards_each=work.cards_each,
                seats_elsewhere=elsewhere[work.name],
            )
            for work in self.works.values()
            if not work.on_the_cores
        ]
        for seat, loan in zip(
            host.seats, aged([one.loan for one in host.seats], demands, self.tick), strict=True
        ):
            seat.loan = loan
        before = {seat.loan: seat for seat in host.seats}
        loans = lend(demands, list(before))
        lent = [card for loan in loans for card in loan.cards]
        assert len(lent) == len(set(lent)), "a card is lent twice"
        host.seats = [before.get(loan) or self._seat_for(loan, before.values()) for loan in loans]

    def _seat_for(self, loan, earlier_seats):
        """Its load begins once the shards that are on its cards have ended."""
        in_the_way = [seat for seat in earlier_seats if set(seat.loan.cards) & set(loan.cards)]
        free_at = max([self.now, *(seat.busy_until for seat in in_the_way if seat.loan.doing is Doing.WORK)])
        self.loads[loan.run] += 1
        return Seat(loan, free_at + self.works[loan.run].load_seconds)
