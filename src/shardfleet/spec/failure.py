"""What went wrong with a shard, and what the ledger remembers of its tries."""

import os
import re

from pydantic import BaseModel

from shardfleet.spec.errors import Cause


def summary_of(error: str) -> str:
    """The line of a traceback that names the exception, or the first line of any other text."""
    lines = error.strip().splitlines() or [""]
    frames = [number for number, line in enumerate(lines) if line.startswith('  File "')]
    if not (lines[0].startswith("Traceback") and frames):
        return lines[0][:300]
    unindented = (line for line in lines[frames[-1] :] if not line.startswith(" "))
    return next(unindented, lines[-1])[:300]


class Fault(BaseModel):
    """One try that ended without an output."""

    cause: Cause
    error: str  # the traceback, where there is one
    log: str = ""

    @property
    def summary(self) -> str:
        return summary_of(self.error)


class Charge(BaseModel):
    seat: str
    at: float


class History(BaseModel):
    """Times are the ledger's. Only the holder of a shard's lease writes its history."""

    charges: list[Charge] = []
    ooms: int = 0
    excused_since: float | None = None  # when it first had to wait for GPU memory or disk
    not_before: float = 0
    interruptions: int = 0  # by a SIGTERM to the handler, or by the sidecar's death
    alone: bool = False  # it may take the process down, so nothing runs beside it
    refused_by: list[str] = []  # hosts that could not have its input


class Failure(Fault):
    """A shard that was given up on, with its last fault."""

    shard: str
    attempts: int
    consumer: str | None = None


def place_of(error: str) -> str | None:
    """The deepest frame of a traceback that is not in an installed package, such as "embed.py, line 12"."""
    for file, line in reversed(re.findall(r'(?m)^  File "(.*)", line (\d+)', error)):
        if "-packages/" not in file and "/lib/python" not in file:
            return f"{os.path.basename(file)}, line {line}"
    return None
