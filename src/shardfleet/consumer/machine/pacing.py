"""How far ahead a consumer looks, and when a running shard counts as a straggler."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from shardfleet.queue.ledger.consumer_ledger import STRAGGLER_FLOOR
from shardfleet.spec.receipt import Counts

TICK = 0.1  # seconds between a consumer's looks at the clock
BATCH_BELOW = 0.01  # seconds a shard
BATCH_SECONDS = 0.1
BATCH_DEADLINE = 0.25  # after this, shards of a batch that have not started are left
MAX_BATCH = 128
MIN_SAMPLES = 5
STRAGGLER_FACTOR = 3
_RATE_WINDOW = 60.0


def heartbeat_interval(stale_after: float) -> float:
    """Orders and stops ride on heartbeats, so they never go slower than one a second."""
    return min(stale_after / 6, 1.0)


def slow_tick(stale_after: float, *timeouts: float | None) -> float:
    """The tick while only a call's end is awaited. Waking up is most of what a long shard costs its consumer."""
    shortest = min((timeout / 20 for timeout in timeouts if timeout), default=math.inf)
    return max(min(heartbeat_interval(stale_after), shortest), TICK)


def recent_seconds(recent: float, latest: float, batch: int) -> float:
    """A running mean that moves by the batch, and jumps when shards turn long."""
    if latest > BATCH_DEADLINE or latest > 10 * recent * batch:
        return latest
    return recent + 0.3 * (latest - recent) / batch


def batch_size(shard_seconds: float | None) -> int:
    """Shards begun with one ledger call. More than one only when each takes milliseconds."""
    if shard_seconds is None or shard_seconds > BATCH_BELOW:
        return 1
    fits = int(min(MAX_BATCH, BATCH_SECONDS / max(shard_seconds, 1e-6)))
    return 1 << max(fits.bit_length() - 1, 0)


def next_batch_size(current: int, shard_seconds: float | None) -> int:
    """A slightly smaller size is not worth the new subscription that it takes."""
    wanted = batch_size(shard_seconds)
    return current if max(current / 4, 1) < wanted <= current else wanted


def idle_poll_interval(idle_seconds: float) -> float:
    """How soon an idle consumer next asks the ledger for spare work."""
    return min(max(idle_seconds, 0.05), 0.5 if idle_seconds < 10 else 1)


def window(batch: int, concurrency: int, remote: bool) -> int:
    """Deliveries held at once: enough for each of fetch, handle and commit to have work."""
    return 4 * batch if batch > 1 else 2 * concurrency + remote


def expected_seconds(samples: Sequence[tuple[float, int]], size: int) -> float | None:
    """The time that a shard with `size` bytes of input should take, from recent (seconds, size) pairs."""
    if len(samples) < MIN_SAMPLES:
        return None
    typical_size = statistics.median(size for _, size in samples)
    return statistics.median(seconds for seconds, _ in samples) * max(1, size / max(typical_size, 1))


def worth_a_backup(elapsed: float, fraction: float | None, expected: float | None) -> bool:
    """True when a fresh start elsewhere would probably finish first."""
    if expected is None or elapsed < max(STRAGGLER_FACTOR * expected, STRAGGLER_FLOOR):
        return False
    return not fraction or elapsed * (1 - fraction) / fraction > 1.5 * expected


class Rates:
    """The handler's counts per second, over the last minute or its last two reports."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, Counts]] = deque()

    def update(self, now: float, totals: Counts, busy: bool) -> dict[str, float]:
        samples = self._samples
        if not busy and not totals:
            samples.clear()  # time before the first shard is no part of the rate
        if not samples or totals != samples[-1][1]:
            samples.append((now, totals))
        while len(samples) > 2 and now - samples[1][0] > _RATE_WINDOW:
            samples.popleft()
        since, before = samples[0]
        if len(samples) < 2:
            return {}
        return {name: max(amount - before.get(name, 0), 0) / (now - since) for name, amount in totals.items()}
