"""How many machines to have, and whether a step of the ramp has earned the next. No I/O."""

import math
from typing import NamedTuple

from shardfleet.fleet.state import FleetState, Rental, Verdict
from shardfleet.fleet.view import Rules, RunView
from shardfleet.spec.status import RunState
from shardfleet.text.units import plural

# One bad shard or one bad host proves nothing about the recipe.
_STRIKES = 3
_NOT_LOST = (None, Verdict.RELEASED, Verdict.NOT_MADE)


class Gate(NamedTuple):
    proven: int  # machines of this step that have committed a shard
    needed: int
    failure: str | None

    @property
    def passed(self) -> bool:
        return self.failure is None and self.proven >= self.needed


def step_size(state: FleetState, rules: Rules) -> int:
    return rules.ramp[min(state.step, len(rules.ramp) - 1)]


def gate(state: FleetState, rules: Rules) -> Gate:
    """Judge the present step. It passes once half of the machines that it adds have committed a shard."""
    step = min(state.step, len(rules.ramp) - 1)
    added = rules.ramp[step] - (rules.ramp[step - 1] if step else 0)
    needed = math.ceil(added / 2)
    rented = [rental for rental in state.rentals if rental.requested_at >= state.step_started_at]
    unproven = [rental for rental in rented if not rental.tally.shards]
    proven = len(rented) - len(unproven)
    lost = [rental for rental in unproven if rental.verdict not in _NOT_LOST]
    failures = sum(rental.failures for rental in unproven)

    failure = None
    if step == 0 and not proven:
        # The handler has never worked on this fleet, so it is blamed before the host is.
        fatal = (Verdict.NO_IMAGE, Verdict.NO_LOAD, Verdict.NO_RESULT, Verdict.QUARANTINED)
        failure = next((_describe_loss(rental) for rental in lost if rental.verdict in fatal), None)
        if failure is None and failures >= _STRIKES * added:
            failure = f"{plural(failures, 'attempt')} failed and no shard was committed."
    if failure is None and len(lost) >= max(_STRIKES, added) and len(lost) > 2 * proven:
        failure = (
            f"{len(lost)} machines were lost before their first shard. The last: {_describe_loss(lost[-1])}"
        )
        if not any(rental.heard for rental in rented):
            failure += (
                "\nNo consumer was ever heard from. Check that the image's `python` has shardfleet[s3], "
                "and that the servers' ports are open."
            )
    return Gate(proven, needed, failure)


def _describe_loss(rental: Rental) -> str:
    text = f"machine {rental.id or rental.label}: {rental.verdict}"
    if rental.detail:
        text += f": {rental.detail}"
    if rental.verdict is Verdict.NO_IMAGE:
        text += "\nCheck the name and tag of `image` in [fleet], and that the provider may pull it."
    return text


def machines_wanted(state: FleetState, rules: Rules, run: RunView) -> int:
    if run.state == RunState.PAUSED:
        return 0
    return min(step_size(state, rules), math.ceil(run.remaining / rules.slots))


def machines_to_rent(
    state: FleetState, rules: Rules, run: RunView, shards_per_second: float | None, boot_seconds: float | None
) -> int:
    wanted = machines_wanted(state, rules, run)
    if shards_per_second and boot_seconds:
        # What the present fleet finishes while a new machine boots is no work for that machine.
        wanted = min(wanted, math.ceil((run.remaining - shards_per_second * boot_seconds) / rules.slots))
    # A machine holds its place until a listing shows it gone, and so does an unanswered create.
    return max(0, wanted - len(state.open))


def surplus(state: FleetState, rules: Rules, run: RunView, now: float) -> list[Rental]:
    """Return the machines to release. One that holds a shard is never among them."""
    serving = state.serving
    spare = []
    for rental in serving:
        is_booting = rental.ready_at is None and bool(rental.id)
        # Heartbeats lag, so idleness has to last for two of them.
        is_idle = rental.idle_since is not None and now - rental.idle_since >= 2 * rules.interval
        if is_booting or is_idle:
            spare.append(rental)
    spare.sort(key=lambda rental: (rental.ready_at is not None, -(rental.price or 0)))
    return spare[: max(0, len(serving) - machines_wanted(state, rules, run))]
