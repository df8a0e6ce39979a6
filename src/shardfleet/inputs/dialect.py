"""How a delimited table is written, judged from its first lines, and its records read that way. No I/O."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from shardfleet.model.rows import TableKeys
from shardfleet.model.text import one_line, some_of

if TYPE_CHECKING:
    from _csv import Reader

HEAD_LINES = 200
DELIMITERS = ",\t;|"
_UNQUOTED = "If quotes are ordinary characters in this file, set `quoted = false` in [table]."


class BadLine(Exception):
    def __init__(self, line: int, cause: str, fix: str) -> None:
        super().__init__(line, cause, fix)
        self.line, self.cause, self.fix = line, cause, fix


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool | None  # None: yes, unless that is in doubt
    names: Sequence[str | None]  # None for a column with neither a name nor values
    header: Sequence[str] | None = None
    above: int = 0  # lines before the first row


class _Record(NamedTuple):
    end: int  # its last line
    cells: list[str]
    gap_after: bool


def _reader(lines: Iterable[str], delimiter: str, quoted: bool | None, *, strict: bool) -> "Reader":
    return csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL,
        strict=strict,
    )


def _is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def _sample(head: Sequence[str], delimiter: str, quoted: bool | None) -> list[_Record]:
    reader, records = _reader(head, delimiter, quoted, strict=False), list[_Record]()
    with suppress(csv.Error):
        for cells in reader:
            if not _is_blank(cells):
                records.append(_Record(reader.line_num, cells, False))
            elif records:
                records[-1] = records[-1]._replace(gap_after=True)
    return records


def _commonest_width(records: Sequence[_Record]) -> tuple[int, float]:
    """And the share of the records that have it."""
    [(width, times)] = Counter(len(record.cells) for record in records).most_common(1) or [(0, 0)]
    return width, times / max(len(records), 1)


def _delimiter_of(head: Sequence[str], keys: TableKeys, usual: str) -> str:
    samples = {each: _sample(head, each, keys.quoted) for each in dict.fromkeys(usual + DELIMITERS)}
    widths = {each: _commonest_width(records) for each, records in samples.items()}
    if keys.names:
        fitting = [each for each, (width, _) in widths.items() if width == len(keys.names)]
    elif samples[usual] and 1 < widths[usual][0] == len(samples[usual][0].cells):
        return usual
    else:
        fitting = [each for each, (width, _) in widths.items() if width > 1]
    return max(fitting, key=lambda each: widths[each][1], default=usual)


def _is_title(record: _Record, below: Sequence[_Record], width: int) -> bool:
    cells, filled = record.cells, [cell for cell in record.cells if cell.strip()]
    is_set_apart = record.gap_after and not all(other.gap_after for other in below[:3])
    if below and len(filled) == 1 and filled[0].startswith("# "):
        return True
    if not below or len(cells) >= width > 1:  # a spreadsheet pads a title to the table's width
        return bool(below) and not cells[-1].strip() and (len(filled) == 1 < width - 1 or is_set_apart)
    if width == 1:
        return is_set_apart and " " in "".join(cells).strip()
    is_prose = len(cells) == 1 and bool(re.search(r"\S\s+\S", cells[0]))
    could_be_header = all(len(cell) <= 64 and cell == cell.strip() for cell in below[0].cells)
    return is_set_apart or (is_prose and (len(below[0].cells) < width or could_be_header))


def dialect_of(head: Sequence[str], keys: TableKeys, usual: str) -> Dialect:
    """`usual` is the delimiter that the file's suffix suggests. Raises BadLine if the header is in doubt."""
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*[\r\n]*', head[0], re.IGNORECASE) if head else None
    head = ["\n", *head[1:]] if declared else head
    delimiter = keys.delimiter or (declared[1] if declared else _delimiter_of(head, keys, usual))
    records = _sample(head, delimiter, keys.quoted)
    if keys.names:
        has_title = bool(records) and len(records[0].cells) == 1 < len(keys.names)
        above = records[0].end if has_title else int(bool(declared))
        return Dialect(delimiter, keys.quoted, keys.names, keys.names, above)
    if not records:
        return Dialect(delimiter, keys.quoted, (), None, len(head))

    if records[0].cells[0].startswith("```"):
        raise BadLine(records[0].end, "the table is inside a Markdown fence.", "Remove the ``` lines.")
    width, _ = _commonest_width(records)
    while _is_title(records[0], records[1:], width):
        del records[0]
    (line, header, _), rows = records[0], records[1:]
    too_wide = sum(not _is_blank(row.cells[len(header) :]) for row in rows)
    if too_wide > max(len(rows) / 2, 1):
        raise BadLine(
            line,
            f"the header seems to be {some_of([cell[:40] for cell in header])}, but most lines have {width} values.",
            "If that line is a title, remove it. Otherwise set `delimiter` or `names` in [table].",
        )
    names = [
        name if name.strip() or any(not _is_blank(row.cells[at : at + 1]) for row in rows) else None
        for at, name in enumerate(header)
    ]
    # Only a data frame's index, at the left, has values and no name.
    if nameless := [at for at, name in enumerate(names) if at and name is not None and not name.strip()]:
        raise BadLine(
            line,
            f"column {nameless[0] + 1} has values and no name.",
            "Give the table one header line that names every column.",
        )
    for name, times in Counter(names).items():
        if times > 1 and name is not None:
            raise BadLine(
                line,
                f"the column `{one_line(name[:80])}` is there twice.",
                "Rename one. If the file has no header, give its columns as `names` in [table].",
            )
    return Dialect(delimiter, keys.quoted, names, header, line)


def records_of(
    lines: Iterable[str], dialect: Dialect, first: int
) -> Iterator[tuple[int, dict[str, str] | BadLine]]:
    """Each row with its line, counted from `first`. Raises BadLine where rows can no longer be told apart."""
    delimiter, quoted, names, header, _ = dialect
    reader, width = _reader(lines, delimiter, quoted, strict=True), len(names)
    least = max((at + 1 for at, name in enumerate(names) if name is not None), default=0)
    is_plain = None not in names
    while True:
        line = first + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error:
            bad = BadLine(line, "a quote is unclosed or out of place.", _UNQUOTED)
            if first + reader.line_num > line + 1:
                raise bad from None
            yield line, bad
            continue
        if cells is None:
            return
        spanned = first + reader.line_num - line
        if spanned > 1 and quoted is None and _could_be_rows(cells, spanned, dialect):
            fix = f"{_UNQUOTED} If not, set `quoted = true`."
            raise BadLine(line, f"a quote joins {spanned} lines, each of which could be a row.", fix)
        # Joined files repeat their header, and spreadsheets leave rows of empty cells.
        is_blank = not cells or (not cells[0].strip() and _is_blank(cells) and (width > 1 or cells != [""]))
        if is_blank or (cells == header and width > 1):
            continue
        if len(cells) == width and is_plain:
            yield line, dict(zip(names, cells, strict=True))  # type: ignore[arg-type]
            continue
        padded = [*names, *[None] * (len(cells) - width)]
        pairs = list(zip(padded, cells, strict=False))
        if len(cells) >= least and _is_blank([cell for name, cell in pairs if name is None]):
            yield line, {name: cell for name, cell in pairs if name is not None}
        else:
            fix = f"Put quotes around a value that holds {delimiter!r}."
            yield line, BadLine(line, f"it has {len(cells)} values for {least} columns.", fix)


def _could_be_rows(cells: Sequence[str], spanned: int, dialect: Dialect) -> bool:
    gaps = len(dialect.names) - 1
    counts = [line.count(dialect.delimiter) for line in dialect.delimiter.join(cells).splitlines()]
    return gaps > 0 and counts == [gaps] * spanned
