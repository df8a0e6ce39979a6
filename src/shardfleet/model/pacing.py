"""How far ahead a consumer looks, and when a running shard counts as a straggler."""

import statistics
from collections.abc import Sequence

BATCH_SECONDS = 0.02
MAX_BATCH = 64
MIN_SAMPLES = 5
STRAGGLER_FACTOR = 3
STRAGGLER_FLOOR = 3.0


def heartbeat_interval(stale_after: float) -> float:
    """Orders and stops ride on heartbeats, so they never go slower than one a second."""
    return min(stale_after / 6, 1.0)


def batch_size(shard_seconds: float | None) -> int:
    """Shards begun with one ledger call. More than one only when each takes milliseconds."""
    if shard_seconds is None:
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


def window(batch: int, remote: bool) -> int:
    """Deliveries held at once: enough for one batch in each of fetch, handle and commit."""
    if batch > 1:
        return 4 * batch
    return 3 if remote else 2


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
