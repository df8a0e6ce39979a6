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
    quoted: bool | None  # None: yes, unless the file turns out to be ambiguous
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
    quoted = dialect.quoted
    tidy = dialect.tidy
    names = dialect.names
    header = dialect.header
    width = len(names)
    all_are_named = None not in names
    reader = dialect.reader(lines, strict=True)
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
        if spanned > 1 and quoted is None:
            ambiguity = _joined_rows(line, cells, spanned, dialect)
            if ambiguity:
                raise ambiguity
        if tidy:
            cells = [clean_value(cell) for cell in cells]
        # Spreadsheets leave rows of empty cells, but in a table of one column, `""` is a value.
        is_empty = not cells
        if cells and not cells[0].strip():
            is_empty = is_blank(cells) and (width > 1 or cells != [""])
        if is_empty or cells == header:
            yield line, None
        elif len(cells) == width and all_are_named:
            yield line, dict(zip(names, cells, strict=True))  # type: ignore[arg-type]
        else:
            yield line, _ragged(line, cells, dialect)


def _ragged(line: int, cells: list[str], dialect: Dialect) -> dict[str, str] | BadLine:
    """Make a row of cells that do not match the column names one to one, or say why they are not one."""
    names = dialect.names
    count = len(cells)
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
    """Return an error if the lines that a quote joins into one record could each be a row."""
    gaps = len(dialect.names) - 1
    delimiter = dialect.delimiter
    if delimiter not in _OFTEN_UNQUOTED:
        cells = [cell.replace(f"{delimiter} ", "") for cell in cells]  # punctuation, as in a sentence
    whole = sum(part.count(delimiter) == gaps for part in delimiter.join(cells).splitlines())
    if gaps and whole > 0.8 * spanned:  # a few ragged lines among many prove nothing
        return BadLine(line, f"a quote joins {spanned} lines, each of which could be a row.", _EITHER_WAY)
    return None


class _CellKind(NamedTuple):
    """A cell's column, and what it holds that could make a writer quote it."""

    column: int
    has_space: bool
    has_comma: bool
    has_quote: bool


def with_quoting(lines: Iterable[str], dialect: Dialect) -> Dialect:
    """Set `quoted` if one of the file's `lines` needs quotes. Raises BadLine if it reads well both with and without."""
    if dialect.quoted is not None:
        return dialect
    parsed, written = tee(islice(lines, dialect.above, None))
    reader = dialect.reader(parsed, strict=True)
    delimiter = dialect.delimiter
    is_csv = delimiter not in _OFTEN_UNQUOTED
    joined = None
    has_bare_quote = False
    # The keys are a _CellKind's fields, as plain tuples since one is made for each cell.
    first_quoted_line: dict[tuple[int, bool, bool, bool], int] = {}
    unquoted: set[tuple[int, bool, bool, bool]] = set()
    while True:
        done = reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = []  # `records_of` reports it
        if cells is None:
            break
        line = dialect.above + done + 1
        raw = list(islice(written, reader.line_num - done))
        if not cells or (is_csv and '"' not in raw[0]):
            continue
        parts = raw[0].split(delimiter)
        if len(raw) > 1:
            ambiguity = _joined_rows(line, cells, len(raw), dialect)
            if not ambiguity:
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
                    first_quoted_line.setdefault(kind, line)
                else:
                    unquoted.add(kind)
                    has_bare_quote = has_bare_quote or '"' in cell
    if joined:
        raise joined
    for fields, line in first_quoted_line.items():
        quoted = _CellKind(*fields)
        # No writer leaves a quote bare, or quotes one sentence and not another like it.
        is_usual_escape = is_csv and quoted.has_quote
        is_inconsistent = not is_csv and quoted.has_space and quoted in unquoted
        if is_inconsistent or (has_bare_quote and not is_usual_escape):
            raise BadLine(
                line, f"the quotes around value {quoted.column + 1} could be part of it.", _EITHER_WAY
            )

    return dialect
