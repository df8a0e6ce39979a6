"""Text as manifest rows, tidied: a table, JSON, or one path a line."""

import re
from collections.abc import Iterable, Iterator, Set
from itertools import chain, islice
from typing import Any, NamedTuple

from shardfleet.inputs.manifest.advice import lacking_columns, lacking_header
from shardfleet.spec.row_keys import TableKeys, columns_in
from shardfleet.tables.base import Span, Table
from shardfleet.tables.dialect import DELIMITERS, HEAD_LINES, dialect_of, marked_dialect, refuse_twins, sample
from shardfleet.tables.json_array import JsonArrayTable
from shardfleet.tables.records import BadLine, Dialect
from shardfleet.tables.text import CsvTable, JsonLinesTable, LinesTable, TextTable
from shardfleet.tables.text_file import TextFile
from shardfleet.text.files import BLANKS, clean_name, clean_value

_KEYS = frozenset({"input", "id"})
_TABLES = {".csv": ",", ".tsv": "\t"}
_JSON = (".jsonl", ".ndjson", ".json")


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    advice: str = ""  # for when its file does not exist


def text_rows(text: TextFile, suffix: str, keys: TableKeys) -> tuple[Table, Iterator[Row]]:
    """The rows, and the table that they are read from."""
    head = text.first_lines(HEAD_LINES)
    marks = _marks(keys)
    start = text.head.lstrip(BLANKS)
    if suffix in _JSON or re.match(r'\[?\s*\{\s*"', start):
        objects = JsonArrayTable(text) if start.startswith("[") else JsonLinesTable(text)
        return objects, typed_rows(_records(objects), keys)
    usual = _TABLES.get(suffix, ",")
    dialect: Dialect | None
    if keys.names:
        dialect = dialect_of(head, keys, usual)._replace(tidy=True, names=list(map(clean_name, keys.names)))
        refuse_twins(1, filter(None, dialect.names))
    else:
        is_described = any(key != "encoding" for key in keys.model_dump(exclude_defaults=True))
        dialect = marked_dialect(head, keys, marks, surely_a_table=is_described or suffix in _TABLES)
    if dialect:
        table = CsvTable(text, dialect)
        return table, _with_columns(_table_rows(table), marks, keys)
    bad = lacking_header(head, keys, usual)
    if bad and (keys.file or keys.id or keys.delimiter or (suffix in _TABLES and _has_columns(head))):
        raise bad
    paths = LinesTable(text)
    return paths, _path_rows(paths, f"If this is no list of paths: {bad.cause} {bad.fix}" if bad else "")


def typed_rows(objects: Iterable[tuple[int, dict[str, Any]]], keys: TableKeys) -> Iterator[Row]:
    return _with_columns((_typed_row(*one) for one in objects), _marks(keys), keys)


def _marks(keys: TableKeys) -> Set[str]:
    """The column names by which a header is known."""
    return {clean_name(name) for name in columns_in(f"{keys.file}{keys.id}")} or _KEYS


def _has_columns(head: list[str]) -> bool:
    records = (record for each in DELIMITERS for record in sample(head, Dialect(each, None, tidy=True)))
    return any(sum(map(bool, map(clean_value, record.cells))) > 1 for record in records)


def _with_columns(rows: Iterator[Row], marks: Iterable[str], keys: TableKeys) -> Iterator[Row]:
    """Checked ahead, so that the advice can go by several rows."""
    if first := list(islice(rows, 1)):
        found = [mark in map(clean_name, first[0].fields) for mark in marks]
        if not (all(found) if keys.file or keys.id else any(found)):
            some = [row.fields for row in chain(first, islice(rows, 20))]
            raise lacking_columns(first[0].line, some, keys)
    return chain(first, rows)


def _records(table: TextTable | JsonArrayTable) -> Iterator[tuple[int, dict[str, Any]]]:
    """A row that cannot be read stops the publish."""
    for line, record, _ in table.records(Span()):
        if isinstance(record, BadLine):
            raise record
        yield line, record


def _table_rows(table: CsvTable) -> Iterator[Row]:
    for line, record in _records(table):
        record.pop("", None)  # a margin or an index
        if any(record.values()):
            yield Row(line, record)
        else:
            table.skipped_lines += 1


def _typed_row(number: int, value: dict[str, Any]) -> Row:
    """Programs write these and read them back by the same keys, so only our own two are tidied."""
    names = [key.strip().lower() if key.strip().lower() in _KEYS else key for key in value]
    fields = dict(zip(names, value.values(), strict=True))
    if len(fields) < len(names):
        refuse_twins(number, names)
    for key in _KEYS:
        if isinstance(fields.get(key), str):
            fields[key] = clean_value(fields[key])
    return Row(number, fields)


def _path_rows(table: LinesTable, advice: str) -> Iterator[Row]:
    for number, record in _records(table):
        path = clean_value(record["text"])
        if len(path) > 2 and path[0] == path[-1] == '"':  # as Windows copies a path
            path = path[1:-1]
        if path and path != "#" and not path.startswith("# "):
            yield Row(number, {"input": path}, advice)
            advice = ""  # once one line is a path, the file is a list of them
        else:
            table.skipped_lines += 1
