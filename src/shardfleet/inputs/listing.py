"""The files that `input` names: a glob, a folder or a single file."""

import os
import posixpath
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from shardfleet.inputs.globbing import Glob
from shardfleet.inputs.own_output import OwnOutput
from shardfleet.model import locations
from shardfleet.model.errors import StoreError, UsageError
from shardfleet.model.job import RESERVED_NAMES
from shardfleet.model.run import Run
from shardfleet.model.text import one_line, some_of, suggestion
from shardfleet.storage import open_store
from shardfleet.storage.base import Entry, Store

_HINT_FILES = 2000
_HINT_SECONDS = 2.0


class Scope(NamedTuple):
    root: str
    pattern: str = ""  # empty for everything below the root
    file: str | None = None


def scope_of(run: Run) -> Scope:
    assert run.input is not None
    fixed, pattern = locations.split_glob(run.input)
    if locations.is_remote(run.input) and not fixed.removeprefix("s3:").strip("/"):
        raise UsageError(f"{one_line(run.input)} names no single bucket.", "Write s3://bucket/folder/*.tar.")
    root = run.locate(fixed).rstrip("/") or "/"
    while pattern:
        name, _, rest = pattern.partition("/")
        path = f"{root.rstrip('/')}/{name}"
        if "*" in name or "?" in name or ("[" in name and not _exists(path)):
            return Scope(root, pattern)
        root, pattern = run.locate(path).rstrip("/"), rest
    if not run.input.endswith("/") and _is_file(root):
        folder, name = locations.split(root)
        return Scope(folder, file=name)
    return Scope(root)


def _is_file(location: str) -> bool:
    if not locations.is_remote(location):
        return os.path.isfile(location)
    folder, name = locations.split(location)
    return locations.is_remote(folder) and open_store(folder).stat(name) is not None


def _exists(location: str) -> bool:
    if not locations.is_remote(location):
        return os.path.exists(location)
    return _is_file(location) or next(open_store(location).list(), None) is not None


def find_files(store: Store, scope: Scope, output: OwnOutput) -> Iterator[Entry]:
    """Stream the matching files, of which there must be at least one."""
    glob = Glob(scope.pattern)

    def enter(folder: str) -> bool:
        return glob.may_match_below(folder) and not output.holds(f"{scope.root}/{folder}")

    if scope.file is None:
        files = (file for file in store.list(enter=enter) if glob.matches(file.name))
    else:
        files = (file for file in [store.stat(scope.file)] if file and file.name not in RESERVED_NAMES)
    found = False
    for file in files:
        found = True
        file.name.encode()  # a name that is not UTF-8 could not travel in a message
        yield file
    if not found:
        wanted = "/".join(filter(None, [scope.root, scope.file or scope.pattern]))
        raise UsageError(f"No input file matches {one_line(wanted)}.", _what_is_near(store, scope, output))


def _what_is_near(store: Store, scope: Scope, output: OwnOutput) -> str:
    root = one_line(scope.root)
    if "{" in scope.root + scope.pattern:
        return "Braces are not expanded; the wildcards are *, ?, [..] and **."
    if "\\" in scope.root + scope.pattern:
        return "Write paths with forward slashes."
    if not store.remote and not os.path.isdir(scope.root):
        return _missing_folder(scope.root)

    deadline = time.monotonic() + _HINT_SECONDS
    everything = Glob("")

    def enter(folder: str) -> bool:
        wanted = everything.may_match_below(folder) and not output.holds(f"{scope.root}/{folder}")
        return wanted and time.monotonic() < deadline

    try:
        names = [file.name for file in islice(store.list(enter=enter), _HINT_FILES)]
    except StoreError:
        return f"Check the pattern against the names in {root}."
    names = [name for name in names if everything.matches(name)]
    if not names:
        return f"{root} holds no files, apart from any that are hidden or are this run's output."
    last_part = posixpath.basename(scope.pattern)
    at_any_depth = Glob(f"**/{last_part}")
    if deeper := next(filter(at_any_depth.matches, names), None):
        return f"It holds {one_line(deeper)}. To search every folder, write {root}/**/{one_line(last_part)}."
    suffixes = Counter(posixpath.splitext(name)[1] or "no suffix" for name in names)
    held = some_of([suffix for suffix, _ in suffixes.most_common()])
    return f"The files in {root} have {held}, as in {one_line(names[0])}. Change the pattern to fit them."


def _missing_folder(path: str) -> str:
    parent, name = os.path.split(path)
    while not os.path.exists(parent):
        parent, name = os.path.split(parent)
    missing = os.path.join(parent, name)
    if os.path.exists(missing):
        return f"{one_line(missing)} is not a folder."
    try:
        nearest = suggestion(name, os.listdir(parent))
    except OSError as error:
        return f"Cannot look in {one_line(parent)}: {error.strerror}."
    advice = one_line(nearest) or "A relative path in a run file starts at that file's folder."
    return f"{one_line(missing)} does not exist. {advice}"
