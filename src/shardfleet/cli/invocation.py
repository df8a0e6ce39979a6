"""The words by which the user named the run, so that a suggested command can be pasted as it stands."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from shardfleet.text.passwords import has_password
from shardfleet.text.redaction import secrets_in, without_values

_SUGGESTION = re.compile(r"shardfleet ([a-z]+(?: down| up)?) RUN\b([^`\n]*)")
_NEEDS_HANDLER = ("run", "plan", "publish", "try", " --changed", " --orphans", " --old-code")


def _as_typed(word: str) -> str | None:
    """A word for a shell, with a variable in place of its secret value. None if it holds another secret."""
    variables = {value: name for value, name in secrets_in(os.environ).items() if os.environ[name] == value}
    values = "|".join(map(re.escape, sorted(variables, key=len, reverse=True)))
    parts = re.split(f"({values})", word) if variables else [word]
    rest = "".join(parts[::2])
    if has_password(rest) or without_values(rest) != rest:
        return None
    quoted = (
        f'"${variables[part]}"' if at % 2 else shlex.quote(part) for at, part in enumerate(parts) if part
    )
    return "".join(quoted) or "''"


def _without_step(words: list[str]) -> list[str]:
    at = words.index("--step") if "--step" in words else len(words)
    return words[:at] + words[at + 2 :]


@dataclass
class Invocation:
    flags: Sequence[str] = ()
    files: Sequence[str] = ()  # `run` takes several
    stage: str | None = None  # the file or the output that the text is about
    has_handler: bool = False
    run_flags: Sequence[str] = ()  # that are no keys of the run, and that another `run` should have too

    trial_flags: Sequence[str] = ()  # which an answer to a question must keep, or it would do the whole run

    def spelt_out(self, text: str) -> str:
        """Put the user's own words in the place of RUN. Where that cannot be done, say which to give."""
        return _SUGGESTION.sub(lambda match: self._command(match[1], match[2]), text)

    def _command(self, name: str, rest: str) -> str:
        words = [self.stage] if self.stage else []
        if name == "run":
            words = [*(self.files or words), *self.flags, *self.run_flags]
        else:
            words += self.flags
        if rest.startswith((" --redo-changed", " --keep-changed", " --orphans delete")):
            words += self.trial_flags
        if rest.startswith(" --step "):  # another step is meant
            words = _without_step(words)
        typed = [_as_typed(word) for word in words]
        needs_handler = name in _NEEDS_HANDLER or rest.startswith(_NEEDS_HANDLER)
        if typed and None not in typed and (self.has_handler or not needs_handler):
            return f"shardfleet {name} {' '.join(filter(None, typed))}{rest}"
        named_by = "the same run file and flags" if self.has_handler else "the run's file or flags"
        return f"Give `{name}` {named_by}" + (f", and{rest}" if rest else "")


current = Invocation()


def suggested(command: str) -> str:
    return current.spelt_out(f"  shardfleet {command}")
