"""Other people's text on its way to a terminal or a message."""

import difflib
import re
from collections.abc import Iterable, Sequence

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")


def printable(text: str) -> str:
    """Several lines that cannot steer a terminal."""
    text = _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """One line that cannot steer a terminal or pass for another line."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text).replace("\n", "\\n")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing."""
    nearest = difflib.get_close_matches(word.lower().replace("-", "_"), list(choices), n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else ""


def some_of(names: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(one_line(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
