"""Growing a fleet: a batch at a time, within the budget, with each label saved before it is used."""

from collections.abc import Callable
from typing import NamedTuple

from shardfleet.fleet import labels, ramp, spend
from shardfleet.fleet.machines import Clock, Machines
from shardfleet.fleet.providers.base import Launch, Offer, ProviderError, RejectedError
from shardfleet.fleet.state import FleetState, Rental
from shardfleet.fleet.view import Rules, RunView
from shardfleet.text.units import show_duration


class Growth(NamedTuple):
    more_to_come: bool = False
    out_of_budget: bool = False
    dead_end: str | None = None  # why a fleet with no machine will get none


class Renter:
    def __init__(
        self,
        state: FleetState,
        rules: Rules,
        machines: Machines,
        launch: Callable[[str], Launch],
        save: Callable[[], bool],
        clock: Clock,
    ) -> None:
        self.shortage: str | None = None  # why there are fewer machines than are wanted
        self._state = state
        self._rules = rules
        self._machines = machines
        self._launch = launch
        self._save = save
        self._clock = clock
        self._supplied_at = clock.now()

    def grow(self, run: RunView, budget: spend.Budget) -> Growth:
        state = self._state
        speed = spend.speed(state, self._clock.now())
        lacking = ramp.machines_to_rent(state, self._rules, run, speed.shards_per_second, speed.boot_seconds)
        if not ramp.machines_wanted(state, self._rules, run) or any(r.listed_at for r in state.serving):
            self._supplied_at = self._clock.now()
            if not lacking:
                self.shortage = None
        elif not lacking and not state.serving:
            self.shortage = "machines that were given up are still listed"
        if not lacking:
            return Growth(dead_end=self._dead_end([]))
        try:
            offers = self._machines.best_offers(min(lacking, self._machines.provider.pace.batch))
        except ProviderError as error:
            self.shortage = error.cause
            return Growth(dead_end=self._dead_end([error]))
        if not offers:
            if not self.shortage:
                self.shortage = f"no offer matches [fleet]. {self._machines.provider.search_terms}".strip()
            return Growth(dead_end=self._dead_end([]))
        offers = offers[: spend.affordable(state, budget, offers, speed, self._clock.now())]
        if not offers:
            self.shortage = "max_spend leaves no room for another machine"
            return Growth(out_of_budget=not state.open)
        before = len(state.rentals)
        errors = self._rent(offers)
        self.shortage = errors[-1].cause if errors else None
        more_to_come = lacking > len(offers) and len(state.rentals) > before
        return Growth(more_to_come, dead_end=self._dead_end(errors))

    def _rent(self, offers: list[Offer]) -> list[ProviderError]:
        state = self._state
        now = self._clock.now()
        orders = []
        for offer in offers:
            label = labels.new_label(state.run_id)
            rental = Rental(label=label, host=offer.host, gpu=offer.gpu, price=offer.price, requested_at=now)
            orders.append((rental, offer, self._launch(label)))
            state.rentals.append(rental)
        if not self._save():
            del state.rentals[-len(orders) :]
            return []
        errors = self._machines.create(orders)
        self._save()
        return errors

    def _dead_end(self, errors: list[ProviderError]) -> str | None:
        """Say why to stop trying, if the fleet has no machine and will get none."""
        if any(rental.id for rental in self._state.serving):
            return None
        for error in errors:
            if isinstance(error, RejectedError):
                return str(error)
        if self._clock.now() - self._supplied_at < self._rules.boot_timeout:
            return None
        return (
            f"No machine could be had in {show_duration(self._rules.boot_timeout)}: {self.shortage}\n"
            "Try again later, widen gpu_types or [fleet.filter], or raise max_price."
        )
