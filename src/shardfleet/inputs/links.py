"""Inputs that are reached through symbolic links: each file is taken once, and none from the run's own output."""

import os
from collections.abc import Sequence
from functools import lru_cache

from shardfleet.inputs.globs import Glob
from shardfleet.inputs.own_output import OwnOutput
from shardfleet.inputs.scopes import Scope
from shardfleet.text import locations


class Links:
    def __init__(self, scopes: Sequence[Scope], output: OwnOutput) -> None:
        self._output = output
        self._local = [scope for scope in scopes if not locations.is_remote(scope.root)]
        self._real_folder = lru_cache(maxsize=1024)(os.path.realpath)
        self._globs = {scope: Glob(scope.pattern) for scope in self._local if scope.file is None}
        self._named = {os.path.join(scope.root, scope.file) for scope in self._local if scope.file}
        self._taken: set[str] = set()  # the real paths of files that only links lead to

    def is_second_name(self, scope: Scope, name: str) -> bool:
        """Whether the file is taken under another name, which is its own if `input` has that."""
        if locations.is_remote(scope.root):
            return False
        path = os.path.join(scope.root, name)
        folder, base = os.path.split(path)
        is_link = os.path.islink(path)
        real = os.path.realpath(path) if is_link else os.path.join(self._real_folder(folder), base)
        if is_link:
            self._output.refuse_link(path, real)
        elif len(self._local) == 1 and real == os.path.join(self._real_folder(scope.root), name):
            return False
        own_name = self._own_name(real)
        if own_name is not None:
            return own_name != path
        if is_link and _is_in_a_content_store(real, self._real_folder(folder)):
            return False
        is_taken = real in self._taken
        self._taken.add(real)
        return is_taken

    def _own_name(self, real: str) -> str | None:
        """The path by which `input` reaches a file with no link below its fixed folders, if it does."""
        if real in self._named:
            return real
        for scope, glob in self._globs.items():
            root = os.path.join(self._real_folder(scope.root), "")
            if real.startswith(root) and glob.matches(real[len(root) :]):
                return os.path.join(scope.root, real[len(root) :])
        return None


def _is_in_a_content_store(target: str, folder: str) -> bool:
    """git-annex, DVC and the Hub's cache keep one copy of all the files that are equal. Their links are those files."""
    below = os.path.relpath(os.path.dirname(target), os.path.commonpath([target, folder]))
    return any(part == "blobs" or (part.startswith(".") and part != ".") for part in below.split("/"))
