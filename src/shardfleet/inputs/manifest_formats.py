"""Lines of text as manifest rows: a table, JSON Lines, or one path a line."""

import csv
import json
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from shardfleet.inputs.dialect import DELIMITERS, BadLine, Dialect, dialect_of, records_of
from shardfleet.model.job import MAX_FIELDS, MAX_FIELDS_BYTES
from shardfleet.model.rows import TableKeys
from shardfleet.model.text import clean_name, one_line, some_of

_KEYS = frozenset({"input", "id"})
_NO_DELIMITER = "\x1f"
_HEADER_WITHIN = 100
_TABLES = (".csv", ".tsv")
_JSON = (".jsonl", ".ndjson", ".json")
_BLANK = " \t\n\r\u00a0\u200b\ufeff"
_NAME_A_COLUMN = (
    "Call the column of file paths `input`, or the column of shard names `id`. "
    'Or name it in [table]: file = "{path}" or id = "{name}".'
)
_ONE_OBJECT = 'Write one object a line, such as {"input": "a.wav"}. `jq -c ".[]"` converts an array.'


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    may_be_header: bool = False


def rows_of(lines: Iterator[str], name: str, keys: TableKeys) -> Iterator[Row]:
    suffix = posixpath.splitext(name)[1].lower()
    head = list(islice(lines, _HEADER_WITHIN))
    lines = chain(head, lines)
    first = next((line.strip(_BLANK) for line in head if line.strip(_BLANK)), "")
    if suffix in _JSON or re.match(r'\[?\s*\{\s*"', first):
        return _json_rows(lines, needs_key=not (keys.file or keys.id))
    if not keys.is_default:
        return _described_rows(lines, dialect_of(head, keys, "\t" if suffix == ".tsv" else ","))
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\n', head[0], re.IGNORECASE) if head else None
    header = _find_header(head, declared[1] if declared else DELIMITERS, suffix in _TABLES)
    if header is not None:
        index, delimiter = header
        return _table_rows(islice(lines, index, None), index, delimiter)
    if suffix in _TABLES:
        _refuse_headless_table(head[1:] if declared else head, 2 if declared else 1)
    return _path_rows(lines)


def _described_rows(lines: Iterator[str], dialect: Dialect) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELDS_BYTES))
    _refuse_twins(dialect.above, map(clean_name, filter(None, dialect.names)))
    for number, record in records_of(islice(lines, dialect.above, None), dialect, dialect.above + 1):
        if isinstance(record, BadLine):
            raise record
        yield Row(number, {clean_name(name): _clean(cell) for name, cell in record.items() if name})


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip(_BLANK))


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except (csv.Error, ValueError):
        return []


def _find_header(head: Sequence[str], delimiters: str, surely_a_table: bool) -> tuple[int, str] | None:
    """The header's index and delimiter. Whatever is above it is a title."""
    lone = None
    at_top = True
    for index, line in enumerate(head):
        splits = [([clean_name(cell) for cell in _cells(line, each)], each) for each in delimiters]
        fitting = [(names, each) for names, each in splits if not _KEYS.isdisjoint(names)]
        if fitting:
            names, delimiter = max(fitting, key=lambda split: len(split[0]))
            if sum(map(bool, names)) > 1:
                return index, delimiter
            # A lone `input` may be a title above the real header, or a file in a list of paths.
            if lone is None and (at_top or surely_a_table):
                lone = index, delimiter if len(names) > 1 else _NO_DELIMITER
        at_top = at_top and not line.strip(_BLANK)
    return lone


def _refuse_headless_table(head: Sequence[str], first_number: int) -> None:
    for number, line in enumerate(head, first_number):
        cells = max((_cells(line, delimiter) for delimiter in DELIMITERS), key=len)
        names = [name[:40] for name in map(_clean, cells) if name]
        if len(names) > 1:
            cause = f"no column is called `input` or `id`; this line has {some_of(names, 12)}."
            raise BadLine(number, cause, _NAME_A_COLUMN)


def _records(lines: Iterable[str], above: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELDS_BYTES))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = above + 1
    try:
        for cells in reader:
            yield number, [_clean(cell) for cell in cells]
            number = above + reader.line_num + 1
    except csv.Error as error:
        too_long = f"a value is over {MAX_FIELDS_BYTES:,} bytes, or " if "limit" in str(error) else ""
        raise BadLine(
            number,
            f"{too_long}a quote is unclosed or out of place.",
            'Quote a value from end to end, and double each quote within it: "say ""hi""".',
        ) from None


def _table_rows(lines: Iterable[str], above: int, delimiter: str) -> Iterator[Row]:
    records = _records(lines, above, delimiter)
    number, header = next(records)
    names = [clean_name(cell) for cell in header]
    columns = {name: index for index, name in enumerate(names) if name}
    if len(columns) > MAX_FIELDS:
        raise BadLine(number, f"it has {len(columns):,} columns; the limit is {MAX_FIELDS:,}.", "Drop some.")
    _refuse_twins(number, filter(None, names))
    # Unnamed columns at the left are a margin or a data frame's index. Elsewhere they must be empty.
    first, last = min(columns.values()), max(columns.values())
    gaps = [index for index in range(first, last) if not names[index]]
    for number, cells in records:
        if not any(cells[first:]) or cells == header:
            continue
        cells += [""] * (last + 1 - len(cells))
        if stray := next(filter(None, [*(cells[index] for index in gaps), *cells[last + 1 :]]), None):
            raise BadLine(
                number,
                f"the value {stray!r:.80} is under no column name.",
                f"Name its column in the header, or put quotes around a value that holds {delimiter!r}.",
            )
        yield Row(number, {name: cells[index] for name, index in columns.items()})


def _refuse_twins(number: int, names: Iterable[str]) -> None:
    for name, times in Counter(names).items():
        if times > 1:
            raise BadLine(number, f"`{one_line(name)}` is there twice.", "Rename or remove one of them.")


def _json_rows(lines: Iterable[str], *, needs_key: bool) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not (line := line.strip(_BLANK)):
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = (
                f"{error.msg}, column {error.colno}"
                if isinstance(error, json.JSONDecodeError)
                else "too large"
            )
            raise BadLine(number, f"it is not a line of JSON ({reason}).", _ONE_OBJECT) from None
        if not isinstance(value, dict):
            raise BadLine(number, "it is not a JSON object.", _ONE_OBJECT)
        # Programs write JSON and read it back by the same keys, so only our own two are tidied.
        names = [tidy if (tidy := key.strip().lower()) in _KEYS else key for key in value]
        fields = dict(zip(names, value.values(), strict=True))
        if len(fields) < len(names):
            _refuse_twins(number, names)
        if needs_key and _KEYS.isdisjoint(fields):
            cause = f"no key is called `input` or `id`; this line has {some_of(names, 12) or 'none'}."
            raise BadLine(number, cause, _NAME_A_COLUMN.replace("column", "key"))
        for key in _KEYS:
            if isinstance(fields.get(key), str):
                fields[key] = _clean(fields[key])
        yield Row(number, fields)


def _path_rows(lines: Iterable[str]) -> Iterator[Row]:
    at_top = True
    for number, line in enumerate(lines, 1):
        path = _clean(line)
        if len(path) > 2 and path[0] == path[-1] == '"':  # as Windows copies a path
            path = path[1:-1]
        if path and path != "#" and not path.startswith("# "):
            yield Row(number, {"input": path}, may_be_header=at_top)
            at_top = False
