"""The user's own Python files that a handler is made of, and their hash."""

import ast
import copyreg
import dis
import functools
import hashlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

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


_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__firstlineno__",
    "__slotnames__",
    "_abc_impl",
    "__dataclass_fields__",
}


class CellHash:
    """Hashes what a handler does and all that it uses, but not where or when its cells were run."""

    def __init__(self) -> None:
        self.hasher = hashlib.sha256()
        self.files: set[str] = set()
        self._seen: dict[int, object] = {}  # kept alive, so that no id is used twice

    def add(self, value: Any) -> None:
        if isinstance(value, bytes | bytearray):
            self.hasher.update(b"%d:%s" % (len(value), value))
        elif value is None or value is ... or isinstance(value, str | int | float | complex):
            self.hasher.update(f"{value!a},".encode())
        elif isinstance(value, tuple) or id(value) not in self._seen:
            self._seen[id(value)] = value
            self.add(type(value).__name__)
            for part in self._parts(value):
                self.add(part)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, list | tuple):
            yield from (len(value), *value)
        elif isinstance(value, Mapping):
            yield from (len(value), *value.items())
        elif isinstance(value, set | frozenset):
            yield from sorted(value, key=repr)
        elif isinstance(value, CodeType):
            self.files.add(value.co_filename)
            yield from (value.co_code, value.co_names, value.co_varnames, value.co_consts)
        elif isinstance(value, ModuleType):
            yield from (value.__name__, _users_source(value))
        elif isinstance(value, FunctionType | type) and value.__module__ != "__main__":
            yield from (value.__qualname__, sys.modules.get(value.__module__))
        elif isinstance(value, FunctionType):
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
            with suppress(ValueError):  # a cell that has no value yet
                yield [cell.cell_contents for cell in value.__closure__ or ()]
            yield [value.__globals__.get(name) for name in sorted(_names_in(value.__code__))]
        elif isinstance(value, type):
            yield from (value.__bases__, {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING})
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif isinstance(value, staticmethod | classmethod) or (
            callable(value) and hasattr(value, "__wrapped__")
        ):
            yield inspect.unwrap(value)
        else:
            with suppress(Exception):
                reduce = copyreg.dispatch_table.get(type(value), lambda one: one.__reduce_ex__(4))
                yield [[*part] if isinstance(part, Iterator) else part for part in reduce(value)]


def _names_in(code: CodeType) -> set[str]:
    """Of the globals that it reads, and not of attributes, which a notebook's other variables may share."""
    names = {one.argval for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _users_source(module: ModuleType) -> bytes:
    """Of a file beside the notebook."""
    file = vars(module).get("__file__") or ""
    is_users = file.startswith(os.getcwd() + os.sep) and "-packages" not in file and os.path.isfile(file)
    return Path(file).read_bytes() if is_users else b""
