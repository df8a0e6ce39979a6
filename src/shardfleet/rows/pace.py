"""How large a batch may be, how far ahead to work, and where the handler's time goes. No I/O and no clock."""

from dataclasses import dataclass, field

RAW_BYTES = 16 * 1024**2  # of rows that wait to be fetched or prepared
READY_BYTES = 64 * 1024**2  # of items that wait for a call
UNWRITTEN_BYTES = 256 * 1024**2  # of rows and results that wait to be written
WRITE_BYTES = 4 * 1024**2  # of finished rows, at which they are worth writing
AHEAD_SECONDS = 2.0  # of work; more would be kept from other consumers
MOST_AHEAD = 8192
SORTED_BATCHES = 16
GROUP_SECONDS = 0.005  # of calls with single rows, that are handed over together
_LARGEST_GROUP = 1024
_CALLS_UNTIL_REGROWTH = 256


@dataclass
class BatchSize:
    """The batch size, which halves when the card is full. It later tries to grow, as one long item may be to blame."""

    wanted: int
    now: int
    _calls_since_change: int = 0
    _patience: int = _CALLS_UNTIL_REGROWTH
    _regrown: bool = False

    def did_not_fit(self, items: int) -> None:
        self.now = min(self.now, (items + 1) // 2)
        self._calls_since_change = 0
        if self._regrown:  # growing back was a mistake, so wait longer before the next try
            self._patience *= 4
        self._regrown = False

    def fitted(self) -> None:
        self._calls_since_change += 1
        if self.now < self.wanted and self._calls_since_change > self._patience:
            self.now = min(2 * self.now, self.wanted)
            self._calls_since_change = 0
            self._regrown = True


def items_ahead(batch: int, slots: int, seconds_per_item: float | None, *, sorts: bool) -> int:
    """Return how many items to keep ready for the handler."""
    least = batch * (slots + (SORTED_BATCHES if sorts else 3))
    if seconds_per_item is None:
        return least
    for_the_time_ahead = AHEAD_SECONDS * slots / max(seconds_per_item, 1e-9)
    return max(least, int(min(for_the_time_ahead, MOST_AHEAD)))


def rows_in_a_group(seconds_per_row: float) -> int:
    """Return how many rows to hand to a row handler's thread at once. Handing over can cost more than a call."""
    return max(int(min(GROUP_SECONDS / max(seconds_per_row, 1e-9), _LARGEST_GROUP)), 1)


def quiet_seconds(call_seconds: float, slots: int) -> float:
    """Return how long the other stages pause when a call begins, since launching its kernels needs the GIL."""
    return min(call_seconds / 10, 0.1) if slots == 1 and call_seconds > 0.01 else 0


@dataclass
class Meter:
    """Adds up how the average slot spends its time: in the handler's call, or waiting for some stage."""

    slots: int
    since: float = 0
    seconds: dict[str, float] = field(default_factory=dict)

    def advance(self, now: float, busy: int, waiting_for: str | None, held: int = 0) -> None:
        """`held` of the `busy` slots wait for their turn in the quota."""
        passed = now - self.since
        self.since = now

        if waiting_for:
            self.add("handler", passed * (busy - held))
            if held:  # more work would not help the idle ones either
                self.add("quota", passed * held)
                waiting_for = "quota"
            self.add(waiting_for, passed * (self.slots - busy))

    def add(self, what: str, slot_seconds: float) -> None:
        self.seconds[what] = self.seconds.get(what, 0) + slot_seconds / self.slots

    def drain(self) -> dict[str, float]:
        seconds, self.seconds = self.seconds, {}
        return seconds
