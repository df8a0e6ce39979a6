"""The words by which the user named the run, so that a suggested command can be pasted as it stands."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from shardfleet.model.text import without_passwords

_SUGGESTION = re.compile(r"(shardfleet ([a-z]+(?: down)?)) RUN\b")


@dataclass
class Invocation:
    flags: Sequence[str] = ()
    files: Sequence[str] = ()  # `run` takes several
    stage: str | None = None  # the file or the output that the text is about
    has_handler: bool = False

    def spelt_out(self, text: str) -> str:
        """`RUN` stays where the command needs a handler, and only the output was given."""

        def in_full(match: re.Match[str]) -> str:
            files = self.files if match[2] == "run" and self.files else filter(None, [self.stage])
            words = without_passwords(shlex.join([*files, *self.flags]))
            rest = text[match.end() :]
            needs_handler = match[2] in ("run", "publish", "try") or rest.startswith(
                (" --changed", " --orphans", " --old-")
            )
            return f"{match[1]} {words}" if words and (self.has_handler or not needs_handler) else match[0]

        return _SUGGESTION.sub(in_full, text)


current = Invocation()


def suggested(command: str) -> str:
    return current.spelt_out(f"  shardfleet {command}")
