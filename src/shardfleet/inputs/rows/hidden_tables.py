"""Files that hold many records though their suffix names no table. Each would be taken for one row."""

import heapq
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal

from shardfleet.spec.errors import StoreError, UsageError
from shardfleet.spec.shard_spec import Source
from shardfleet.storage.parallel import ordered_map
from shardfleet.storage.sources import Sources
from shardfleet.tables import base
from shardfleet.tables.base import DamagedError
from shardfleet.tables.formats import plain_suffix, possible_format_of, row_file
from shardfleet.text.display import one_line
from shardfleet.text.files import encoding_of

_MOST_OPENED = 200
_FIRST_READ = 64 * 1024
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_UNREAD_TABLE = re.compile(r"\.(orc|avro|(csv|tsv|jsonl|ndjson|json|tar)\.(bz2|xz|lz4))$", re.IGNORECASE)
_AS_FILES = 'To make one row of each file, set format = "files" in [rows].'

JsonFormat = Literal["json", "jsonl"]


def json_format(sources: Sources, path: str) -> JsonFormat | None:
    """The `format` that would read a `.json` file's records. None for a single document."""
    unreadable = (DamagedError, FileNotFoundError, StoreError, RecursionError)  # its own row will say so
    with suppress(*unreadable), row_file(sources, path, "json").stream() as stream:
        head = stream.read(_FIRST_READ)
        while True:
            more = stream.read(len(head)) if len(head) < base.MAX_LINE_CHARACTERS else b""
            head += more
            text = head.decode(encoding_of(head), "replace").lstrip()
            if not text.startswith("{"):
                return "json" if re.match(r"\[\s*\{", text) else None
            with suppress(ValueError):
                rest = text[json.JSONDecoder().raw_decode(text)[1] :].lstrip()
                if rest or not more:
                    return "jsonl" if rest.startswith("{") else None
            if not more:  # a torn first line must not hide the others
                return "jsonl" if re.search(r"^\{.*\}\s*$", text.partition("\n")[2], re.MULTILINE) else None
    return None


def _largest_json_with_records(sources: Sources, files: Iterable[Source]) -> tuple[str, JsonFormat] | None:
    """Opening every file would make publishing a folder of documents as slow as the run."""
    candidates = (file for file in files if plain_suffix(file.path) == ".json")
    paths = [file.path for file in heapq.nlargest(_MOST_OPENED, candidates, key=lambda file: file.size)]
    formats = ordered_map(lambda path: json_format(sources, path), paths, 16 if sources.remote else 1)
    return next(((path, found) for path, found in zip(paths, formats, strict=True) if found), None)


def are_tables(sources: Sources, files: Sequence[Source]) -> bool:
    """For files whose names leave it open."""
    formats = {possible_format_of(file.path) for file in files}
    if formats - {"files", "jsonl"}:
        return True
    found = _largest_json_with_records(sources, files) if "jsonl" in formats else None
    return found is not None and found[1] == "jsonl" and possible_format_of(found[0]) == "jsonl"


def may_hide_a_table(name: str) -> bool:
    return plain_suffix(name) == ".json" or _table_by_name(name) is not None


def refuse_hidden_tables(sources: Sources, files: Sequence[Source]) -> None:
    for file in files:
        if named := _table_by_name(file.path):
            kind, fix = named
            raise UsageError(
                f"{one_line(file.path)} is {kind}, and would be taken for one row.", f"{fix} {_AS_FILES}"
            )
    if found := _largest_json_with_records(sources, files):
        path, format = found
        raise UsageError(
            f"{one_line(path)} holds many records, and would be taken for one row.",
            f'To make a row of each record, set format = "{format}" in [rows]. {_AS_FILES}',
        )


def _table_by_name(name: str) -> tuple[str, str] | None:
    """What kind of table it is, and how to have it read."""
    if name.lower().endswith(_SPREADSHEETS):
        return "a spreadsheet", "Save it as CSV."
    if _UNREAD_TABLE.search(name):
        return "a table in a form that is not read", "Convert it to Parquet, or pack it with gzip or zstd."
    if possible_format_of(name) == "arrow":
        return "an Arrow table", 'Narrow `input` to the tables, and set format = "arrow" in [rows].'
    return None
