"""A manifest's rows as shards."""

import json
import math
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from shardfleet.inputs.listing import ListingWarnings
from shardfleet.inputs.lookup import Lookup
from shardfleet.inputs.manifest.file import manifest_rows
from shardfleet.inputs.manifest.formats import Row
from shardfleet.inputs.own_output import OwnOutput
from shardfleet.inputs.url_probes import EarlierInputs
from shardfleet.spec.errors import UsageError
from shardfleet.spec.iterables import batched
from shardfleet.spec.row_keys import TableKeys, columns_in, fill_from
from shardfleet.spec.shard_spec import (
    MAX_FIELDS,
    MAX_FIELDS_BYTES,
    MAX_FILES_PER_SHARD,
    RESERVED_NAMES,
    ShardSpec,
    Source,
)
from shardfleet.storage.base import Entry
from shardfleet.storage.readers import Readers
from shardfleet.tables.records import BadLine
from shardfleet.text import locations
from shardfleet.text.display import one_line, some_of
from shardfleet.text.files import clean_name
from shardfleet.text.passwords import without_passwords

_BATCH_ROWS = 500
_MAX_DEPTH = 32
_MAX_PATH_BYTES = 4000
_WHOLE_URL = re.compile(r"\w+://[^/?#\s]+(?P<path>/[^?#\0-\x1f]*)?([?#][^\0-\x1f]*)?")
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_SHRINK = "Keep large values in files, and list those files."


def manifest_shards(
    location: str,
    keys: TableKeys,
    readers: Readers,
    output: OwnOutput,
    earlier: EarlierInputs,
    warnings: ListingWarnings,
) -> Iterator[ShardSpec]:
    root = locations.split(location)[0]
    lookup = Lookup(readers)
    empty = True
    try:
        rows = manifest_rows(location, keys, readers, warnings)
        with_paths = ((_checked(row), _paths_of(row, keys.file, root)) for row in rows)
        for batch in batched(with_paths, _BATCH_ROWS):
            empty = False
            places = (locations.resolve(path, root) for _, paths in batch for path in paths)
            # A request for each web URL would make publishing as slow as the run.
            found = lookup.many([place for place in places if not locations.is_web(place)])
            for row, paths in batch:
                sources = tuple(_source(row, path, root, found, lookup, output, earlier) for path in paths)
                yield ShardSpec(_id_of(row, sources, keys.id), sources, row.fields)
    except BadLine as bad:
        cause, fix = (without_passwords(text) for text in (bad.cause, bad.fix))
        raise UsageError(f"{one_line(locations.shown(location))}, line {bad.line}: {cause}", fix) from None
    if empty:
        raise UsageError(
            f"The manifest {one_line(locations.shown(location))} lists no shards.",
            "Add a row for each shard.",
        )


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
    if not isinstance(value, dict | list):
        return None
    if depth > _MAX_DEPTH:
        return f"a value nested over {_MAX_DEPTH} deep"
    items = value.values() if isinstance(value, dict) else value
    for item in items:
        problem = None if isinstance(item, str) else _value_problem(item, depth + 1)
        if problem:
            return problem
    return None


def _filled(row: Row, key: str, template: str) -> str:
    """A placeholder may be spelt as the header is, or as the field is."""
    values = {}
    for name in columns_in(template):
        field = name if name in row.fields else clean_name(name)
        if field not in row.fields:
            cause = (
                f"`table.{key}` names `{one_line(name)}`, and the row has {some_of(list(row.fields), 30)}."
            )
            raise BadLine(row.line, cause, "Correct the placeholder, or add the value to the line.")
        values[name] = row.fields[field]
    try:
        return fill_from(template, values)
    except ValueError as error:
        raise BadLine(row.line, f"{error}.", "Fill it in, or remove the line.") from None


def _paths_of(row: Row, template: str | None, root: str) -> list[str]:
    if not template and "input" not in row.fields:
        return []
    given = _filled(row, "file", template) if template else row.fields["input"]
    paths = given if isinstance(given, list) else [given]
    if not paths or given is None or "" in paths:
        raise BadLine(row.line, "its `input` is empty.", "Fill it in, or remove the line.")
    if len(paths) > MAX_FILES_PER_SHARD:
        raise BadLine(row.line, f"it has over {MAX_FILES_PER_SHARD:,} inputs.", "Spread them over more rows.")
    paths = [_clean_path(row, path) for path in paths]
    if not locations.is_remote(root):
        return paths
    for path in paths:
        is_local_file_of_a_bucket = locations.is_s3(root) and not locations.is_remote(path)
        if not is_local_file_of_a_bucket and not locations.may_name(root, locations.resolve(path, root)):
            raise BadLine(
                row.line,
                f"a manifest from a URL cannot name {one_line(locations.shown(path))[:200]}.",
                "If you trust it, download it and give its path.",
            )
    return paths


def _clean_path(row: Row, path: object) -> str:
    if isinstance(path, str) and locations.is_web(path):
        if not _WHOLE_URL.fullmatch(path):
            fix = f"Write it as https://host/folder/file.\n{row.advice}".strip()
            raise BadLine(row.line, "its URL is not well formed.", fix)
        return path
    if not isinstance(path, str) or "\0" in path or len(path.encode()) > _MAX_PATH_BYTES:
        raise BadLine(row.line, f"its `input` is not a path: {path!r:.80}.", "Give a file's path, as text.")
    if locations.has_stray_query(path):
        raise BadLine(
            row.line, "its URL has a query, as only a web URL may.", "Give the https:// form of it."
        )
    if scheme := locations.scheme_of(path):
        if not path.removeprefix(locations.origin_of(path)).strip("/"):
            raise BadLine(
                row.line, f"{one_line(path)} names no file.", f"Write {scheme}://bucket/folder/file."
            )
        return path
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
    row: Row,
    path: str,
    root: str,
    found: Mapping[str, Entry],
    lookup: Lookup,
    output: OwnOutput,
    earlier: EarlierInputs,
) -> Source:
    location = locations.resolve(path, root)
    if locations.is_web(location):
        return Source(path, 0, "")
    if locations.is_foreign(location):  # if it is dead, its shard fails
        return earlier.settled(
            Source(path, *found[location][1:]) if location in found else Source(path, 0, "")
        )
    file = found.get(location)
    if file is None:
        for spelling in spellings(path):
            if file := lookup.one(locations.resolve(spelling, root)):
                path = spelling
                location = locations.resolve(spelling, root)
                break
    if file is None:
        raise _missing(row, location)
    if output.holds(locations.split(location)[0]) or not RESERVED_NAMES.isdisjoint(path.split("/")):
        raise BadLine(
            row.line,
            f"{one_line(location)} is in this run's output, or is one of shardfleet's own files.",
            "Remove the line, or give `output` a folder of its own.",
        )
    if not locations.is_remote(location) and os.path.islink(location):
        output.refuse_link(location, os.path.realpath(location))
    return Source(path, file.size, file.version)


def _missing(row: Row, location: str) -> BadLine:
    if not locations.is_remote(location) and os.path.isdir(location):
        return BadLine(row.line, f"{one_line(location)} is a folder.", "List its files, one a row.")
    if not locations.is_remote(location) and os.path.islink(location):
        return BadLine(
            row.line,
            f"{one_line(location)} is a link to {one_line(os.readlink(location))}, where there is no file.",
            "Fetch its content (`git annex get`, `dvc pull`), or remove the line.",
        )
    fix = (
        "Correct or remove the line. A relative path starts at the manifest's folder; "
        'for files in another, write it into [table]: file = "clips/{path}".'
    )
    return BadLine(
        row.line, f"the input {one_line(location)} does not exist.", f"{fix}\n{row.advice}".strip()
    )


def _file_name(path: str) -> str:
    url = _WHOLE_URL.fullmatch(path) if locations.is_web(path) else None
    if url:
        return unquote(posixpath.basename(url["path"] or ""))
    return posixpath.basename(path)


def _id_of(row: Row, sources: tuple[Source, ...], template: str | None) -> str:
    given = _filled(row, "id", template) if template else row.fields.get("id")
    if given is None or given == "":
        if len(sources) != 1:
            raise BadLine(row.line, "it has no `id`.", "Give it an `id`, or exactly one `input`.")
        given = _file_name(sources[0].path)
        if not given:
            fix = 'Give it an `id`, or name a column in [table]: id = "{name}".'
            raise BadLine(row.line, "it has no `id`, and its URL ends in no file name.", fix)
    if isinstance(given, bool) or not isinstance(given, str | int):
        raise BadLine(row.line, f"its `id` is {given!r:.80}.", "Write an id as text, or as a whole number.")
    return unicodedata.normalize("NFC", str(given))
