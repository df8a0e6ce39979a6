"""The records of a delimited table whose dialect is known. No I/O."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, tee
from typing import TYPE_CHECKING, NamedTuple

from shardfleet.spec.errors import UsageError
from shardfleet.text.files import clean_value

if TYPE_CHECKING:
    from _csv import Reader

_UNQUOTED = "If quotes are ordinary characters in this file, set `quoted = false` in [table]."
_EITHER_WAY = f"{_UNQUOTED} If not, set `quoted = true`."
_OFTEN_UNQUOTED = "\t| "  # programs join values with these and never think of quotes


class BadLine(Exception):
    def __init__(self, line: int, cause: str, fix: str) -> None:
        super().__init__(line, cause, fix)
        self.line, self.cause, self.fix = line, cause, fix

    def in_file(self, name: str) -> UsageError:
        return UsageError(f"{name}, line {self.line}: {self.cause}", self.fix)


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool | None  # None: yes, unless that is in doubt
    tidy: bool = False  # whether values are trimmed and composed
    names: Sequence[str | None] = ()  # None for a column with neither a name nor values
    header: Sequence[str] | None = None  # skipped wherever it comes again, as in joined files
    above: int = 0  # lines before the first row
    title_lines: int = 0  # those of them that are not the header
    pads: bool = False  # whether a row may leave out its last values

    def reader(self, lines: Iterable[str], *, strict: bool) -> "Reader":
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_NONE if self.quoted is False else csv.QUOTE_MINIMAL,
            skipinitialspace=self.tidy,
            strict=strict,
        )


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def records_of(
    lines: Iterable[str], dialect: Dialect, first: int
) -> Iterator[tuple[int, dict[str, str] | BadLine | None]]:
    """Each row with its line, counted from `first`. None stands for a blank line or a repeated header.

    Raises BadLine where rows can no longer be told apart.
    """
    quoted, tidy, names, header = dialect.quoted, dialect.tidy, dialect.names, dialect.header
    reader, width, is_plain = dialect.reader(lines, strict=True), len(names), None not in names
    while True:
        line = first + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            too_long = "a value is too long, or " if "limit" in str(error) else ""
            bad = BadLine(line, f"{too_long}a quote is unclosed or out of place.", _UNQUOTED)
            if first + reader.line_num > line + 1:
                raise bad from None
            yield line, bad
            continue
        if cells is None:
            return
        spanned = first + reader.line_num - line
        if spanned > 1 and quoted is None and (ambiguity := _joined_rows(line, cells, spanned, dialect)):
            raise ambiguity
        if tidy:
            cells = [clean_value(cell) for cell in cells]
        # Spreadsheets leave rows of empty cells.
        is_empty = not cells or (not cells[0].strip() and is_blank(cells) and (width > 1 or cells != [""]))
        if is_empty or cells == header:
            yield line, None
        elif len(cells) == width and is_plain:
            yield line, dict(zip(names, cells, strict=True))  # type: ignore[arg-type]
        else:
            yield line, _ragged(line, cells, dialect)


def _ragged(line: int, cells: list[str], dialect: Dialect) -> dict[str, str] | BadLine:
    names, count = dialect.names, len(cells)
    least = max((at + 1 for at, name in enumerate(names) if name is not None), default=0)
    if count < least and not dialect.pads:
        fix = "Add the missing ones, or correct `delimiter` or `names` in [table]."
        return BadLine(line, f"it has {count} values for {least} columns.", fix)
    for at, cell in enumerate(cells):
        if cell.strip() and (at >= least or names[at] is None):
            fix = f"Name that column, or put quotes around a value that holds {dialect.delimiter!r}."
            return BadLine(line, f"it has {count} values, and value {at + 1} is under no column name.", fix)
    return {name: cells[at] if at < count else "" for at, name in enumerate(names) if name is not None}


def _joined_rows(line: int, cells: Sequence[str], spanned: int, dialect: Dialect) -> BadLine | None:
    gaps, delimiter = len(dialect.names) - 1, dialect.delimiter
    if delimiter not in _OFTEN_UNQUOTED:
        cells = [cell.replace(f"{delimiter} ", "") for cell in cells]  # punctuation, as in a sentence
    whole = sum(part.count(delimiter) == gaps for part in delimiter.join(cells).splitlines())
    if gaps and whole > 0.8 * spanned:  # a few ragged lines among many prove nothing
        return BadLine(line, f"a quote joins {spanned} lines, each of which could be a row.", _EITHER_WAY)
    return None


def with_quoting(lines: Iterable[str], dialect: Dialect) -> Dialect:
    """Settles `quoted` if one of the file's `lines` needs quotes. Raises BadLine if both readings hold up."""
    if dialect.quoted is not None:
        return dialect
    parsed, written = tee(islice(lines, dialect.above, None))
    reader, delimiter = dialect.reader(parsed, strict=True), dialect.delimiter
    is_csv = delimiter not in _OFTEN_UNQUOTED
    joined, has_bare_quote = None, False
    # By what could make a writer quote a value: the line of one that has quotes, and those that have none.
    wrapped, unwrapped = dict[tuple[int, bool, bool, bool], int](), set[tuple[int, bool, bool, bool]]()
    while True:
        done = reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = []  # `records_of` reports it
        if cells is None:
            break
        line, raw = dialect.above + done + 1, list(islice(written, reader.line_num - done))
        if not cells or (is_csv and '"' not in raw[0]):
            continue
        parts = raw[0].split(delimiter)
        if len(raw) > 1:
            if not (ambiguity := _joined_rows(line, cells, len(raw), dialect)):
                return dialect._replace(quoted=True)
            joined = joined or ambiguity
        elif len(parts) > len(cells) and '"' in raw[0]:
            if is_csv or len(parts) != len(dialect.names):
                return dialect._replace(quoted=True)
            joined = joined or BadLine(line, "a quote joins values that could each be a column.", _EITHER_WAY)
        else:
            for at, (part, cell) in enumerate(zip(parts, cells, strict=False)):
                kind = at, " " in cell.strip(), "," in cell, '"' in cell
                if part.count('"') > cell.count('"'):
                    wrapped.setdefault(kind, line)
                else:
                    unwrapped.add(kind)
                    has_bare_quote = has_bare_quote or '"' in cell
    if joined:
        raise joined
    for kind, line in wrapped.items():
        # No writer leaves a quote bare, or quotes one sentence and not another like it.
        if (has_bare_quote and not (is_csv and kind[3])) or (not is_csv and kind[1] and kind in unwrapped):
            raise BadLine(line, f"the quotes around value {kind[0] + 1} could be part of it.", _EITHER_WAY)
    return dialect
