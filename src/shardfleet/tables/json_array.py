"""Rows of a JSON array of objects, of which only a few are in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from shardfleet.spec.errors import UsageError
from shardfleet.tables import base
from shardfleet.tables.base import Block, Span, Table
from shardfleet.tables.records import BadLine
from shardfleet.tables.text import JSON, DoubledKeyError, Record, unreadable
from shardfleet.tables.text_file import STRAY_BYTE, TextFile, not_in_encoding

_SPACE = re.compile("[ \t\r\n\ufeff]*")
_READ_CHARACTERS = 256 * 1024
_LENIENT = json.JSONDecoder()


class _Scanner:
    """Takes punctuation and JSON values off the front of a stream. `position` is in bytes."""

    def __init__(self, stream: IO[str], encoding: str, position: int) -> None:
        self._stream = stream
        self._encoding = encoding
        self.position = position
        self._buffer = ""
        self._at = 0

    def _read_more(self) -> bool:
        """Read at least as much again as is waiting, so that a long value is parsed only a few times."""
        waiting = self._buffer[self._at :]
        more = self._stream.read(max(_READ_CHARACTERS, len(waiting)))
        self._buffer = waiting + more
        self._at = 0
        return bool(more)

    def _take_to(self, end: int) -> str:
        text = self._buffer[self._at : end]
        self._at = end
        self.position += len(text.encode(self._encoding, "surrogateescape"))
        return text

    def peek(self) -> str:
        """Return the next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space is not None
            self._take_to(space.end())
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take_mark(self) -> str:
        mark = self.peek()
        self._take_to(self._at + len(mark))
        return mark

    def take_value(self) -> str:
        """Return the next value's text. Raises ValueError if no whole value follows."""
        self.peek()
        while True:
            is_last_try = len(self._buffer) - self._at > base.MAX_LINE_CHARACTERS
            try:
                _, end = _LENIENT.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                if is_last_try or not self._read_more():
                    raise ValueError(error.msg.removesuffix(" at")) from None
                continue
            if end < len(self._buffer):  # a number at the buffer's end might have more digits
                return self._take_to(end)
            if not self._read_more():
                return self._take_to(len(self._buffer))


class JsonArrayTable(Table):
    """A row's place is its number in the array, from 1."""

    def __init__(self, text: TextFile) -> None:
        self._text = text
        if not text.head.lstrip().startswith("["):
            raise UsageError(
                f"{text.file.name} is not a JSON array.",
                'For one object a line, set format = "jsonl" in [rows]. `jq .data` takes an array out of an object.',
            )

    def cut(self, per_shard: int) -> Iterator[Span]:
        return base.cut_every(((end, number + 1) for number, _, end in self._elements(Span())), per_shard)

    def records(self, span: Span) -> Iterator[tuple[int, Record, int]]:
        """Each row with its number, and the byte at which it ends."""
        return ((number, self._parsed(number, text), end) for number, text, end in self._elements(span))

    def read(self, span: Span) -> Iterator[Block]:
        return base.in_blocks(
            (number, unreadable(record) if type(record) is BadLine else record, end - span.start)
            for number, record, end in self.records(span)
        )

    def _parsed(self, number: int, text: str) -> Record:
        if STRAY_BYTE.search(text):
            return not_in_encoding(number, self._text.encoding)
        try:
            value: Any = JSON.decode(text)
        except DoubledKeyError as error:
            return error.at(number)
        return value if type(value) is dict else BadLine(number, "it is JSON, but not an object.", "")

    def _elements(self, span: Span) -> Iterator[tuple[int, str, int]]:
        """Yield each element's number, text and end. A span begins at the file's start or just after an element."""
        file = self._text.file
        number = span.line

        with self._text.opened(span.start) as stream:
            scanner = _Scanner(stream, self._text.encoding, span.start)
            while scanner.position != span.end:
                mark = scanner.take_mark()
                if mark == "[" and number == 1 and scanner.peek() == "]":
                    mark = scanner.take_mark()
                if mark == "]":
                    if scanner.peek():
                        raise file.damaged("more follows the array's end")
                    return
                if mark != ("[" if number == 1 else ","):
                    raise file.damaged(f"neither a comma nor the array's end follows record {number - 1}")
                try:
                    text = scanner.take_value()
                except (ValueError, RecursionError) as error:
                    raise file.damaged(f"record {number} is not JSON ({error})") from None
                yield number, text, scanner.position
                number += 1
