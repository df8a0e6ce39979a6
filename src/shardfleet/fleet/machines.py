"""Listing, creating and destroying one fleet's machines through its provider."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from shardfleet.fleet.observation import note_listing
from shardfleet.fleet.providers.base import (
    Launch,
    Machine,
    Offer,
    OfferGoneError,
    Provider,
    ProviderError,
    RejectedError,
    UnsureCreateError,
)
from shardfleet.fleet.state import FleetState, Rental, Verdict

log = logging.getLogger(__name__)
_Item = TypeVar("_Item")


class Clock:
    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class Teardown(NamedTuple):
    destroyed: int
    unconfirmed: list[str]  # ids, or labels where a create was never answered
    problem: str | None  # None once a complete listing has shown nothing left


class Machines:
    def __init__(
        self, provider: Provider, state: FleetState, is_ours: Callable[[Machine], bool], clock: Clock
    ) -> None:
        self.provider = provider
        self._state = state
        self._is_ours = is_ours
        self._clock = clock
        self._offers: list[Offer] = []
        self._searched_at: float | None = None

    def listing(self) -> list[Machine]:
        return list(filter(self._is_ours, self.provider.list(self._state.expected_ids)))

    def note(self, listing: Sequence[Machine]) -> None:
        note_listing(self._state, listing, self._clock.now(), self.provider.pace.settle)

    def best_offers(self, count: int) -> list[Offer]:
        """Return the cheapest offers. A search is reused for a while, since providers ration them."""
        now = self._clock.now()
        if self._searched_at is None or now - self._searched_at >= self.provider.pace.search_gap:
            self._searched_at = now
            self._offers = []  # stays empty if the search fails
            self._offers = list(self.provider.offers())
        banned = self._state.banned_hosts
        return choose([offer for offer in self._offers if offer.host not in banned], count)

    def create(self, orders: Sequence[tuple[Rental, Offer, Launch]]) -> list[ProviderError]:
        """Create machines for rentals that are already saved, and drop the rentals that surely got none."""
        errors = _in_parallel(lambda order: self._create(*order), orders)
        for (rental, offer, _), error in zip(orders, errors, strict=True):
            if error and not isinstance(error, UnsureCreateError):
                self._state.rentals.remove(rental)
            spent = offer.host is not None or isinstance(error, OfferGoneError | UnsureCreateError)
            if spent and offer in self._offers:
                self._offers.remove(offer)
        if _any_rejected(errors):
            self._offers = []  # so that it is not asked again before the next search
        return [error for error in errors if error]

    def _create(self, rental: Rental, offer: Offer, launch: Launch) -> None:
        try:
            rental.id = self.provider.create(offer, rental.label, launch)
        except UnsureCreateError as error:
            if error.machine_id:
                rental.id = error.machine_id
                rental.give_up(Verdict.NOT_MADE, error.cause)
            raise
        terms = f" ({offer.gpu}, ${offer.price:.3f}/h)" if offer.price else ""
        log.info("Started machine %s%s.", rental.id, terms)

    def doomed(self) -> list[Rental]:
        """Return the machines to destroy: the least tried first, and among those the most expensive."""
        again_after = self.provider.pace.settle / 4
        waiting = []
        for rental in self._state.open:
            if not (rental.verdict and rental.id):
                continue
            if rental.destroyed_at is None or (rental.listed_at or 0) - rental.destroyed_at >= again_after:
                waiting.append(rental)
        return sorted(waiting, key=lambda rental: (rental.destroy_tries, -(rental.price or 0)))

    def destroy(self, rentals: Sequence[Rental]) -> list[ProviderError]:
        return [error for error in _in_parallel(self._destroy, rentals) if error]

    def _destroy(self, rental: Rental) -> None:
        assert rental.id is not None
        rental.destroy_tries += 1
        self.provider.destroy(rental.id)
        rental.destroyed_at = self._clock.now()
        log.info("Destroyed machine %s (%s).", rental.id, rental.verdict)

    def tear_down(self, between_calls: Callable[[], None] = lambda: None) -> Teardown:
        """Destroy everything, until a complete listing shows nothing or progress stops."""
        pace = self.provider.pace
        touched: set[str] = set()
        progress = (0, 0)  # machines that are gone, and listed ones whose destroy was accepted
        deadline = self._clock.now() + pace.teardown_patience
        while True:
            # Known ids go first: they need no listing, which may be what is broken.
            for rental in self._state.open:
                rental.give_up(Verdict.RELEASED)
            touched.update(rental.id for rental in self._state.open if rental.id)
            errors = self._destroy_doomed(between_calls)
            key_refused = _any_rejected(errors)
            try:
                self.note(self.listing())
                if not self._state.open:
                    return Teardown(len(touched), [], None)
            except ProviderError as error:
                errors.append(error)
                if isinstance(error, RejectedError) and not self.doomed():
                    key_refused = True
            between_calls()
            left = self._state.open
            latest = (len(touched) - len(left), sum(rental.destroyed_at is not None for rental in left))
            if latest > progress:
                progress = latest
                deadline = self._clock.now() + pace.teardown_patience
            untried = any(rental.id and not rental.destroy_tries for rental in left)
            overdue = self._clock.now() >= deadline and not untried
            if overdue or key_refused:
                problem = errors[-1].cause if errors else "the provider still lists them"
                ids = [rental.id or rental.label for rental in left]
                return Teardown(len(touched - set(ids)), ids, problem)
            if not untried:
                self._clock.sleep(pace.teardown_patience / (30 if errors else 120))

    def _destroy_doomed(self, between_calls: Callable[[], None]) -> list[ProviderError]:
        doomed = self.doomed()
        batch = self.provider.pace.batch
        errors: list[ProviderError] = []
        # Machines are destroying themselves meanwhile, and a listing spares the calls for those.
        list_at = self._clock.now() + self.provider.pace.settle / 2
        for start in range(0, len(doomed), batch):
            errors += self.destroy(doomed[start : start + batch])
            between_calls()
            if self._clock.now() >= list_at or _any_rejected(errors):
                break
        return errors


def choose(offers: Sequence[Offer], count: int) -> list[Offer]:
    """Return the first `count` offers. An offer with no host is a pool, and is repeated as needed."""
    chosen: list[Offer] = []
    for offer in offers:
        chosen += [offer] * (count if offer.host is None else 1)
        if len(chosen) >= count:
            break
    return chosen[:count]


def _any_rejected(errors: Sequence[ProviderError | None]) -> bool:
    return any(isinstance(error, RejectedError) for error in errors)


def _in_parallel(call: Callable[[_Item], None], items: Sequence[_Item]) -> list[ProviderError | None]:
    """Make the calls side by side; the provider spaces them to fit its rate limits."""

    def attempt(item: _Item) -> ProviderError | None:
        try:
            call(item)
        except ProviderError as error:
            return error
        return None

    if len(items) <= 1:
        return [attempt(item) for item in items]
    with ThreadPoolExecutor(len(items), thread_name_prefix="fleet") as pool:
        return list(pool.map(attempt, items))
