"""Where a process's spending and its calls are set against everyone else's. One thread uses them."""

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardfleet.quota.budget import Allowance
from shardfleet.spec.errors import LedgerError
from shardfleet.spec.quota_keys import Quota
from shardfleet.spec.receipt import Counts
from shardfleet.usercode.setup import QuotaSetup

CLAIMS_LIFE = 10.0  # seconds, unless it is stated again
_MARGIN = 0.02  # of a rate's period, since calls do not all take as long to reach the server


class CapCheck(NamedTuple):
    passed: str | None = None  # the cap that it would pass, in which case nothing has changed
    others_go_on: bool = False  # some other process is making calls


@dataclass
class CallNews:
    """What has become known of earlier calls, by their numbers."""

    measured: dict[int, Counts] = field(default_factory=dict)
    sent_at: dict[int, float] = field(default_factory=dict)


class Books:
    """For a process that is no part of a run, as under `try`. It is alone, and nothing is stored."""

    def __init__(self, quota: Quota) -> None:
        self._quota = quota
        self._next_at = 0.0

    def ask_for(self, allowance: Allowance) -> CapCheck:
        claim = allowance.claim or {}
        return CapCheck(
            next((name for name, cap in self._quota.caps.items() if claim.get(name, 0) > cap), None)
        )

    def state(self, allowance: Allowance) -> CapCheck:
        """Like `ask_for`, for what cannot be refused, since it has been spent or was granted before."""
        return CapCheck()

    def pace(self, wanted: Sequence[tuple[int, Counts]], news: CallNews) -> tuple[int, float]:
        """How many of these calls may begin now, by their estimates, and how long the next must wait."""
        if not (self._quota.rates and wanted):
            return len(wanted), 0
        now = time.monotonic()
        if now < self._next_at:
            return 0, self._next_at - now
        _, amounts = wanted[0]
        periods = max(rate.seconds * amounts.get(rate.name, 0) / rate.amount for rate in self._quota.rates)
        self._next_at = now + periods * (1 + _MARGIN)
        return 1, 0

    def close(self) -> None: ...


class SharedBooks(Books):
    """Spending is stored in the output. Redis has a copy, which the caps are checked against, and the rates."""

    def __init__(self, setup: QuotaSetup) -> None:
        from shardfleet.output.records import records_of
        from shardfleet.output.spend import SpendFiles
        from shardfleet.queue.ledger.client import Ledger
        from shardfleet.queue.ledger.run_ledger import RunLedger

        assert setup.urls is not None
        super().__init__(setup.quota)
        self._records = records_of(setup.output)
        self._files = SpendFiles(self._records)
        self._ledger = RunLedger(Ledger(setup.urls), setup.run_id)
        self._spender = secrets.token_hex(8)
        self._version = 0
        self._version_in_redis = 0
        self._recorded: Counts = {}

    def ask_for(self, allowance: Allowance) -> CapCheck:
        """Redis has the last word, after the file is written. Had it lost its data, others might miss the file."""
        if not self._quota.caps:
            return self.state(allowance)
        check = self._tell_redis(allowance, self._quota.caps)
        if check.passed is None and self._record(allowance):
            check = self._tell_redis(allowance, self._quota.caps)
        return check

    def state(self, allowance: Allowance) -> CapCheck:
        self._record(allowance)
        try:
            return self._tell_redis(allowance, None)
        except LedgerError:  # a copy that is too high is safe, and one that is too low is never gone by
            return CapCheck()

    def _record(self, allowance: Allowance) -> bool:
        """False if the file has it already."""
        from shardfleet.output.spend import Spend

        if allowance.recorded == self._recorded:
            return False
        self._records.confirm(self._ledger.run_id)
        self._version += 1
        self._files.write(self._spender, Spend(version=self._version, amounts=allowance.recorded))
        self._recorded = allowance.recorded
        return True

    def _tell_redis(self, allowance: Allowance, caps: Mapping[str, float] | None) -> CapCheck:
        self._version += 1
        arguments: dict[str, Any] = {
            "spender": self._spender,
            "version": self._version,
            "last_version": self._version_in_redis,
            "amounts": allowance.recorded,
            "claim": allowance.claim,
            "caps": caps,
            "life_ms": round(1000 * CLAIMS_LIFE),
        }
        answer = self._ledger.script("spend", **arguments)
        if "must_read" in answer:
            self._records.confirm(
                self._ledger.run_id
            )  # an empty listing must not come from an unmounted disk
            stored = {spender: spend.model_dump() for spender, spend in self._files.by_spender().items()}
            answer = self._ledger.script("spend", **arguments, stored=stored)
        if "passed" not in answer:
            self._version_in_redis = self._version
        return CapCheck(**answer)

    def pace(self, wanted: Sequence[tuple[int, Counts]], news: CallNews) -> tuple[int, float]:
        if not self._quota.rates:
            return len(wanted), 0
        now = time.monotonic()
        answer = self._ledger.script(
            "pace",
            rates=[
                {"name": name, "amount": amount, "ms": round(1000 * seconds)}
                for name, amount, seconds in self._quota.rates
            ],
            margin=_MARGIN,
            wanted=[{"id": self._id_of(number), "amounts": amounts} for number, amounts in wanted],
            measured={self._id_of(number): amounts for number, amounts in news.measured.items()},
            sent={self._id_of(number): 1000 * (now - at) for number, at in news.sent_at.items()},
        )
        return answer["granted"], answer["wait_ms"] / 1000

    def _id_of(self, number: int) -> str:
        return f"{self._spender}-{number}"

    def close(self) -> None:
        self._ledger.ledger.close()
