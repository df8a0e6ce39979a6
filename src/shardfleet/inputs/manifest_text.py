"""A manifest's bytes as lines of text, in whatever encoding it was saved."""

import io
import re
from collections.abc import Callable, Iterator
from functools import partial

from shardfleet.model.errors import UsageError
from shardfleet.model.job import MAX_FIELDS_BYTES
from shardfleet.model.text import binary_format, encoding_of
from shardfleet.tables.records import BadLine

_MAX_LINE = 8 * MAX_FIELDS_BYTES  # leaves room for JSON's escapes
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_STARTS_AS_UTF_8 = re.compile(rb"[\0-\x7f]*([\xc2-\xdf]|[\xe0-\xf4][\x80-\xbf])[\x80-\xbf]")
_SAVE_AS = "Save it as CSV or JSON Lines, in UTF-8."


def lines_in(data: bytes, subject: str) -> Callable[[], Iterator[str]]:
    """A function that streams the lines, with their line ends."""
    if kind := binary_format(data):
        raise UsageError(f"{subject} is {kind}.", _SAVE_AS)
    return partial(_lines, data, _encoding(data))


def _encoding(data: bytes) -> str:
    import chardet

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1, compat_names=False)
    if found["encoding"] == "cp1252" and _STARTS_AS_UTF_8.match(data):
        return "utf-8"  # with a stray byte, which is then refused: Windows-1252 would garble every accent
    # chardet takes `BMW.wav` for a bitmap, and some short UTF-16 for ASCII.
    return encoding_of(data) if found["encoding"] in (None, "ascii") else str(found["encoding"])


def _lines(data: bytes, encoding: str) -> Iterator[str]:
    text, number = io.TextIOWrapper(io.BytesIO(data), encoding, newline=""), 1
    try:
        while line := text.readline(_MAX_LINE):
            if len(line) == _MAX_LINE:
                raise BadLine(number, f"it is over {_MAX_LINE:,} characters long.", "Write one shard a line.")
            if "\0" in line:
                raise BadLine(number, "it holds bytes that are not text.", _SAVE_AS)
            # Joined files have a byte-order mark in the middle, and DOS tools end a file with Ctrl-Z.
            yield line.lstrip("\ufeff").rstrip("\x1a")
            number += 1
    except UnicodeDecodeError as error:
        cause = f"it is not {encoding[:6].strip('-').upper()} like the rest."
        raise BadLine(number + error.object.count(b"\n", 0, error.start), cause, _SAVE_AS) from None
