"""Rows of text files: CSV and TSV, JSON Lines, and plain lines."""

import csv
import json
import math
import re
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any

from shardfleet.spec.errors import UsageError
from shardfleet.tables import base
from shardfleet.tables.base import Block, Span, Table, Unreadable
from shardfleet.tables.records import BadLine, Dialect, records_of, with_quoting
from shardfleet.tables.text_file import Lines, TextFile
from shardfleet.text.display import one_line
from shardfleet.text.files import BLANKS

Record = dict[str, Any] | BadLine
_ONE_OBJECT = 'Write one object a line, such as {"input": "a.wav"}.'


class TextTable(Table):
    def __init__(self, text: TextFile) -> None:
        self._text = text

    @property
    def settled_keys(self) -> dict[str, Any]:
        return {"encoding": self._text.encoding}

    @abstractmethod
    def _unparsed(self, lines: Lines) -> Iterator[tuple[int, Any]]:
        """Each row's first line, and what `_parsed` makes the row from. None stands for a line that is skipped."""

    @abstractmethod
    def _parsed(self, line: int, unparsed: Any) -> Record:
        """Make a row of what `_unparsed` gave. This is a step of its own, since cutting a file does not need it."""

    def records(self, span: Span) -> Iterator[tuple[int, Record, int]]:
        """Each row with its line, and the byte at which it ends. Raises BadLine if no more can be read."""
        with self._text.lines(span) as lines:
            for line, unparsed in self._unparsed(lines):
                flaw = lines.flaw
                lines.flaw = None
                if unparsed is None:
                    self.skipped_lines += 1
                else:
                    yield line, flaw or self._parsed(line, unparsed), lines.position

    def read(self, span: Span) -> Iterator[Block]:
        rows = (
            (line, unreadable(record) if type(record) is BadLine else record, end - span.start)
            for line, record, end in self.records(span)
        )
        try:
            yield from base.in_blocks(rows)
        except BadLine as bad:
            raise bad.in_file(self._text.file.name) from None

    def cut(self, per_shard: int) -> Iterator[Span]:
        try:
            yield from base.cut_every(self._row_ends(), per_shard)
        except BadLine as bad:
            raise bad.in_file(self._text.file.name) from None

    def _row_ends(self) -> Iterator[tuple[int, int]]:
        with self._text.lines(Span()) as lines:
            for _, unparsed in self._unparsed(lines):
                if unparsed is not None:
                    yield lines.position, lines.number


def unreadable(bad: BadLine) -> Unreadable:
    return Unreadable(f"{bad.cause[0].upper()}{bad.cause[1:]} {bad.fix}".rstrip())


class CsvTable(TextTable):
    """A delimited table. `dialect` is what its head shows, and up to `limit` bytes are read to settle the quoting."""

    def __init__(self, text: TextFile, dialect: Dialect, limit: float = math.inf) -> None:
        super().__init__(text)
        csv.field_size_limit(max(csv.field_size_limit(), base.MAX_LINE_CHARACTERS))
        if dialect.quoted is None and any('"' in line for line in self._lines_within(limit)):
            dialect = with_quoting(self._lines_within(limit), dialect)
        self._dialect = dialect
        self.columns = [name for name in dialect.names if name is not None] or None

    @property
    def settled_keys(self) -> dict[str, Any]:
        return super().settled_keys | {"quoted": self._dialect.quoted is not False}

    def _lines_within(self, limit: float) -> Iterator[str]:
        with self._text.lines(Span()) as lines:
            yield from takewhile(lambda _: lines.position <= limit, lines)

    def _unparsed(self, lines: Lines) -> Iterator[tuple[int, Any]]:
        rest = iter(lines)
        dialect = self._dialect
        lines_above_rows = max(dialect.above + 1 - lines.number, 0)
        for _ in islice(rest, lines_above_rows):
            line = lines.number - 1
            if line <= dialect.title_lines:
                yield line, None
            elif lines.flaw:  # in the header, so in every row
                raise lines.flaw
        yield from records_of(rest, dialect, lines.number)

    def _parsed(self, line: int, unparsed: Record) -> Record:
        return unparsed


class LinesTable(TextTable):
    """Every line is a row, a blank one too, so that rows and lines have the same numbers."""

    def __init__(self, text: TextFile) -> None:
        super().__init__(text)
        self.columns = ["text"]

    def _unparsed(self, lines: Lines) -> Iterator[tuple[int, Any]]:
        return ((lines.number - 1, text) for text in lines)

    def _parsed(self, line: int, unparsed: str) -> Record:
        return {"text": unparsed.rstrip("\r\n")}


class JsonLinesTable(TextTable):
    def __init__(self, text: TextFile) -> None:
        super().__init__(text)
        is_document = re.match(r"\s*(\[|\{\s*[\r\n])", text.head)
        if is_document and not re.search(r"^\{.*\}\s*$", text.head, re.MULTILINE):
            raise UsageError(
                f"{text.file.name} does not have one JSON object on each line.",
                'For an array of objects, set format = "json" in [rows]. `jq -c .` converts objects that span lines.',
            )

    def _unparsed(self, lines: Lines) -> Iterator[tuple[int, Any]]:
        return ((lines.number - 1, text.strip(BLANKS) or None) for text in lines)

    def _parsed(self, line: int, unparsed: str) -> Record:
        try:
            value = JSON.decode(unparsed)
        except json.JSONDecodeError as error:
            cause = f"it is not JSON ({error.msg.removesuffix(' at')}, column {error.colno})."
            return BadLine(line, cause, _ONE_OBJECT)
        except (ValueError, RecursionError):
            return BadLine(line, "it is not JSON (too large).", _ONE_OBJECT)
        except DoubledKeyError as error:
            return error.at(line)
        return value if type(value) is dict else BadLine(line, "it is JSON, but not an object.", _ONE_OBJECT)


class DoubledKeyError(Exception):
    def at(self, line: int) -> BadLine:
        return BadLine(line, f"it has the key `{one_line(self.args[0][:80])}` twice.", "Rename one.")


def _object_from(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise DoubledKeyError(base.doubled(key for key, _ in pairs))
    return found


JSON = json.JSONDecoder(object_pairs_hook=_object_from)
