"""`[quota]`: rates that hold across all hosts, and caps on an output's totals."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardfleet.text.units import parse_duration

CALLS = "calls"
TOKENS = "tokens"
DOLLARS = "dollars"

_AMOUNT = r"\$?\s*(\d{1,3}(?:,\d{3})+|\d[\d_]*(?:\.\d+)?|\.\d+)\s*([kKM]?)"
_LIMIT = re.compile(rf"\s*{_AMOUNT}\s*(?:(?:/|per\s)\s*(.+?))?\s*")
_MULTIPLES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6}
_PERIODS = {
    **dict.fromkeys(["s", "sec", "second"], 1.0),
    **dict.fromkeys(["m", "min", "minute"], 60.0),
    **dict.fromkeys(["h", "hr", "hour"], 3600.0),
    **dict.fromkeys(["d", "day"], 86400.0),
}


class Rate(NamedTuple):
    name: str
    amount: float
    seconds: float


class Quota(NamedTuple):
    rates: tuple[Rate, ...] = ()
    caps: Mapping[str, float] = {}

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.caps, *(rate.name for rate in self.rates)]))


def quota_from(table: Mapping[str, Any]) -> Quota:
    """Each count has a limit, or a list of them. Raises ValueError."""
    rates: dict[tuple[str, float], float] = {}
    caps: dict[str, float] = {}
    for name, given in table.items():
        for limit in given if isinstance(given, list) else [given]:
            amount, seconds = _parse(name, limit)
            if seconds is None:
                caps[name] = min(amount, caps.get(name, math.inf))
            else:
                rates[name, seconds] = min(amount, rates.get((name, seconds), math.inf))
    return Quota(tuple(Rate(name, amount, seconds) for (name, seconds), amount in rates.items()), caps)


def _parse(name: str, limit: object) -> tuple[float, float | None]:
    """The amount, and for a rate its period."""
    refusal = ValueError(
        f'{name!r:.40} is {limit!r:.40}; write a rate, such as "600/min", or a cap on the total, such as 25'
    )
    if isinstance(limit, int | float) and not isinstance(limit, bool) and 0 <= limit < 1e18:
        return limit, None
    match = _LIMIT.fullmatch(limit) if isinstance(limit, str) and len(limit) < 80 else None
    if match is None:
        raise refusal
    digits, multiple, period = match.groups()
    amount = float(re.sub("[,_]", "", digits)) * _MULTIPLES[multiple]
    if period is None:
        return amount, None
    try:
        seconds = _PERIODS.get(period.lower()) or parse_duration(period)
    except ValueError:
        raise refusal from None
    if not (amount > 0 and 0.001 <= seconds <= 366 * 86400):
        raise refusal
    return amount, seconds
