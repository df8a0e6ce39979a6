"""Money and speed: what was spent, when to stop, and what the whole run will cost. No I/O."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardfleet.fleet.providers.base import Offer
from shardfleet.fleet.state import FleetState, Rental

_HOUR = 3600.0


class Budget(NamedTuple):
    cap: float | None
    destroy_gap: float
    lookahead: float  # seconds until the next chance to stop


class Speed(NamedTuple):
    """Measured on this fleet; None until there is something to measure."""

    shards_per_second: float | None
    dollars_per_shard: float | None
    boot_seconds: float | None
    shard_seconds: float | None


def cost(rentals: Iterable[Rental], now: float) -> float:
    """Return the dollars spent, at full price from request to end. A vendor may charge less for booting."""

    def seconds(rental: Rental) -> float:
        end = now if rental.ended_at is None else rental.ended_at
        return max(0.0, end - rental.requested_at)

    return sum((rental.price or 0) * seconds(rental) for rental in rentals) / _HOUR


def _prices(state: FleetState) -> list[float]:
    return [rental.price or 0.0 for rental in state.open]


def hourly(state: FleetState) -> float:
    return sum(_prices(state))


def _cost_to_stop(prices: Sequence[float], budget: Budget) -> float:
    """Estimate what the machines cost until the last is gone. Destroys are rate limited; the dearest go first."""
    in_turn = enumerate(sorted(prices, reverse=True), 1)
    return sum(price * (budget.lookahead + turn * budget.destroy_gap) for turn, price in in_turn) / _HOUR


def must_stop(state: FleetState, budget: Budget, now: float) -> bool:
    if budget.cap is None:
        return False
    return cost(state.rentals, now) + _cost_to_stop(_prices(state), budget) >= budget.cap


def affordable(state: FleetState, budget: Budget, offers: Sequence[Offer], speed: Speed, now: float) -> int:
    """How many of `offers` can be added with money left for each to boot and finish a shard."""
    if budget.cap is None:
        return len(offers)
    left = budget.cap - cost(state.rentals, now)
    prices = _prices(state)
    to_be_useful = (speed.boot_seconds or 0) + (speed.shard_seconds or 0)
    for count, offer in enumerate(offers):
        prices.append(offer.price or 0)
        if sum(prices) * to_be_useful / _HOUR + _cost_to_stop(prices, budget) >= left:
            return count
    return len(offers)


def funded_until(state: FleetState, cap: float | None, now: float) -> float | None:
    """Return when the present machines will have spent `cap`, or None if they never will."""
    rate = hourly(state)
    if not cap or not rate:
        return None
    return now + (cap - cost(state.rentals, now)) / rate * _HOUR


def speed(state: FleetState, now: float) -> Speed:
    boots = []
    seconds = 0.0
    shards = 0
    dollars = 0.0
    for rental in state.rentals:
        if rental.ready_at is None:
            continue
        boots.append(rental.ready_at - rental.requested_at)
        if rental.last_commit_at is None:
            continue
        worked = rental.last_commit_at - rental.ready_at
        done = rental.tally.shards - rental.shards_when_ready
        if rental.serving and rental.idle_since is None:
            # A shard that is already overdue lowers the rate now, and not only once it ends.
            worked = max(worked, (now - rental.ready_at) * done / (done + 1))
        if worked > 0:
            seconds += worked
            shards += done
            dollars += (rental.price or 0) * worked / _HOUR
    boot = statistics.median(boots) if boots else None
    if not shards:
        return Speed(None, None, boot, None)
    working = sum(rental.ready_at is not None and rental.silent_since is None for rental in state.serving)
    shards_per_second = working * shards / seconds if working else None
    return Speed(shards_per_second, dollars / shards, boot, seconds / shards)
