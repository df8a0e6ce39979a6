"""The queues of one run."""

from dataclasses import dataclass
from typing import Any

# One queue per delay, because a message with its own TTL waits behind longer ones. A longer wait is several hops.
DELAYS = (0.25, 1.0, 5.0, 30.0)
_TEN_YEARS_MS = 10 * 365 * 86400 * 1000
_ONE_WEEK_MS = 7 * 86400 * 1000
# Having no consumers, they look unused in a live run too. One that expires there is declared again.
_DELAYS_KEPT_MS = 5 * _ONE_WEEK_MS

# Attempts and time limits are the ledger's job, so the broker's are set out of the way. The values that look like
# "no limit" (0, -1) expire or drop at once on some versions.
_QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 1_000_000_000}


@dataclass(frozen=True)
class Queues:
    run_id: str

    @property
    def work(self) -> str:
        return f"shardfleet.{self.run_id}.work"

    @property
    def dead(self) -> str:
        return f"shardfleet.{self.run_id}.dead"

    @property
    def delayed(self) -> dict[float, str]:
        return {delay: f"shardfleet.{self.run_id}.delay-{round(delay * 1000)}ms" for delay in DELAYS}

    def after(self, seconds: float) -> str:
        """The queue that returns a message to `work` nearest to `seconds` from now, without going far past."""
        if seconds <= 0:
            return self.work
        return self.delayed[max((delay for delay in DELAYS if delay <= seconds), default=DELAYS[0])]

    @property
    def arguments(self) -> dict[str, dict[str, Any]]:
        back_to_work = {
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": self.work,
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        }
        arguments = {
            self.work: _QUORUM | {"x-consumer-timeout": _TEN_YEARS_MS, "x-expires": _ONE_WEEK_MS},
            self.dead: _QUORUM | {"x-expires": _ONE_WEEK_MS},
        }
        for delay, name in self.delayed.items():
            timing = {"x-message-ttl": round(delay * 1000), "x-expires": _DELAYS_KEPT_MS}
            arguments[name] = _QUORUM | back_to_work | timing
        return arguments
