"""A manifest's rows as shards."""

import json
import math
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from shardfleet.inputs.dialect import BadLine
from shardfleet.inputs.manifest_formats import Row, rows_of
from shardfleet.inputs.manifest_lookup import Lookup
from shardfleet.inputs.manifest_text import manifest_lines
from shardfleet.inputs.own_output import OwnOutput
from shardfleet.model import locations
from shardfleet.model.errors import UsageError
from shardfleet.model.job import (
    MAX_FIELDS,
    MAX_FIELDS_BYTES,
    MAX_FILES_PER_SHARD,
    RESERVED_NAMES,
    Job,
    Source,
)
from shardfleet.model.rows import TableKeys, columns_in, fill_from
from shardfleet.model.text import clean_name, one_line, some_of
from shardfleet.storage.base import Entry

_BATCH_ROWS = 500
_MAX_DEPTH = 32
_MAX_PATH_BYTES = 4000
_URL = re.compile(r"\w+://")
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_SHRINK = "Keep large values in files, and list those files."


def manifest_jobs(location: str, keys: TableKeys, output: OwnOutput) -> Iterator[Job]:
    root, name = locations.split(location)
    lookup = Lookup()
    empty = True
    try:
        rows = rows_of(manifest_lines(location), name, keys)
        while batch := [(_checked(row), _paths_of(row, keys.file)) for row in islice(rows, _BATCH_ROWS)]:
            empty = False
            found = lookup.many([locations.resolve(path, root) for _, paths in batch for path in paths])
            for row, paths in batch:
                sources = tuple(_source(row, path, root, found, lookup, output) for path in paths)
                yield Job(_id_of(row, sources, keys.id), sources, row.fields)
    except BadLine as bad:
        raise UsageError(f"{one_line(location)}, line {bad.line}: {bad.cause}", bad.fix) from None
    if empty:
        raise UsageError(f"The manifest {one_line(location)} lists no shards.", "Add a row for each shard.")


def _checked(row: Row) -> Row:
    if len(row.fields) > MAX_FIELDS:
        raise BadLine(row.line, f"it has {len(row.fields):,} fields; the limit is {MAX_FIELDS:,}.", _SHRINK)
    if problem := _value_problem(row.fields, 0):
        raise BadLine(row.line, f"it holds {problem}.", "Write that value as text, or as null.")
    try:
        size = len(_encode(row.fields).encode())
    except UnicodeEncodeError:
        raise BadLine(row.line, "it holds half of a surrogate pair.", "Mend its \\u escapes.") from None
    if size > MAX_FIELDS_BYTES:
        raise BadLine(
            row.line, f"its fields take {size:,} bytes; the limit is {MAX_FIELDS_BYTES:,}.", _SHRINK
        )
    return row


def _value_problem(value: Any, depth: int) -> str | None:
    """What in `value` would not come back equal from JSON and msgpack."""
    if isinstance(value, float) and not math.isfinite(value):
        return f"{value}, which JSON cannot carry"
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return "a whole number of over 64 bits"
    if isinstance(value, dict | list):
        if depth > _MAX_DEPTH:
            return f"a value nested over {_MAX_DEPTH} deep"
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str) and (problem := _value_problem(item, depth + 1)):
                return problem
    return None


def _filled(row: Row, key: str, template: str) -> str:
    """A placeholder may be spelt as the header is, or as the field is."""
    values = {}
    for name in columns_in(template):
        if (field := name if name in row.fields else clean_name(name)) not in row.fields:
            cause = (
                f"`table.{key}` names `{one_line(name)}`, and the row has {some_of(list(row.fields), 30)}."
            )
            raise BadLine(row.line, cause, "Correct it. For a file with no header, set `names` in [table].")
        values[name] = row.fields[field]
    try:
        return fill_from(template, values)
    except ValueError as error:
        raise BadLine(row.line, f"{error}.", "Fill it in, or remove the line.") from None


def _paths_of(row: Row, template: str | None) -> list[str]:
    if not template and "input" not in row.fields:
        return []
    given = _filled(row, "file", template) if template else row.fields["input"]
    paths = given if isinstance(given, list) else [given]
    if not paths or given is None or "" in paths:
        raise BadLine(row.line, "its `input` is empty.", "Fill it in, or remove the line.")
    if len(paths) > MAX_FILES_PER_SHARD:
        raise BadLine(row.line, f"it has over {MAX_FILES_PER_SHARD:,} inputs.", "Spread them over more rows.")
    return [_clean_path(row, path) for path in paths]


def _clean_path(row: Row, path: object) -> str:
    if not isinstance(path, str) or "\0" in path or len(path.encode()) > _MAX_PATH_BYTES:
        raise BadLine(row.line, f"its `input` is not a path: {path!r:.80}.", "Give a file's path, as text.")
    if locations.is_remote(path):
        bucket, _, key = path.removeprefix(locations.S3).partition("/")
        if not bucket or not key:
            raise BadLine(row.line, f"{one_line(path)} names no file.", "Write s3://bucket/folder/file.")
        return path
    if _URL.match(path):
        raise BadLine(
            row.line,
            "its `input` is a URL, and only local paths and s3:// URLs are fetched.",
            "Call the column `url`, add an `id` column, and fetch shard.fields['url'] in the handler.",
        )
    return posixpath.normpath(os.path.expanduser(path) if path.startswith("~/") else path)


def spellings(path: str) -> list[str]:
    """The names that a file may really have: macOS decomposes accents, and Windows uses backslashes."""
    slashed = posixpath.normpath(path.replace("\\", "/")) if "\\" in path else path
    folder, slash, name = slashed.rpartition("/")
    mixes = [
        unicodedata.normalize(folder_form, folder) + slash + unicodedata.normalize(name_form, name)
        for folder_form in ("NFC", "NFD")
        for name_form in ("NFC", "NFD")
    ]
    return [spelling for spelling in dict.fromkeys([slashed, *mixes]) if spelling != path]


def _source(
    row: Row, path: str, root: str, found: Mapping[str, Entry], lookup: Lookup, output: OwnOutput
) -> Source:
    location = locations.resolve(path, root)
    file = found.get(location)
    for spelling in () if file else spellings(path):
        if file := lookup.one(locations.resolve(spelling, root)):
            path, location = spelling, locations.resolve(spelling, root)
            break
    if file is None:
        raise _missing(row, location)
    if output.holds(locations.split(location)[0]) or not RESERVED_NAMES.isdisjoint(path.split("/")):
        raise BadLine(
            row.line,
            f"{one_line(location)} is in this run's output, or is one of shardfleet's own files.",
            "Remove the line, or give `output` a folder of its own.",
        )
    return Source(path, file.size, file.version)


def _missing(row: Row, location: str) -> BadLine:
    if not locations.is_remote(location) and os.path.isdir(location):
        return BadLine(row.line, f"{one_line(location)} is a folder.", "List its files, one a row.")
    fix = "Correct or remove the line. A relative path starts at the manifest's folder."
    if row.may_be_header:
        fix += " If the line is a header, it needs a column called `input` or `id`."
    return BadLine(row.line, f"the input {one_line(location)} does not exist.", fix)


def _id_of(row: Row, sources: tuple[Source, ...], template: str | None) -> str:
    given = _filled(row, "id", template) if template else row.fields.get("id")
    if given is None or given == "":
        if len(sources) != 1:
            raise BadLine(row.line, "it has no `id`.", "Give it an `id`, or exactly one `input`.")
        given = posixpath.basename(sources[0].path)
    if isinstance(given, bool) or not isinstance(given, str | int):
        raise BadLine(row.line, f"its `id` is {given!r:.80}.", "Write an id as text, or as a whole number.")
    return unicodedata.normalize("NFC", str(given))
