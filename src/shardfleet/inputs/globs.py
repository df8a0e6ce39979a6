"""Matching names against a glob, one folder at a time, so that a listing can skip whole folders."""

import fnmatch
import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache

from shardfleet.inputs.braces import expanded
from shardfleet.spec.shard_spec import RESERVED_NAMES

ANY_DEPTH = "**"


class Glob:
    """`*`, `?`, `[..]` and braces stay within one name, and `**` is any number of folders.

    A pattern that ends in `**` or a slash takes every file below. As in a shell, a name that starts with a
    dot matches only a part that does.
    """

    def __init__(self, pattern: str) -> None:
        parts = [part for part in pattern.split("/") if part not in ("", ".")]
        if not parts or pattern.endswith("/"):
            parts.append(ANY_DEPTH)
        if parts[-1] == ANY_DEPTH:
            parts.append("*")
        self._parts = parts
        self._matchers = [_matcher(part) for part in parts]
        self._next_parts = lru_cache(maxsize=1024)(self._parts_after)

    def may_match_below(self, folder: str) -> bool:
        return bool(self._next_parts(folder))

    def matches(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return len(self._parts) - 1 in self._next_parts(folder) and self._matchers[-1](name)

    def _parts_after(self, folder: str) -> frozenset[int]:
        """The indices of the parts that a name in `folder` could be matched with."""
        last = len(self._parts) - 1
        reached = {0}
        if folder:
            parent, _, name = folder.rpartition("/")
            reached = {
                index if self._parts[index] == ANY_DEPTH else index + 1
                for index in self._next_parts(parent)
                if index < last and self._matchers[index](name)
            }
        for index in range(last):
            if index in reached and self._parts[index] == ANY_DEPTH:
                reached.add(index + 1)
        return frozenset(reached)


def _matcher(part: str) -> Callable[[str], bool]:
    part = unicodedata.normalize("NFC", part)
    spelt = {part, *expanded(part)}  # `take[1].wav` also means itself
    patterns = [fnmatch.translate(one) for one in spelt if re.search(r"[*?[]", one)]
    match = re.compile("|".join(patterns) or "(?!)").match
    wants_hidden = part.startswith(".")

    def matches(name: str) -> bool:
        if name in RESERVED_NAMES or (name.startswith(".") and not wants_hidden):
            return False
        name = unicodedata.normalize("NFC", name)
        return match(name) is not None or name in spelt

    return matches
