"""Progress bars redraw one line. In a log each redraw would be a line of its own, so few are kept."""

import re

_RETURN = re.compile(r"\r|\x1b\[A")  # the second is how a nested bar goes back up
_BETWEEN_SAMPLES = 30.0
_LONGEST = 4096


def _last_drawn(line: str) -> str:
    """With its newline, or nothing if it was wiped."""
    *before, last = _RETURN.split(line.rstrip("\r"))
    return f"{last}\n" if last.strip() or not before else ""


def as_last_drawn(text: str) -> str:
    lines = text.removesuffix("\n").split("\n")
    return "".join(map(_last_drawn, lines)) if _RETURN.search(text) else text


class Redraws:
    """Holds back a line that is being redrawn. It is let through when it ends, and now and then before.

    An unfinished word is held back too, since half a password cannot be masked.
    """

    def __init__(self, now: float) -> None:
        self._held = ""
        self._sampled = now

    def take(self, text: str, now: float) -> str:
        ended, newline, line = (self._held + text).rpartition("\n")
        shown = as_last_drawn(ended + newline)
        if not _RETURN.search(line):
            word = line[-_LONGEST:].rpartition(" ")[2]
            self._held = word if len(word) < _LONGEST else ""
            return shown + line.removesuffix(self._held)
        self._held = line[max(line.rstrip("\r").rfind("\r"), 0) :]
        if len(self._held) > _LONGEST or now - self._sampled > _BETWEEN_SAMPLES:
            self._sampled = now
            return shown + self.flush()
        return shown

    def flush(self) -> str:
        held, self._held = self._held, ""
        return as_last_drawn(held)
