"""What a server's error means for the row and for the run. No I/O."""

import math
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from shardfleet.text.display import one_line

_OUT_OF_CREDIT = {"insufficient_quota", "billing_hard_limit_reached", "billing_not_active"}
_OF_THE_ROW = ("messages", "input", "prompt", "image")  # how the name of a field begins


class Meaning(Enum):
    WAIT = auto()  # which is no failure
    PASSING = auto()  # worth another try
    BAD_ROW = auto()
    BAD_FIELD = auto()  # of the request, apart from its prompt
    NO_SUCH_PATH = auto()
    NO_SUCH_MODEL = auto()
    BAD_KEY = auto()
    NO_CREDIT = auto()


class ErrorReply(NamedTuple):
    status: int
    message: str
    codes: frozenset[str]
    field: str

    @classmethod
    def of(cls, status: int, body: object) -> "ErrorReply":
        """`body` is the reply's `error`, if it has one."""
        error = body if isinstance(body, dict) else {"message": body}
        message = one_line(str(error.get("message") or body or ""))[:500].rstrip(".")
        codes = frozenset(str(error.get(key)) for key in ("code", "type"))
        return cls(status, message, codes, str(error.get("param") or ""))

    def __str__(self) -> str:
        return f"The server answered {self.status}: {self.message}."

    @property
    def meaning(self) -> Meaning:
        if self.status == 402 or self.codes & _OUT_OF_CREDIT:
            return Meaning.NO_CREDIT
        if "model_not_found" in self.codes:
            return Meaning.NO_SUCH_MODEL
        if self.status in (401, 403):
            return Meaning.BAD_KEY
        if self.status == 429:  # OpenAI also sends it for a request that no wait would let through
            return Meaning.BAD_ROW if self.message.startswith("Request too large") else Meaning.WAIT
        if self.status in (408, 409) or self.status >= 500:
            return Meaning.PASSING
        if self.status in (404, 405) or self.status < 400:
            return Meaning.NO_SUCH_MODEL if "model" in self.message.lower() else Meaning.NO_SUCH_PATH
        is_about_length = "context" in self.message.lower() or "context_length_exceeded" in self.codes
        if self.field and not self.field.startswith(_OF_THE_ROW) and not is_about_length:
            return Meaning.BAD_FIELD
        return Meaning.BAD_ROW


def wait_asked_for(headers: Mapping[str, str]) -> float | None:
    """In seconds."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) * unit
            if 0 <= seconds < math.inf:
                return seconds
    return None
