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
    end: int  # its last line
    cells: list[str]
    gap_after: bool


def sample(head: Sequence[str], dialect: Dialect) -> list[SampledLine]:
    reader, records = dialect.reader(head, strict=False), list[SampledLine]()
    with suppress(csv.Error):
        for cells in reader:
            if not is_blank(cells):
                records.append(SampledLine(reader.line_num, cells, False))
            elif records:
                records[-1] = records[-1]._replace(gap_after=True)
    return records


def commonest_width(records: Sequence[SampledLine]) -> tuple[int, float]:
    """And the share of the records that have it."""
    [(width, times)] = Counter(len(record.cells) for record in records).most_common(1) or [(0, 0)]
    return width, times / max(len(records), 1)


def stated_delimiter(head: Sequence[str], keys: TableKeys) -> tuple[Sequence[str], str | None]:
    """`head` with a `sep=` line left blank, and the delimiter that the line or `keys` give."""
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*[\r\n]*', head[0], re.IGNORECASE) if head else None
    return (["\n", *head[1:]], keys.delimiter or declared[1]) if declared else (head, keys.delimiter)


def likely_delimiter(head: Sequence[str], keys: TableKeys, usual: str) -> str:
    samples = {each: sample(head, Dialect(each, keys.quoted)) for each in dict.fromkeys(usual + DELIMITERS)}
    widths = {each: commonest_width(records) for each, records in samples.items()}
    if keys.names:
        return _delimiter_giving(len(keys.names), widths, usual)
    if samples[usual] and 1 < widths[usual][0] == len(samples[usual][0].cells):
        _refuse_second_delimiter(samples, usual)
        return usual
    fitting = [each for each, (width, _) in widths.items() if width > 1]
    return max(fitting, key=lambda each: widths[each][1], default=usual)


def _refuse_second_delimiter(samples: Mapping[str, Sequence[SampledLine]], usual: str) -> None:
    """`Name;Preis, EUR` above `Tee;1,50` has two columns by either. A tab is never punctuation."""
    if usual == "\t":
        return
    for rival in ";\t":
        width, share = commonest_width(samples[rival])
        if width > 1 and share == 1:
            raise BadLine(1, f"both {usual!r} and {rival!r} divide every line alike.", _say_which(rival))


def _say_which(delimiter: str) -> str:
    return f"Say which in [table], for example: delimiter = {json.dumps(delimiter)}"


def _delimiter_giving(columns: int, widths: dict[str, tuple[int, float]], usual: str) -> str:
    shares = {each: share for each, (width, share) in widths.items() if width == columns}
    best = [each for each, share in shares.items() if share == max(shares.values())]
    if columns > 1 and best[1:] and best[0] != "\t":  # a tab is never punctuation
        raise BadLine(1, f"both {best[0]!r} and {best[-1]!r} give {columns} columns.", _say_which(best[-1]))
    if not best and widths[usual] == (1, 1.0):
        raise BadLine(1, f"it has one column, and `names` has {columns}.", _SPACES)
    return best[0] if best else usual


def _is_title(record: SampledLine, below: Sequence[SampledLine], width: int) -> bool:
    cells, filled = record.cells, [cell for cell in record.cells if cell.strip()]
    is_set_apart = record.gap_after and not all(other.gap_after for other in below[:3])
    if below and len(filled) == 1 and filled[0].startswith("# "):
        return True
    if not below or len(cells) >= width > 1:  # a spreadsheet pads a title to the table's width
        if not below or cells[-1].strip():
            return False
        has_fuller_rows = sum(_filled(other.cells) > len(filled) for other in below) > len(below) / 2
        return has_fuller_rows and (len(filled) == 1 < width - 1 or is_set_apart)
    if width == 1:
        return is_set_apart and " " in "".join(cells).strip()
    is_prose = len(cells) == 1 and bool(re.search(r"\S\s+\S", cells[0]))
    could_be_header = all(len(cell) <= 64 and cell == cell.strip() for cell in below[0].cells)
    return is_set_apart or (is_prose and (len(below[0].cells) < width or could_be_header))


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
    """It could be the header, if the file has one column when it is read as `lone`."""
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
    """`usual` is the delimiter that the file's suffix suggests. Raises BadLine if the header is in doubt."""
    head, stated = stated_delimiter(head, keys)
    dialect = Dialect(stated or likely_delimiter(head, keys, usual), keys.quoted)
    records = sample(head, dialect)
    if not records:
        return dialect._replace(names=keys.names or (), above=len(head), title_lines=len(head))
    if keys.names:
        has_title = len(records[0].cells) == 1 < len(keys.names)
        above = records[0].end if has_title else int(head[0] == "\n")
        header = keys.names if keys.names[1:] else None
        return dialect._replace(names=keys.names, header=header, above=above, title_lines=above)

    _refuse_fence(head[: records[0].end])
    width, _ = commonest_width(records)
    title = None
    while _is_title(records[0], records[1:], width):
        title = records.pop(0)
    if title:
        _refuse_ambiguous_title(head, title, records, Dialect(stated or usual, keys.quoted))
    (line, header, _), rows = records[0], records[1:]
    too_wide = sum(not is_blank(row.cells[len(header) :]) for row in rows)
    if too_wide > max(len(rows) / 2, 1):
        raise BadLine(
            line,
            f"the header seems to be {some_of([cell[:40] for cell in header])}, but most lines have {width} values.",
            "If that line is a title, remove it. Otherwise set `delimiter` or `names` in [table].",
        )
    names = [
        name if name.strip() or any(not is_blank(row.cells[at : at + 1]) for row in rows) else None
        for at, name in enumerate(header)
    ]
    # Only a data frame's index, at the left, has values and no name.
    if nameless := [at for at, name in enumerate(names) if at and name is not None and not name.strip()]:
        raise BadLine(
            line,
            f"column {nameless[0] + 1} has values and no name.",
            "Give the table one header line that names every column.",
        )
    refuse_twins(line, (name for name in names if name is not None))
    dialect = dialect._replace(
        names=names, header=header if header[1:] else None, above=line, title_lines=line - 1
    )
    return _quoted_as_header(dialect, head[line - 1])


def marked_dialect(
    head: Sequence[str], keys: TableKeys, marks: Set[str], *, surely_a_table: bool
) -> Dialect | None:
    """A tidy dialect, if a line that names one of the columns `marks` is the header. Above it is a title."""
    head, stated = stated_delimiter(head, keys)
    lone = None
    for index, line in enumerate(head[:_HEADER_WITHIN]):
        readings = [Dialect(each, keys.quoted, tidy=True) for each in stated or DELIMITERS]
        splits = [(record.cells, each) for each in readings for record in sample([line], each)]
        fitting = [split for split in splits if not marks.isdisjoint(map(clean_name, split[0]))]
        if not fitting:
            continue
        cells, dialect = max(fitting, key=lambda split: len(split[0]))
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
    """`LJ900-0001` and `LJ901-0002` are both `A9-9`."""
    return re.sub("[a-z]+", "a", re.sub("[A-Z]+", "A", re.sub(r"\d+", "9", cell.strip())))


def share_a_suffix(cells: Sequence[str], others: Sequence[str]) -> bool:
    """Whether some column holds the same kind of file in both."""
    suffixes = [FILE_SUFFIX.search(cell.strip()) for cell in cells]
    return any(s and other.strip().endswith(s[0]) for s, other in zip(suffixes, others, strict=False))


def _could_be_a_row(
    cells: Sequence[str], above: str, below: Sequence[str], dialect: Dialect, marks: Set[str]
) -> bool:
    """`b.wav,id` is a clip in Indonesian, and no header."""
    places = [at for at, cell in enumerate(cells) if clean_name(cell) in marks]
    if len(places) > 1:
        return False
    [at] = places
    rows = [row.cells for row in sample(below, dialect) if row.cells != cells and row.cells[at:]]
    peers = [row.cells for row in sample([above], dialect) if _filled(row.cells) >= _filled(cells)]
    if (peers and not rows) or any(share_a_suffix(one, row) for one in [cells, *peers] for row in rows):
        return True
    shapes = {shape_of(row[at]) for row in rows}
    if shape_of(cells[at]) not in shapes:
        return False
    # The name looks like the values under it. That alone is common, so it takes a second sign.
    are_codes = len(cells) > 1 and all(len(row[at].strip()) == len(cells[at].strip()) for row in rows)
    pairs = zip(cells if are_codes else cells[:at], rows[0], strict=False)
    has_a_number = any(shape_of(cell) == shape_of(other) in ("9", "9.9") for cell, other in pairs)
    return has_a_number or any(are_codes or shapes.intersection(map(shape_of, p[at : at + 1])) for p in peers)


def _headed(head: Sequence[str], index: int, dialect: Dialect) -> Dialect:
    _refuse_fence(head[:index])
    record = sample(head[index:], dialect)[0]
    header, line = [clean_value(cell) for cell in record.cells], index + record.end
    # Unnamed columns at the left are a margin or a data frame's index. Elsewhere they must be empty.
    names = [clean_name(cell) or (None if any(header[:at]) else "") for at, cell in enumerate(header)]
    refuse_twins(line, filter(None, names))
    dialect = dialect._replace(names=names, header=header, above=line, title_lines=index, pads=True)
    return _quoted_as_header(dialect, head[index])


def _quoted_as_header(dialect: Dialect, line: str) -> Dialect:
    has_quotes = any(part.lstrip().startswith('"') for part in line.split(dialect.delimiter))
    return dialect._replace(quoted=True) if has_quotes and dialect.quoted is None else dialect


def refuse_twins(line: int, names: Iterable[str]) -> None:
    if (name := doubled(names)) is not None:
        fix = "Rename one. If the file has no header, give its columns as `names` in [table]."
        raise BadLine(line, f"the column `{one_line(name[:80])}` is there twice.", fix)
