"""What the ledger knows that bears on who is at fault for a failure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardfleet.spec.failure import Charge, History

SUSPECT_STREAK = 3  # shards in a row that fail on one seat before the seat is doubted
HOSTS_ASKED = 8  # for an input, before it is the shard's fault that none could have it


class Peer(NamedTuple):
    """Another consumer that is alive and able to take shards."""

    seat: str
    streak: int  # failures since its last success
    done: int = 0
    failed: int = 0
    host: str = ""


@dataclass(frozen=True)
class Scene:
    """The facts needed to assign blame. A seat is a consumer's GPUs, or its slot on a host with none."""

    now: float
    seat: str
    suspects: Sequence[str]  # shards that failed here, and only here, since this seat's last success
    peers: Sequence[Peer]
    refunds: Mapping[str, float]  # seat -> when it was quarantined
    host: str = ""  # consumers under one supervisor share their disks and credentials

    def charges(self, history: History) -> list[Charge]:
        return [charge for charge in history.charges if charge.at > self.refunds.get(charge.seat, 0)]

    def failed_elsewhere(self, history: History) -> bool:
        return any(charge.seat != self.seat for charge in self.charges(history))

    def has_other_host(self, refused_by: Sequence[str]) -> bool:
        return len(refused_by) < HOSTS_ASKED and any(peer.host not in refused_by for peer in self.peers)

    @property
    def doubted(self) -> bool:
        """This seat keeps failing while another does not."""
        return len(self.suspects) >= SUSPECT_STREAK and any(p.streak < SUSPECT_STREAK for p in self.peers)


class ProgressTally(NamedTuple):
    done: int
    left: int  # neither done nor parked
    retried: int  # parked once, and queued again by `retry`
    charged: int
