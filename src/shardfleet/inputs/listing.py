"""The files that `input` names: a glob, a folder or a single file."""

import os
import posixpath
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile

from shardfleet.inputs.braces import expanded
from shardfleet.inputs.globs import ANY_DEPTH, Glob
from shardfleet.inputs.links import Links
from shardfleet.inputs.own_output import OwnOutput
from shardfleet.inputs.scopes import Scope, layout_of
from shardfleet.spec.errors import StoreError, UsageError
from shardfleet.spec.shard_spec import PRIVATE, RESERVED_NAMES
from shardfleet.storage.base import Entry, Reader
from shardfleet.storage.readers import Readers
from shardfleet.storage.sources import folder_at
from shardfleet.text.display import one_line, some_of, suggestion
from shardfleet.text.units import plural

_HINT_FILES = 2000
_HINT_SECONDS = 2.0


@dataclass
class ListingWarnings:
    """What a listing met that may not be what the user meant."""

    dangling: list[str] = field(default_factory=list)  # links that match, and lead nowhere
    absent: list[str] = field(default_factory=list)  # names that braces spell out, and no file has
    dead_urls: set[str] = field(default_factory=set)  # by name: their server says that they are not there
    dead_ends: list[str] = field(default_factory=list)  # such links where a folder could be
    other_runs: list[str] = field(default_factory=list)  # outputs whose files were taken in passing
    second_names: int = 0  # links to files that are taken under another name
    skipped_lines: int = 0  # of a manifest


def find_files(
    scopes: Sequence[Scope], readers: Readers, output: OwnOutput, warnings: ListingWarnings
) -> Iterator[Entry]:
    """Stream the matching files, each once, by their names in the run. Every scope must have at least one.

    Nothing is asked of a web server here, so its files have no size and no version.
    """
    _, prefixes = layout_of(scopes)
    links = Links(scopes, output)
    seen = set()
    for scope in scopes:
        prefix = prefixes[scope.root]
        for file in _files_in(scope, prefix, folder_at(scope.root, readers), output, warnings):
            name = prefix + file.name
            if name in seen:
                continue
            if len(scopes) > 1:
                seen.add(name)
            if links.is_second_name(scope, file.name):
                warnings.second_names += 1
            else:
                yield file._replace(name=name) if prefix else file


def _files_in(
    scope: Scope, prefix: str, store: Reader, output: OwnOutput, warnings: ListingWarnings
) -> Iterator[Entry]:
    if scope.url and scope.file:
        yield Entry(scope.file, 0, "")
        return
    glob = Glob(scope.pattern)
    dangling_before = len(warnings.dangling)
    # What braces spell out, before any wildcard, is asked for by name.
    spelt = [*takewhile(lambda part: not re.search(r"[*?[]", part), scope.pattern.rstrip("/").split("/"))]
    unseen = dict.fromkeys(expanded("/".join(spelt)) if "{" in "".join(spelt) else ())
    runs: list[str] = []
    folders: set[str] = set()

    def enter(folder: str) -> bool:
        if folder.endswith(f"/{PRIVATE}") and (not scope.pattern or ANY_DEPTH in scope.pattern):
            runs.append(posixpath.dirname(folder))
        path = f"{scope.root}/{folder}"
        if not glob.may_match_below(folder):
            return False
        if output.holds(path) and not store.remote:
            output.refuse_link(path, os.path.realpath(path))
        return not output.holds(path)

    def dangling(name: str) -> None:
        if glob.matches(name):
            warnings.dangling.append(prefix + name)
        elif glob.may_match_below(name) and not posixpath.splitext(name)[1]:
            warnings.dead_ends.append(prefix + name)

    if scope.file is None:
        files = (file for file in store.list(enter=enter, dangling=dangling) if glob.matches(file.name))
    else:
        files = (file for file in [store.stat(scope.file)] if file and file.name not in RESERVED_NAMES)
    for file in files:
        folders.add(file.name.rpartition("/")[0])
        if unseen:
            unseen.pop("/".join(file.name.split("/")[: len(spelt)]), None)
        file.name.encode()  # a name that is not UTF-8 could not travel in a message
        yield file
    warnings.other_runs += [
        prefix + run for run in runs if any(f"{one}/".startswith(f"{run}/") for one in folders)
    ]
    links = warnings.dangling[dangling_before:]
    if links and not folders:
        raise dangling_error(links)
    if not folders:
        wanted = "/".join(filter(None, [store.location, scope.file or scope.pattern]))
        raise UsageError(f"No input file matches {one_line(wanted)}.", _what_is_near(store, scope, output))
    warnings.absent += [prefix + name for name in unseen]


def dangling_error(links: Sequence[str]) -> UsageError:
    return UsageError(
        f"`input` matches {plural(len(links), 'link')} to a file that is not there: {some_of(links)}.",
        "Get the files (`git annex get`, `dvc pull`) or mount their disk. Or remove the links, or narrow `input`.",
    )


def absent_error(names: Sequence[str]) -> UsageError:
    return UsageError(
        f"The braces in `input` give {plural(len(names), 'name')} with no file: {some_of(names)}.",
        "Get the files, or correct the braces. A wildcard takes just those that are there.",
    )


def _what_is_near(store: Reader, scope: Scope, output: OwnOutput) -> str:
    """A hint for a pattern that matches nothing."""
    root = one_line(store.location)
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
    if os.path.islink(missing) and not os.path.exists(missing):
        return f"{one_line(missing)} is a link to something that is not there. Get that, or mount its disk."
    if os.path.exists(missing):
        return f"{one_line(missing)} is not a folder."
    try:
        nearest = suggestion(name, os.listdir(parent))
    except OSError as error:
        return f"Cannot look in {one_line(parent)}: {error.strerror}."
    advice = one_line(nearest) or "A relative path in a run file starts at that file's folder."
    return f"{one_line(missing)} does not exist. {advice}"
