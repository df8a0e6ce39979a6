"""The user's own Python files that a handler is made of, and their hash."""

import ast
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from types import ModuleType

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)))
)


def is_users_own(file: str) -> bool:
    """Anything but Python's own library, shardfleet and installed packages."""
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return os.path.isabs(file) and not is_installed and not file.startswith(_LIBRARIES)


def hash_of(files: Iterable[str], words: Iterable[str] = ()) -> str:
    hasher = hashlib.sha256("\0".join(words).encode())
    for path in sorted(files):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                hasher.update(file.read())
    return hasher.hexdigest()[:16]


def own_files(handler_file: str, imported: Iterable[ModuleType], search_path: list[str]) -> set[str]:
    """With those that an `import` inside a function would load later. This imports nothing."""
    loaded = (
        getattr(module, "__dict__", {}).get("__file__") for module in imported
    )  # getattr may load a lazy one
    waiting = [handler_file, *(file for file in loaded if isinstance(file, str) and is_users_own(file))]
    found: set[str] = set()
    while waiting:
        file = waiting.pop()
        if file not in found:
            found.add(file)
            waiting += _imported_by(file, search_path)
    return found


def _imported_by(file: str, search_path: list[str]) -> Iterator[str]:
    tree = None
    with suppress(OSError, SyntaxError, ValueError), open(file, "rb") as source:
        tree = ast.parse(source.read()) if file.endswith(".py") else None
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_along(alias.name, search_path)
        elif isinstance(node, ast.ImportFrom):
            package = os.path.normpath(os.path.join(file, *[os.pardir] * node.level))
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if node.module else alias.name
                yield from _files_along(name, [package] if node.level else search_path)


def _files_along(name: str, search_path: list[str]) -> Iterator[str]:
    """Of each package on the way to a module, and of the module."""
    for part in name.split("."):
        spec = PathFinder.find_spec(part, search_path) if part not in sys.builtin_module_names else None
        if spec is None or (spec.origin and not is_users_own(spec.origin)):
            return
        if spec.origin:
            yield spec.origin
        folders = [os.path.join(folder, part) for folder in search_path]
        search_path = [os.path.dirname(spec.origin)] if spec.origin else list(filter(os.path.isdir, folders))
        if spec.submodule_search_locations is None:
            return
