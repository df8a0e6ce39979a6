"""What one process has spent, and how much it must set aside before its next calls. No I/O, and no clock.

Two figures lie above what has been spent. The *recorded* one covers the calls in flight, and is what stands if the
process is killed. The *claim* also covers the calls that open rows may still need, so that a cap stops no row half way.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardfleet.spec.receipt import Counts, add_counts

_WRITE_EVERY = 1.0  # seconds, roughly
_MOST_AHEAD = 4096  # calls


class Allowance(NamedTuple):
    recorded: Counts
    claim: Counts | None  # None while the process makes no calls

    def covers(self, other: "Allowance") -> bool:
        return _is_within(other.recorded, self.recorded) and _is_within(other.claim or {}, self.claim or {})


def _is_within(amounts: Mapping[str, float], limits: Mapping[str, float]) -> bool:
    """Amounts whose names begin with _ are only measured."""
    return all(amount <= limits.get(name, 0) for name, amount in amounts.items() if name[:1] != "_")


def _summed(parts: Iterable[Mapping[str, float]]) -> Counts:
    totals: Counts = {}
    for part in parts:
        add_counts(totals, part)
    return totals


class Reservations:
    """A running total, which rounding cannot leave above nothing."""

    def __init__(self) -> None:
        self.count = 0
        self.total: Counts = {}

    def add(self, amounts: Mapping[str, float]) -> None:
        self.count += 1
        add_counts(self.total, amounts)

    def remove(self, amounts: Mapping[str, float]) -> None:
        self.count -= 1
        add_counts(self.total, {name: -amount for name, amount in amounts.items()})
        if not self.count:
            self.total = {}


class Spending:
    def __init__(self) -> None:
        self.spent: Counts = {}
        self.calls = Reservations()  # in flight, each at the most that it may cost
        self.tabs = Reservations()  # open, each at the most that its calls may still cost
        self.allowance = Allowance({}, None)  # as the books have it
        self._ahead = 1
        self._raised_at: float | None = None

    def charge(self, cost: Counts, of_its_tab: Counts) -> Counts:
        """Count what a call has cost. Returns what is then still set aside for its tab."""
        add_counts(self.spent, cost)
        left = {name: max(amount - cost.get(name, 0), 0) for name, amount in of_its_tab.items()}
        self.tabs.remove(of_its_tab)
        self.tabs.add(left)
        return left

    def needed(self, calls: Iterable[Counts] = (), tabs: Iterable[Counts] = ()) -> Allowance:
        """With these calls begun and these tabs opened."""
        recorded = _summed([self.spent, self.calls.total, *calls])
        claim = _summed([self.spent, self.tabs.total, *tabs])
        return Allowance(
            recorded, claim | {name: max(claim.get(name, 0), recorded[name]) for name in recorded}
        )

    def with_room_ahead(self, needed: Allowance, call: Counts, now: float) -> Allowance:
        """Room for more such calls, so that the record is written only now and then."""
        is_often = self._raised_at is not None and now - self._raised_at < _WRITE_EVERY
        self._ahead = min(2 * self._ahead, _MOST_AHEAD) if is_often else max(self._ahead // 2, 1)
        self._raised_at = now
        room = {name: amount * self._ahead for name, amount in call.items()}
        return Allowance(_summed([needed.recorded, room]), _summed([needed.claim or {}, room]))

    def note_refusal(self) -> None:
        self._ahead = 1

    def at_rest(self) -> Allowance:
        return Allowance(self.needed().recorded, None)
