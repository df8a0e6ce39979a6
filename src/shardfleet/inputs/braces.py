"""Braces, as a shell expands them."""

import math
import re

from braceexpand import braceexpand

from shardfleet.spec.errors import UsageError
from shardfleet.text import locations
from shardfleet.text.display import one_line

MOST_EXPANSIONS = 1_000_000
_GROUP = re.compile(r"\{(?:-?(\d{1,30})\.\.-?(\d{1,30})(?:\.\.-?(\d{1,30}))?|([^{}]*))\}")


def _choices(group: re.Match[str]) -> int:
    first, last, step, listed = group.groups()
    if listed is None:
        span = int(first) + int(last) if "-" in group[0] else abs(int(last) - int(first))
        return span // (int(step or 1) or 1) + 1
    return MOST_EXPANSIONS + 1 if re.search(r"\d{31}", listed) and ".." in listed else listed.count(",") + 1


def expanded(pattern: str) -> list[str]:
    """Only the pattern itself, if its braces list nothing or do not pair up."""
    if "{" not in pattern:
        return [pattern]
    # Counted first, since the library builds every range before it gives the first name.
    if math.prod(map(_choices, _GROUP.finditer(pattern))) > MOST_EXPANSIONS:
        raise UsageError(
            f"The braces in {one_line(locations.shown(pattern))[:200]} give over {MOST_EXPANSIONS:,} names.",
            "Use a wildcard or a manifest.",
        )
    try:
        return list(dict.fromkeys(braceexpand(pattern, escape=False)))
    except ValueError:
        return [pattern]
