"""The little that a controller knows about its run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shardfleet.spec.status import ConsumerState, RunState


@dataclass
class MachineOutput:
    shards: int = 0  # committed, and so past `[checks]`
    counts: dict[str, float] = field(default_factory=dict)


class MachineView(NamedTuple):
    consumers: tuple[ConsumerState, ...] = ()  # loading, idle, busy or quarantined; stale ones are left out
    tally: MachineOutput | None = None
    failures: int = 0  # attempts in a row
    detail: str | None = None  # why a consumer takes no shard


class RunView(NamedTuple):
    state: RunState
    remaining: int  # shards that are queued, or running on the fleet
    machines: Mapping[str, MachineView]  # by label
    exit_status: int | None = None  # set once nothing is left for a fleet to do
    reason: str | None = None
    last_error: str | None = None


class Rules(NamedTuple):
    """The run's keys that the decisions rest on."""

    ramp: tuple[int, ...]
    slots: int = 1  # shards that a machine runs at once
    max_price: float | None = None
    max_spend: float | None = None
    boot_timeout: float = 1200.0
    orphan_timeout: float = 900.0
    outage_patience: float = 3600.0
    stale_after: float = 30.0
    result_timeout: float | None = None  # from ready to a first commit

    @property
    def interval(self) -> float:
        """Seconds between passes, which is also the time between heartbeats."""
        return self.stale_after / 6

    @property
    def lease(self) -> float:
        """Seconds of silence after which another controller may take over."""
        return 4 * self.stale_after
