"""Rows of JSON Lines, CSV and TSV."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from shardfleet.model.errors import UsageError
from shardfleet.model.rows import TableKeys
from shardfleet.model.text import binary_format, encoding_of, one_line
from shardfleet.tables import base
from shardfleet.tables.base import Block, RowFile, Span, Unreadable
from shardfleet.tables.dialect import HEAD_LINES, dialect_of
from shardfleet.tables.records import BadLine, records_of, with_quoting

_HEAD_BYTES = 256 * 1024
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_NOT_TEXT = Unreadable("It holds bytes that are not text in this file's encoding. Save the file as UTF-8.")
_decode_json = json.JSONDecoder().decode


def _codec_of(head: bytes, *, is_table: bool) -> str:
    """One that leaves a byte-order mark in the text, so that reading can start anywhere."""
    encoding = encoding_of(head)
    if encoding in ("utf-16", "utf-32"):
        return f"{encoding}-{'le' if head[0] == 0xFF else 'be'}"
    if encoding == "utf-8" and is_table and not head.isascii():
        text = codecs.utf_8_decode(head, "surrogateescape")[0]
        if not text.isascii() and _STRAY_BYTE.sub("", text).isascii():
            return "cp1252"  # what Excel writes in western Europe and the Americas
    return encoding.removesuffix("-sig")


class _Lines:
    """A span's lines. `position` and `number` are those of the next one."""

    def __init__(self, text: io.TextIOWrapper, span: Span) -> None:
        self._text, self._end = text, span.end
        self.position, self.number = span.start, span.line
        self.flaw: Unreadable | None = None  # of a line that has been given, until its reader clears this

    def __iter__(self) -> Iterator[str]:
        read, codec, errors = self._text.readline, self._text.encoding, self._text.errors or "strict"
        is_narrow, limit = codec in ("utf-8", "cp1252"), base.MAX_LINE_CHARACTERS
        while self.position != self._end and (line := read(limit)):
            self.number += 1
            if is_narrow and line.isascii():
                self.position += len(line)
            else:
                self.position += len(line.encode(codec, errors))
                self.flaw = _NOT_TEXT if _STRAY_BYTE.search(line) else self.flaw
                line = line.lstrip("\ufeff")  # joined files have one in the middle too
            if len(line) >= limit - 1 and line[-1] not in "\r\n":
                self.flaw = Unreadable(f"It is over the limit of {limit:,} characters.")
                while line and line[-1] not in "\r\n":
                    self.position += len((line := read(limit)).encode(codec, errors))
                line = "?\n"
            if line != "\x1a":  # how DOS tools end a file
                yield line


class TextTable:
    def __init__(self, file: RowFile, keys: TableKeys) -> None:
        self._file = file
        with file.stream() as stream:
            head = stream.read(_HEAD_BYTES)
        if kind := binary_format(head):
            raise UsageError(
                f"{one_line(file.path)} cannot be read as {file.format.upper()}: it is {kind}.",
                "Give it the suffix of what it is, or convert it to Parquet, JSON Lines or CSV.",
            )
        self._codec = _codec_of(head, is_table=file.format != "jsonl")
        text = codecs.getincrementaldecoder(self._codec)("replace").decode(head).lstrip("\ufeff")
        self._dialect = None
        if file.format != "jsonl":
            csv.field_size_limit(max(csv.field_size_limit(), base.MAX_LINE_CHARACTERS))
            lines = list(islice(io.StringIO(text, newline=""), HEAD_LINES))
            whole = lines[:-1] if len(head) == _HEAD_BYTES and len(lines) > 1 else lines
            with self._naming_the_file():
                dialect = dialect_of(whole, keys, "\t" if file.format == "tsv" else ",")
                self._dialect = with_quoting(whole, dialect)
        elif re.match(r"\s*(\[|\{\s*[\r\n])", text) and not re.search(r"^\{.*\}\s*$", text, re.MULTILINE):
            raise UsageError(
                f"{one_line(file.path)} does not have one JSON object on each line.",
                '`jq -c ".[]"` converts an array, and `jq -c .` objects that span lines.',
            )

    @property
    def columns(self) -> list[str] | None:
        """If the file states them."""
        return [name for name in self._dialect.names if name is not None] or None if self._dialect else None

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except BadLine as bad:
            raise UsageError(f"{one_line(self._file.path)}, line {bad.line}: {bad.cause}", bad.fix) from None
        except UnicodeError as error:
            raise self._file.damaged(error) from None

    @contextmanager
    def _lines(self, span: Span) -> Iterator[_Lines]:
        errors = "surrogateescape" if self._codec in ("utf-8", "cp1252") else "strict"
        with self._file.stream(span.start) as stream, self._naming_the_file():
            yield _Lines(io.TextIOWrapper(stream, self._codec, errors, newline=""), span)

    def _records(self, lines: _Lines) -> Iterator[tuple[int, Any]]:
        """Those of JSON Lines are still text."""
        if self._dialect is None:
            return ((lines.number - 1, line) for line in lines if line and not line.isspace())
        rest = iter(lines)
        for _ in islice(rest, max(self._dialect.above + 1 - lines.number, 0)):
            lines.flaw = None
        return records_of(rest, self._dialect, lines.number)

    def close(self) -> None:
        """It holds nothing open between reads."""

    def cut(self, per_shard: int) -> Iterator[Span]:
        def ends() -> Iterator[tuple[int, int]]:
            with self._lines(Span()) as lines:
                for _ in self._records(lines):
                    yield lines.position, lines.number

        return base.cut_every(ends(), per_shard)

    def read(self, span: Span) -> Iterator[Block]:
        return base.in_blocks(self._rows(span))

    def _rows(self, span: Span) -> Iterator[tuple[int, Any, int]]:
        with self._lines(span) as lines:
            for number, record in self._records(lines):
                if lines.flaw:
                    record, lines.flaw = lines.flaw, None
                elif type(record) is str:
                    record = _parsed(record)
                elif type(record) is BadLine:
                    record = Unreadable(f"{record.cause[0].upper()}{record.cause[1:]} {record.fix}")
                yield number, record, lines.position - span.start


def _parsed(line: str) -> dict[str, Any] | Unreadable:
    try:
        value = _decode_json(line)
    except (ValueError, RecursionError) as error:
        return Unreadable(f"It is not JSON ({getattr(error, 'msg', 'too large').removesuffix(' at')}).")
    return value if type(value) is dict else Unreadable("It is JSON, but not an object.")
