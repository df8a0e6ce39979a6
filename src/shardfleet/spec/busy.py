"""How much of the time a handler's slots are inside its call, and what they wait for otherwise."""

from collections import deque
from collections.abc import Mapping

from shardfleet.spec.receipt import add_counts

ACTIVITIES = ("handler", "prepare", "fetch", "commit", "queue", "quota")  # stored lanes are in this order
_BUSY_ENOUGH = 0.85
_RECENT = 30.0
_END_OF_RUN = 2.0  # a wait this short, with no shard after it, is only the run's end being noticed


def shares_of(seconds: Mapping[str, float]) -> dict[str, float]:
    """Each activity's share of the whole time."""
    total = sum(seconds.values())
    if total <= 0:
        return {}
    return {activity: round(amount / total, 4) for activity, amount in seconds.items() if amount > 0}


def verdict(seconds: Mapping[str, float]) -> tuple[float | None, str | None]:
    """The busy share and the bottleneck. Both are None until something has been measured."""
    shares = shares_of(seconds)
    if not shares:
        return None, None
    busy = shares.pop("handler", 0)
    if busy >= _BUSY_ENOUGH:
        return busy, "handler"
    return busy, max(shares, key=lambda activity: shares[activity])


class SlotTime:
    """Seconds of an average slot, by activity, from the first call on."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._idle = 0.0
        self._marks: deque[tuple[float, dict[str, float]]] = deque([(0, {})])

    def add(self, seconds: Mapping[str, float]) -> None:
        add_counts(self.seconds, seconds)
        if self._idle:
            add_counts(self.seconds, {"queue": self._idle})
            self._idle = 0

    def advance(self, seconds: float, busy: float, waiting_for: str) -> None:
        if busy or (self.seconds and waiting_for != "queue"):
            self.add({"handler": seconds * busy, waiting_for: seconds * (1 - busy)})
        elif self.seconds:
            self._idle += seconds
            if self._idle > _END_OF_RUN:
                self.add({})

    def recent_shares(self, now: float) -> dict[str, float]:
        marks = self._marks
        marks.append((now, dict(self.seconds)))
        while len(marks) > 2 and now - marks[1][0] > _RECENT:
            marks.popleft()
        return shares_of({what: amount - marks[0][1].get(what, 0) for what, amount in self.seconds.items()})
