"""Lines of text as manifest rows: a table, JSON Lines, or one path a line."""

import csv
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Set
from itertools import chain, islice
from typing import Any, NamedTuple

from shardfleet.inputs.manifest_advice import lacking_columns, lacking_header
from shardfleet.model.job import MAX_FIELDS_BYTES
from shardfleet.model.rows import TableKeys, columns_in
from shardfleet.model.text import BLANKS, clean_name, clean_value
from shardfleet.tables.dialect import DELIMITERS, HEAD_LINES, dialect_of, marked_dialect, refuse_twins, sample
from shardfleet.tables.records import BadLine, Dialect, records_of, with_quoting

_KEYS = frozenset({"input", "id"})
_TABLES = {".csv": ",", ".tsv": "\t"}
_JSON = (".jsonl", ".ndjson", ".json")
_ONE_OBJECT = 'Write one object a line, such as {"input": "a.wav"}. `jq -c ".[]"` converts an array.'


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    advice: str = ""  # for when its file does not exist


def rows_of(lines: Callable[[], Iterator[str]], name: str, keys: TableKeys) -> Iterator[Row]:
    """`lines` starts again at each call."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELDS_BYTES))
    suffix, head = posixpath.splitext(name)[1].lower(), list(islice(lines(), HEAD_LINES))
    marks = _marks(keys)
    if suffix in _JSON or re.match(r'\[?\s*\{\s*"', "".join(head).lstrip(BLANKS)):
        return typed_rows(_json_objects(lines()), keys)
    usual, is_described = _TABLES.get(suffix, ","), not keys.is_default
    if keys.names:
        dialect = dialect_of(head, keys, usual)._replace(tidy=True, names=list(map(clean_name, keys.names)))
        refuse_twins(1, filter(None, dialect.names))
        return _with_columns(_table_rows(lines, dialect), marks, keys)
    if found := marked_dialect(head, keys, marks, surely_a_table=is_described or suffix in _TABLES):
        return _with_columns(_table_rows(lines, found), marks, keys)
    bad = lacking_header(head, keys, usual)
    if bad and (keys.file or keys.id or keys.delimiter or (suffix in _TABLES and _has_columns(head))):
        raise bad
    return _path_rows(lines(), f"If this is no list of paths: {bad.cause} {bad.fix}" if bad else "")


def typed_rows(objects: Iterable[tuple[int, dict[str, Any]]], keys: TableKeys) -> Iterator[Row]:
    return _with_columns((_typed_row(*one) for one in objects), _marks(keys), keys)


def _marks(keys: TableKeys) -> Set[str]:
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


def _table_rows(lines: Callable[[], Iterator[str]], dialect: Dialect) -> Iterator[Row]:
    if any('"' in line for line in lines()):
        dialect = with_quoting(lines(), dialect)
    for number, record in records_of(islice(lines(), dialect.above, None), dialect, dialect.above + 1):
        if isinstance(record, BadLine):
            raise record
        record.pop("", None)  # a margin or an index
        if any(record.values()):
            yield Row(number, record)


def _json_objects(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        if not (line := line.strip(BLANKS)):
            continue
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            cause = f"it is not a line of JSON ({error.msg}, column {error.colno})."
            raise BadLine(number, cause, _ONE_OBJECT) from None
        except (ValueError, RecursionError):
            raise BadLine(number, "it is not a line of JSON (too large).", _ONE_OBJECT) from None
        if not isinstance(value, dict):
            raise BadLine(number, "it is not a JSON object.", _ONE_OBJECT)
        yield number, value


def _typed_row(number: int, value: dict[str, Any]) -> Row:
    """Programs write these and read them back by the same keys, so only our own two are tidied."""
    names = [tidy if (tidy := key.strip().lower()) in _KEYS else key for key in value]
    fields = dict(zip(names, value.values(), strict=True))
    if len(fields) < len(names):
        refuse_twins(number, names)
    for key in _KEYS:
        if isinstance(fields.get(key), str):
            fields[key] = clean_value(fields[key])
    return Row(number, fields)


def _path_rows(lines: Iterable[str], advice: str) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        path = clean_value(line)
        if len(path) > 2 and path[0] == path[-1] == '"':  # as Windows copies a path
            path = path[1:-1]
        if path and path != "#" and not path.startswith("# "):
            yield Row(number, {"input": path}, advice)
            advice = ""  # once one line is a path, the file is a list of them
