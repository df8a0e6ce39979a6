"""From the entries of `input` to the folders that are searched, and to the names that their files get."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote

from shardfleet.inputs.braces import expanded
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.storage.layout import InputLayout
from shardfleet.storage.readers import Readers
from shardfleet.storage.sources import folder_at
from shardfleet.text import locations
from shardfleet.text.display import one_line

_SPANS_FOLDERS = re.compile(r"\{[^{}]*/")


class Scope(NamedTuple):
    """One entry of `input`: a folder with a pattern, or a single file in it."""

    root: str
    pattern: str = ""  # empty for everything below the root
    file: str | None = None
    url: str | None = None  # of that file, on the web


def scopes_of(run: Run, readers: Readers) -> list[Scope]:
    return list(_told_apart(scope for given in run.input_patterns for scope in _scopes(run, given, readers)))


def _told_apart(scopes: Iterable[Scope]) -> Iterator[Scope]:
    """Of URLs that differ only in their query, each but the first has a hash of that in its name."""
    first_queries: dict[tuple[str, str], str] = {}
    for scope in scopes:
        if scope.url and scope.file:
            query = locations.query_hash(scope.url)
            if first_queries.setdefault((scope.root, scope.file), query) != query:
                stem, dot, suffixes = scope.file.partition(".")
                scope = scope._replace(file=f"{stem}-{query or 'plain'}{dot}{suffixes}")
        yield scope


def _scopes(run: Run, given: str, readers: Readers) -> Iterator[Scope]:
    if locations.is_web(given):
        yield from map(_web_scope, expanded(given))
        return
    in_one_part = "{" not in locations.origin_of(given) and not _SPANS_FOLDERS.search(given)
    patterns = [given] if in_one_part else expanded(given)
    for pattern in patterns:
        yield _scope_of(run, pattern, readers)


def _web_scope(url: str) -> Scope:
    folder, name = locations.split(url)
    if not name or not locations.origin_of(folder).partition("://")[2] or "*" in folder + name:
        raise UsageError(
            f"{one_line(locations.shown(url))} names no single file, and a web server cannot be searched.",
            "Name the files with braces, as in train-{000..127}.tar, or in a list or a `manifest`.",
        )
    return Scope(folder, file=unquote(name), url=url)


def _scope_of(run: Run, given: str, readers: Readers) -> Scope:
    fixed, pattern = locations.split_glob(given)
    if locations.is_remote(given) and not fixed.partition(":")[2].strip("/"):
        raise UsageError(
            f"{one_line(locations.shown(given))} names no single bucket or host.",
            f"Write {locations.scheme_of(given)}://name/folder/*.tar.",
        )
    root = run.locate(fixed).rstrip("/") or "/"
    while pattern:
        name, _, rest = pattern.partition("/")
        path = f"{root.rstrip('/')}/{name}"
        may_be_a_pattern = "[" in name or expanded(name) != [name]
        if "*" in name or "?" in name or (may_be_a_pattern and not _exists(path, readers)):
            return Scope(root, pattern)
        root = run.locate(path).rstrip("/")
        pattern = rest
    if not given.endswith("/") and _is_file(root, readers):
        folder, name = locations.split(root)
        return Scope(folder, file=name)
    return Scope(root)


def _is_file(location: str, readers: Readers) -> bool:
    if not locations.is_remote(location):
        return os.path.isfile(location)
    reader, name = readers.find(location)
    return bool(name) and reader.stat(name) is not None


def _exists(location: str, readers: Readers) -> bool:
    if not locations.is_remote(location):
        return os.path.exists(location)
    return _is_file(location, readers) or next(folder_at(location, readers).list(), None) is not None


def _shared_folder(roots: Iterable[str]) -> str:
    columns = zip(*(root.split("/") for root in roots), strict=False)
    return "/".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns)) or "/"


def _label(origin: str) -> str:
    return re.sub(r"[^\w.-]", "_", locations.shown(origin).partition("://")[2]) if origin else "local"


def layout_of(scopes: Sequence[Scope]) -> tuple[InputLayout, dict[str, str]]:
    """Where the inputs lie, and for each scope's root, what the names of its files begin with."""
    by_origin: dict[str, set[str]] = defaultdict(set)
    for scope in scopes:
        by_origin[locations.origin_of(scope.root)].add(scope.root)
    labels = [_label(origin) for origin in by_origin]
    mounts, prefixes = {}, {}
    for label, (origin, roots) in zip(labels, by_origin.items(), strict=True):
        label = f"{locations.scheme_of(origin)}_{label}" if labels.count(label) > 1 else label
        if label in mounts:
            raise UsageError(f"`input` reaches {label} as two users.", "Keep to one, or use a `manifest`.")
        mounts[label] = top = _shared_folder(roots)
        for root in roots:
            below = f"{root}/".removeprefix(top).lstrip("/")
            below = unquote(below) if locations.is_web(root) else below
            prefixes[root] = f"{label}/{below}" if len(labels) > 1 else below
    plain = InputLayout(mounts=mounts) if len(mounts) > 1 else InputLayout(mounts[labels[0]])
    urls: dict[str, str] = {}
    for scope in (scope for scope in scopes if scope.url):
        name, url = f"{prefixes[scope.root]}{scope.file}", scope.url or ""
        if urls.setdefault(name, url).partition("?")[2] != url.partition("?")[2]:
            raise UsageError(
                f"Two URLs in `input` differ only in their signature or token, so both would be `{one_line(name)}`.",
                "If they are one file, remove one. If not, list them in a `manifest`, each with its own `id`.",
            )
    unusual_urls = {name: url for name, url in urls.items() if url != plain.location(name)}
    return plain._replace(urls=unusual_urls), prefixes
