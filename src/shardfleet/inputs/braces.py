"""Braces, as a shell expands them."""

import bracex

from shardfleet.spec.errors import UsageError
from shardfleet.text import locations
from shardfleet.text.display import one_line

MOST_EXPANSIONS = 1_000_000


def expanded(pattern: str) -> list[str]:
    """Only the pattern itself, if its braces list nothing or do not pair up."""
    if "{" not in pattern:
        return [pattern]
    literal = pattern.replace("\\", "\\\\").replace("$", "\\$")  # neither means anything in a name
    try:
        names = bracex.expand(literal, limit=MOST_EXPANSIONS)
    except bracex.ExpansionLimitException:
        raise UsageError(
            f"The braces in {one_line(locations.shown(pattern))[:200]} give over {MOST_EXPANSIONS:,} names.",
            "Use a wildcard or a manifest.",
        ) from None
    return list(dict.fromkeys(names))
