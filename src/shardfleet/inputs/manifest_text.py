"""A manifest's bytes as lines of text, in whatever encoding it was saved."""

import codecs
import io
import os
from collections.abc import Iterator
from typing import IO

from shardfleet.inputs.dialect import BadLine
from shardfleet.model import locations
from shardfleet.model.errors import UsageError
from shardfleet.model.job import MAX_FIELDS_BYTES
from shardfleet.model.text import binary_format, encoding_of, one_line
from shardfleet.storage import open_store

_CHUNK = 256 * 1024
_MAX_LINE = 8 * MAX_FIELDS_BYTES  # leaves room for JSON's escapes
_SAVE_AS = "Save it as CSV or JSON Lines, in UTF-8."


def manifest_lines(location: str) -> Iterator[str]:
    """Stream the lines, each ending in a plain newline."""
    folder, name = locations.split(location)
    if location.endswith("/") or folder == "s3:/" or os.path.isdir(location):
        raise UsageError(
            f"The manifest {one_line(location)} is a folder.", "To take every file in it, use `input`."
        )
    store = open_store(folder)
    if store.stat(name) is None:
        raise UsageError(
            f"The manifest {one_line(location)} does not exist.",
            "Give the path of a file. A relative path in a run file starts at that file's folder.",
        )
    with store.open(name) as stream:
        encoding = _encoding(stream, location)
    with store.open(name) as stream:
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape" if encoding == "cp1252" else None)
        number = 0
        while line := text.readline(_MAX_LINE):
            number += 1
            if len(line) == _MAX_LINE:
                raise BadLine(number, f"it is over {_MAX_LINE:,} characters long.", "Write one shard a line.")
            if "\0" in line or (encoding == "cp1252" and _has_stray_byte(line)):
                raise BadLine(number, "it holds bytes that are not text.", _SAVE_AS)
            # Joined files have a byte-order mark in the middle, and DOS tools end a file with Ctrl-Z.
            yield line.lstrip("\ufeff").rstrip("\n\x1a") + "\n"


def _has_stray_byte(line: str) -> bool:
    return not line.isascii() and any("\udc80" <= character <= "\udcff" for character in line)


def _encoding(stream: IO[bytes], location: str) -> str:
    """Reads to the end, since the only accent may be on the last line."""
    chunk = stream.read(_CHUNK)
    if kind := binary_format(chunk):
        raise UsageError(f"The manifest {one_line(location)} is {kind}.", _SAVE_AS)
    encoding = encoding_of(chunk)
    decoder = codecs.getincrementaldecoder(encoding)()
    line, plain_so_far = 1, True
    while True:
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            if encoding == "utf-8" and plain_so_far and before.isascii():
                return "cp1252"  # what Excel writes in western Europe and the Americas
            line += before.count(b"\n")
            raise BadLine(
                line, f"it is not {encoding[:6].strip('-').upper()} like the rest.", _SAVE_AS
            ) from None
        if not chunk:
            return encoding
        line, plain_so_far = line + text.count("\n"), plain_so_far and text.isascii()
        chunk = stream.read(_CHUNK)
