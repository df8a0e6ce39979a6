"""How a delimited table is written, judged from its first lines. No I/O."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from typing import NamedTuple

from shardfleet.spec.row_keys import TableKeys
from shardfleet.tables.base import doubled
from shardfleet.tables.records import BadLine, Dialect, is_blank
from shardfleet.text.display import one_line, some_of
from shardfleet.text.files import clean_name, clean_value

HEAD_LINES = 200
DELIMITERS = ",\t;|"
FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{1,6}$")
_HEADER_WITHIN = 100
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
_IDENTIFIER = re.compile(r"[a-z][a-z_]*")
_SPACES = 'Say what divides the columns, for example:\n[table]\ndelimiter = " "'
_NO_DELIMITER = "\x1f"


class SampledLine(NamedTuple):
    """One record of a file's head. With quotes, it may span several lines."""

    end: int  # its last line
    cells: list[str]
    gap_after: bool


def sample(head: Sequence[str], dialect: Dialect) -> list[SampledLine]:
    """Parse the first lines leniently, leaving out the blank ones."""
    reader = dialect.reader(head, strict=False)
    records: list[SampledLine] = []
    with suppress(csv.Error):
        for cells in reader:
            if not is_blank(cells):
                records.append(SampledLine(reader.line_num, cells, False))
            elif records:
                records[-1] = records[-1]._replace(gap_after=True)
    return records


def commonest_width(records: Sequence[SampledLine]) -> tuple[int, float]:
    """Return the commonest number of cells, and the share of the records that have it."""
    if not records:
        return 0, 0.0
    [(width, times)] = Counter(len(record.cells) for record in records).most_common(1)
    return width, times / len(records)


def stated_delimiter(head: Sequence[str], keys: TableKeys) -> tuple[Sequence[str], str | None]:
    """Return `head` with any `sep=` line blanked, and the delimiter that `keys` or that line give."""
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*[\r\n]*', head[0], re.IGNORECASE) if head else None
    if not declared:
        return head, keys.delimiter
    return ["\n", *head[1:]], keys.delimiter or declared[1]


def likely_delimiter(head: Sequence[str], keys: TableKeys, usual: str) -> str:
    samples = {each: sample(head, Dialect(each, keys.quoted)) for each in dict.fromkeys(usual + DELIMITERS)}
    widths = {each: commonest_width(records) for each, records in samples.items()}
    if keys.names:
        return _delimiter_giving(len(keys.names), widths, usual)
    usual_width, _ = widths[usual]
    if usual_width > 1 and len(samples[usual][0].cells) == usual_width:
        _refuse_second_delimiter(samples, usual)
        return usual
    shares = {each: share for each, (width, share) in widths.items() if width > 1}
    return max(shares, key=lambda each: shares[each], default=usual)


def _refuse_second_delimiter(samples: Mapping[str, Sequence[SampledLine]], usual: str) -> None:
    """Raise BadLine if another delimiter fits too, as in `Name;Preis, EUR` above `Tee;1,50`."""
    if usual == "\t":  # a tab is never punctuation
        return
    for other in ";\t":
        width, share = commonest_width(samples[other])
        if width > 1 and share == 1:
            raise BadLine(1, f"both {usual!r} and {other!r} divide every line alike.", _say_which(other))


def _say_which(delimiter: str) -> str:
    return f"Say which in [table], for example: delimiter = {json.dumps(delimiter)}"


def _delimiter_giving(columns: int, widths: dict[str, tuple[int, float]], usual: str) -> str:
    shares = {each: share for each, (width, share) in widths.items() if width == columns}
    best = [each for each, share in shares.items() if share == max(shares.values())]
    if columns > 1 and len(best) > 1 and best[0] != "\t":  # a tab is never punctuation
        raise BadLine(1, f"both {best[0]!r} and {best[-1]!r} give {columns} columns.", _say_which(best[-1]))
    if not best and widths[usual] == (1, 1.0):
        raise BadLine(1, f"it has one column, and `names` has {columns}.", _SPACES)
    return best[0] if best else usual


def _is_title(record: SampledLine, below: Sequence[SampledLine], width: int) -> bool:
    """Whether a record is a title above the table, whose rows mostly have `width` cells."""
    if not below:
        return False
    cells = record.cells
    filled = [cell for cell in cells if cell.strip()]
    if len(filled) == 1 and filled[0].startswith("# "):
        return True
    is_set_apart = record.gap_after and not all(other.gap_after for other in below[:3])
    if width == 1:
        return is_set_apart and " " in "".join(cells).strip()
    if len(cells) >= width:  # a spreadsheet pads a title to the table's width
        if cells[-1].strip():
            return False
        fuller_rows = sum(_filled(other.cells) > len(filled) for other in below)
        is_lone_cell = len(filled) == 1 and width > 2
        return fuller_rows > len(below) / 2 and (is_lone_cell or is_set_apart)
    if is_set_apart:
        return True
    is_prose = len(cells) == 1 and bool(re.search(r"\S\s+\S", cells[0]))
    next_cells = below[0].cells
    could_be_header = all(len(cell) <= 64 and cell == cell.strip() for cell in next_cells)
    return is_prose and (len(next_cells) < width or could_be_header)


def _stands_out(header: Sequence[str], rows: Sequence[SampledLine]) -> bool:
    """Whether some name is unlike all the values under it: a word over numbers, or an identifier over other text."""
    for at, name in enumerate(header):
        values = [row.cells[at].strip() for row in rows if not is_blank(row.cells[at : at + 1])]
        if values and not _NUMBER.fullmatch(name) and all(map(_NUMBER.fullmatch, values)):
            return True
        if values and _IDENTIFIER.fullmatch(name) and not any(map(_IDENTIFIER.fullmatch, values)):
            return True
    return False


def _refuse_ambiguous_title(
    head: Sequence[str], title: SampledLine, below: Sequence[SampledLine], lone: Dialect
) -> None:
    """Raise BadLine if the title could be the header, as it could if `lone` reads the file as one column."""
    is_one_column = all(len(record.cells) == 1 for record in sample(head, lone))
    if not is_one_column or _stands_out(below[0].cells, below[1:]):
        return
    cause = f"`{one_line(title.cells[0][:80])}` could be a title, or the header of a table of one column."
    if len(below[0].cells) == 1:
        raise BadLine(title.end, cause, "Remove it if it is a title, and else the blank line or the `#`.")
    fix = f"Say what divides the columns in [table]. For one column: delimiter = {json.dumps(lone.delimiter)}"
    raise BadLine(title.end, cause, fix)


def _refuse_fence(first_lines: Sequence[str]) -> None:
    for line, text in enumerate(first_lines, 1):
        if text.startswith("```"):
            raise BadLine(line, "the table is inside a Markdown fence.", "Remove the ``` lines.")


def dialect_of(head: Sequence[str], keys: TableKeys, usual: str) -> Dialect:
    """`usual` is the delimiter that the file's suffix suggests. Raises BadLine if the header is ambiguous."""
    head, stated = stated_delimiter(head, keys)
    dialect = Dialect(stated or likely_delimiter(head, keys, usual), keys.quoted)
    records = sample(head, dialect)
    if not records:
        return dialect._replace(names=keys.names or (), above=len(head), title_lines=len(head))
    if keys.names:
        above = 1 if head[0] == "\n" else 0
        if len(records[0].cells) == 1 and len(keys.names) > 1:  # a title
            above = records[0].end
        header = keys.names if len(keys.names) > 1 else None
        return dialect._replace(names=keys.names, header=header, above=above, title_lines=above)

    _refuse_fence(head[: records[0].end])
    width, _ = commonest_width(records)
    title = None
    while _is_title(records[0], records[1:], width):
        title = records.pop(0)
    if title:
        _refuse_ambiguous_title(head, title, records, Dialect(stated or usual, keys.quoted))
    line, header, _ = records[0]
    rows = records[1:]
    too_wide = sum(not is_blank(row.cells[len(header) :]) for row in rows)
    if too_wide > max(len(rows) / 2, 1):
        raise BadLine(
            line,
            f"the header seems to be {some_of([cell[:40] for cell in header])}, but most lines have {width} values.",
            "If that line is a title, remove it. Otherwise set `delimiter` or `names` in [table].",
        )
    names = _column_names(line, header, rows)
    dialect = dialect._replace(
        names=names, header=header if len(header) > 1 else None, above=line, title_lines=line - 1
    )
    return _quoted_as_header(dialect, head[line - 1])


def _column_names(line: int, header: Sequence[str], rows: Sequence[SampledLine]) -> list[str | None]:
    """Return the header's names, with None for a column that has neither a name nor values."""
    names: list[str | None] = []
    for at, name in enumerate(header):
        if name.strip():
            names.append(name)
        elif all(is_blank(row.cells[at : at + 1]) for row in rows):
            names.append(None)
        elif at == 0:  # a data frame's index
            names.append(name)
        else:
            raise BadLine(
                line,
                f"column {at + 1} has values and no name.",
                "Give the table one header line that names every column.",
            )
    refuse_twins(line, (name for name in names if name is not None))
    return names


def marked_dialect(
    head: Sequence[str], keys: TableKeys, marks: Set[str], *, surely_a_table: bool
) -> Dialect | None:
    """Find the header by a column name that is in `marks`, and return a tidy dialect. Lines above it are a title."""
    head, stated = stated_delimiter(head, keys)
    lone = None
    for index, line in enumerate(head[:_HEADER_WITHIN]):
        readings = [Dialect(each, keys.quoted, tidy=True) for each in stated or DELIMITERS]
        fitting = {}
        for reading in readings:
            for record in sample([line], reading):
                if not marks.isdisjoint(map(clean_name, record.cells)):
                    fitting[reading] = record.cells
        if not fitting:
            continue
        dialect = max(fitting, key=lambda reading: len(fitting[reading]))
        cells = fitting[dialect]
        if len(cells) == 1:
            dialect = dialect._replace(delimiter=_NO_DELIMITER)
        if _could_be_a_row(cells, head[index - 1] if index else "", head[index + 1 :], dialect, marks):
            break
        if _filled(cells) > 1:
            return _headed(head, index, dialect)
        # A lone `input` may be a title above the real header, or a file in a list of paths.
        if lone is None and (surely_a_table or not clean_value("".join(head[:index]))):
            lone = index, dialect
    return _headed(head, *lone) if lone else None


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(clean_value(cell)) for cell in cells)


def shape_of(cell: str) -> str:
    """Reduce a value to its pattern of letters and digits: `LJ900-0001` and `LJ901-0002` are both `A9-9`."""
    return re.sub("[a-z]+", "a", re.sub("[A-Z]+", "A", re.sub(r"\d+", "9", cell.strip())))


def share_a_suffix(cells: Sequence[str], others: Sequence[str]) -> bool:
    """Whether some column holds the same kind of file in both."""
    for cell, other in zip(cells, others, strict=False):
        suffix = FILE_SUFFIX.search(cell.strip())
        if suffix and other.strip().endswith(suffix.group()):
            return True
    return False


def _could_be_a_row(
    cells: Sequence[str], above: str, below: Sequence[str], dialect: Dialect, marks: Set[str]
) -> bool:
    """Whether a line that holds a column's name may be data: `b.wav,id` is a clip in Indonesian, and no header."""
    places = [at for at, cell in enumerate(cells) if clean_name(cell) in marks]
    if len(places) > 1:
        return False
    [at] = places
    rows = [row.cells for row in sample(below, dialect) if row.cells != cells and len(row.cells) > at]
    peers = [row.cells for row in sample([above], dialect) if _filled(row.cells) >= _filled(cells)]
    if peers and not rows:
        return True
    if any(share_a_suffix(one, row) for one in [cells, *peers] for row in rows):
        return True
    shapes = {shape_of(row[at]) for row in rows}
    if shape_of(cells[at]) not in shapes:
        return False
    # The name looks like the values under it. That alone is common, so it takes a second sign.
    are_codes = len(cells) > 1 and all(len(row[at].strip()) == len(cells[at].strip()) for row in rows)
    pairs = zip(cells if are_codes else cells[:at], rows[0], strict=False)
    if any(shape_of(cell) in ("9", "9.9") and shape_of(cell) == shape_of(other) for cell, other in pairs):
        return True
    if peers and are_codes:
        return True
    return any(len(peer) > at and shape_of(peer[at]) in shapes for peer in peers)


def _headed(head: Sequence[str], index: int, dialect: Dialect) -> Dialect:
    _refuse_fence(head[:index])
    record = sample(head[index:], dialect)[0]
    header = [clean_value(cell) for cell in record.cells]
    line = index + record.end
    names: list[str | None] = []
    for at, cell in enumerate(header):
        name = clean_name(cell)
        # Unnamed columns at the left are a margin or a data frame's index. Elsewhere they must be empty.
        must_be_empty = not name and any(header[:at])
        names.append(None if must_be_empty else name)
    refuse_twins(line, filter(None, names))
    dialect = dialect._replace(names=names, header=header, above=line, title_lines=index, pads=True)
    return _quoted_as_header(dialect, head[index])


def _quoted_as_header(dialect: Dialect, line: str) -> Dialect:
    has_quotes = any(part.lstrip().startswith('"') for part in line.split(dialect.delimiter))
    return dialect._replace(quoted=True) if has_quotes and dialect.quoted is None else dialect


def refuse_twins(line: int, names: Iterable[str]) -> None:
    """Raise BadLine if two columns have the same name."""
    name = doubled(names)
    if name is not None:
        fix = "Rename one. If the file has no header, give its columns as `names` in [table]."
        raise BadLine(line, f"the column `{one_line(name[:80])}` is there twice.", fix)
