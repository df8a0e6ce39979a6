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
    """Full price from the request to the end, though a vendor may charge less while a machine boots."""
    return (
        sum(
            (rental.price or 0)
            * max(0.0, (now if rental.ended_at is None else rental.ended_at) - rental.requested_at)
            for rental in rentals
        )
        / _HOUR
    )


def _prices(state: FleetState) -> list[float]:
    return [rental.price or 0.0 for rental in state.open]


def hourly(state: FleetState) -> float:
    return sum(_prices(state))


def _cost_to_stop(prices: Sequence[float], budget: Budget) -> float:
    """Destroys are rate limited, so the last machine bills long after the first. The dearest go first."""
    in_turn = enumerate(sorted(prices, reverse=True), 1)
    return sum(price * (budget.lookahead + turn * budget.destroy_gap) for turn, price in in_turn) / _HOUR


def must_stop(state: FleetState, budget: Budget, now: float) -> bool:
    return (
        budget.cap is not None
        and cost(state.rentals, now) + _cost_to_stop(_prices(state), budget) >= budget.cap
    )


def affordable(state: FleetState, budget: Budget, offers: Sequence[Offer], speed: Speed, now: float) -> int:
    """How many of `offers` can be added with money left for each to boot and finish a shard."""
    if budget.cap is None:
        return len(offers)
    left, prices = budget.cap - cost(state.rentals, now), _prices(state)
    to_be_useful = (speed.boot_seconds or 0) + (speed.shard_seconds or 0)
    for count, offer in enumerate(offers):
        prices.append(offer.price or 0)
        if sum(prices) * to_be_useful / _HOUR + _cost_to_stop(prices, budget) >= left:
            return count
    return len(offers)


def funded_until(state: FleetState, cap: float | None, now: float) -> float | None:
    rate = hourly(state)
    return now + (cap - cost(state.rentals, now)) / rate * _HOUR if cap and rate else None


def speed(state: FleetState, now: float) -> Speed:
    boots, seconds, shards, dollars = [], 0.0, 0, 0.0
    for rental in state.rentals:
        if rental.ready_at is None:
            continue
        boots.append(rental.ready_at - rental.requested_at)
        if rental.last_commit_at is None:
            continue
        worked, done = rental.last_commit_at - rental.ready_at, rental.tally.shards - rental.shards_when_ready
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
    return Speed(working * shards / seconds or None, dollars / shards, boot, seconds / shards)
