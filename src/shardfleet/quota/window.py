"""How many calls may be in flight. It grows while they succeed, and shrinks when one is refused. No I/O, and no clock.

A server that answers quickly may allow fewer calls a second than one in flight would make. So the size may be a
fraction, and after a first refusal the calls are spaced out by it.
"""

import math
from collections import deque
from itertools import takewhile

from shardfleet.spec.backoff import delay

_AFTER_A_FIRST_ANSWER = 8
_SHRINK = 0.9
_GROWTH = 0.03  # of the size in a round of calls, for each round since the last refusal
_SHORTEST_ROUND = 8  # calls
_REFUSALS_UNTIL_A_PAUSE = 4  # in a row. A lone refusal holds up only its own call
_MEMORY = 120.0  # seconds; longer than the minute over which servers count
_HEADROOM = 1.5  # a size that is further above the one in use is not what holds the calls back
_LONGEST_GAP = 60.0


class Window:
    """A call that takes over `too_slow` seconds counts against it too, since a server that queues refuses none."""

    def __init__(self, most: int, *, starts_slowly: bool, too_slow: float = math.inf) -> None:
        self.in_flight = 0
        self._most = most
        self._size = 1.0 if starts_slowly else float(most)
        self._too_slow = too_slow
        self._latency: float | None = None
        self._successes: deque[float] = deque()  # when the recent ones ended
        self._first_began: float | None = None
        self._shrunk_at: float | None = None
        self._since_shrinking = 0  # successes
        self._refusals = 0  # in a row
        self._pauses = 0  # in a row
        self._shut_until = -math.inf
        self._paused_until = -math.inf
        self._next_at = -math.inf

    def room(self, now: float) -> int:
        """How many calls may begin now."""
        if now < self.opens_at:
            return 0
        room = max(math.ceil(self._size) - self.in_flight, 0)
        return room if self._shrunk_at is None else min(room, 1)

    @property
    def opens_at(self) -> float:
        return max(self._shut_until, self._paused_until, self._next_at)

    def began(self, now: float) -> None:
        self.in_flight += 1
        if self._first_began is None:
            self._first_began = now
        if self._shrunk_at is not None and self._latency:
            gap = min(self._latency / self._size, _LONGEST_GAP)
            self._next_at = max(self._next_at, now - max(gap, self._latency) / 2) + gap

    def ended(self) -> None:
        self.in_flight -= 1

    def succeeded(self, began: float, now: float) -> None:
        seconds = max(now - began, 1e-6)
        is_first = self._latency is None
        self._latency = seconds if self._latency is None else 0.9 * self._latency + 0.1 * seconds
        self._successes.append(now)
        while self._successes[0] < now - _MEMORY:
            self._successes.popleft()
        self._refusals = self._pauses = 0
        self._shut_until = -math.inf  # it may have been waiting for just this call to end
        if seconds > self._too_slow:
            self._shrink(began, now)
        elif self._shrunk_at is None:
            self._size = max(self._size + 1, _AFTER_A_FIRST_ANSWER if is_first else 0)
        else:
            self._since_shrinking += 1
            round_of_calls = max(self._size, _SHORTEST_ROUND)
            rounds = self._since_shrinking / round_of_calls
            self._size *= 1 + min(_GROWTH * rounds, 1) / round_of_calls
        self._size = min(self._size, 2 * self._most)  # at which the spacing holds no call back

    def refused(self, began: float, now: float, seconds: float | None) -> float:
        """`seconds` is the wait that the server asked for. Returns when this call may be made again."""
        again_at = now + (delay(self._pauses, first=1, most=30) if seconds is None else seconds)
        self._shrink(began, now)
        self._refusals += 1
        if self._refusals >= _REFUSALS_UNTIL_A_PAUSE and now >= self._shut_until:
            self._pauses += 1
            self._shut_until = again_at
        return again_at

    def pause(self, until: float) -> None:
        self._paused_until = max(self._paused_until, until)

    def _shrink(self, began: float, now: float) -> None:
        """Once for a burst: calls that began before the last time say nothing new."""
        if self._shrunk_at is not None and began <= self._shrunk_at:
            return
        if self._refusals >= _REFUSALS_UNTIL_A_PAUSE and self._latency:
            return  # the server is shut, which says nothing of its pace
        self._size = max(_SHRINK * min(self._size, self._most, _HEADROOM * self._size_in_use(now)), 1e-3)
        self._shrunk_at = now
        self._since_shrinking = 0

    def _size_in_use(self, now: float) -> float:
        """The size that would have given the recent successes."""
        if self._latency is None or self._first_began is None:
            return self._most
        seconds = max(min(now - self._first_began, _MEMORY), self._latency)
        on_average = len(self._successes) / seconds * self._latency
        round_began = now - self._latency
        last_round = takewhile(lambda at: at > round_began, reversed(self._successes))
        in_the_last_round = sum(1 for _ in last_round)
        # While it grows the average lags, and a few calls say too little.
        return max(
            on_average, self.in_flight, in_the_last_round if in_the_last_round >= _SHORTEST_ROUND else 0
        )
