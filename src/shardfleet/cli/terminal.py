"""Logs on stderr and results on stdout. Nothing that users wrote is read as markup or control codes."""

import logging
import os
import sys
from collections.abc import Iterable

from shardfleet.cli import invocation
from shardfleet.text.display import printable
from shardfleet.text.redaction import redact


def tell(text: str) -> None:
    """A suggested command is spelt out after the masking, which would break it."""
    print(printable(invocation.current.spelt_out(redact(text))), file=sys.stderr, flush=True)


def show(lines: Iterable[str]) -> None:
    try:
        print(printable("\n".join(lines)), flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _ToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(self.format(record))


def start_logging() -> None:
    logger = logging.getLogger("shardfleet")
    logger.addHandler(_ToTerminal())
    logger.setLevel(logging.DEBUG if os.environ.get("SHARDFLEET_DEBUG") else logging.INFO)
    logger.propagate = False
