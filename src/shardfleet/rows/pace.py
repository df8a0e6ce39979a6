"""How large a batch may be, how far ahead to work, and where the handler's time goes. No I/O and no clock."""

from dataclasses import dataclass, field

RAW_BYTES = 16 * 1024**2  # of rows that wait to be fetched or prepared
READY_BYTES = 64 * 1024**2  # of items that wait for a call
UNWRITTEN_BYTES = 256 * 1024**2  # of rows and results that wait to be written
WRITE_BYTES = 4 * 1024**2  # of finished rows, at which they are worth writing
AHEAD_SECONDS = 2.0  # of work; more would be kept from other consumers
MOST_AHEAD = 8192
SORTED_BATCHES = 16
_CALLS_UNTIL_REGROWTH = 256


@dataclass
class BatchSize:
    """It halves when the card is full, and now and then tries to grow back, since one long item may be to blame."""

    wanted: int
    now: int
    _calls_since_change: int = 0
    _patience: int = _CALLS_UNTIL_REGROWTH
    _regrown: bool = False

    def did_not_fit(self, items: int) -> None:
        self.now, self._calls_since_change = min(self.now, (items + 1) // 2), 0
        self._patience, self._regrown = self._patience * (4 if self._regrown else 1), False

    def fitted(self) -> None:
        self._calls_since_change += 1
        if self.now < self.wanted and self._calls_since_change > self._patience:
            self.now, self._calls_since_change, self._regrown = min(2 * self.now, self.wanted), 0, True


def items_ahead(batch: int, slots: int, seconds_per_item: float | None, *, sorts: bool) -> int:
    least = batch * (slots + (SORTED_BATCHES if sorts else 3))
    if seconds_per_item is None:
        return least
    return max(least, int(min(AHEAD_SECONDS * slots / max(seconds_per_item, 1e-9), MOST_AHEAD)))


def quiet_seconds(call_seconds: float, slots: int) -> float:
    """A call begins by launching kernels, which needs the GIL. With a batch in reserve, refilling can wait for that."""
    return min(call_seconds / 10, 0.1) if slots == 1 and call_seconds > 0.01 else 0


@dataclass
class Meter:
    """Seconds of an average slot: in the handler's call, or waiting for one thing or another."""

    slots: int
    since: float = 0
    seconds: dict[str, float] = field(default_factory=dict)

    def advance(self, now: float, busy: int, waiting_for: str | None) -> None:
        passed, self.since = now - self.since, now
        if waiting_for:
            self.add("handler", passed * busy)
            self.add(waiting_for, passed * (self.slots - busy))

    def add(self, what: str, slot_seconds: float) -> None:
        self.seconds[what] = self.seconds.get(what, 0) + slot_seconds / self.slots

    def drain(self) -> dict[str, float]:
        seconds, self.seconds = self.seconds, {}
        return seconds
