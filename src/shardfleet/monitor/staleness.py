"""What to do about a consumer that has gone silent."""

import math
from collections.abc import Sequence
from typing import Literal

from shardfleet.queue.ledger.run_ledger import Silent
from shardfleet.spec import backoff

Step = Literal["wait", "supervisor", "provider", "given_up", "forget"]

RESTART_BUDGET = 5
BUDGET_WINDOW = 1800.0
SUPERVISOR_PATIENCE = 4.0
LARGE_FLEET = 8


def recent(restarts: Sequence[float], now: float) -> list[float]:
    return [at for at in restarts if now - at < BUDGET_WINDOW]


def fleet_went_silent(silent: Sequence[Silent], consumers: int) -> bool:
    """When most of a large fleet goes quiet together, the network is the likelier fault. For a while."""
    lately = [one for one in silent if one.overdue < 4 * one.consumer.stale_after]
    lately_alive = consumers - len(silent) + len(lately)
    return consumers >= LARGE_FLEET and lately_alive > 2 and len(lately) > lately_alive / 2


def next_step(silent: Silent, now: float, *, has_provider: bool) -> Step | None:
    """What to do about it now. None leaves things as they are."""
    step = silent.order.step if silent.order else None
    if silent.overdue > max(10 * silent.consumer.stale_after, 600):
        return "forget"
    if silent.order and step == "supervisor":
        return "provider" if has_provider and now - silent.order.at > SUPERVISOR_PATIENCE else None
    if step == "provider":
        return None
    restarts = recent(silent.restarts, now)
    if len(restarts) >= RESTART_BUDGET:
        return None if step == "given_up" else "given_up"
    wait = backoff.delay(len(restarts) - 1, silent.consumer.stale_after, math.inf)
    if restarts and now - restarts[-1] < wait:
        return None if step == "wait" else "wait"
    return "supervisor"
