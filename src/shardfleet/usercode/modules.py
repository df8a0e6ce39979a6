"""The user's own modules that a file imports, found without importing any."""

import ast
import importlib.util
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder

from shardfleet.usercode.syntax import parsed

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)))
)


def is_users_own(file: str) -> bool:
    """Anything but Python's own library, shardfleet and installed packages."""
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return os.path.isabs(file) and not is_installed and not file.startswith(_LIBRARIES)


@dataclass
class Module:
    name: str  # as a path below the folder that it is imported from, such as `tools/text.py`
    path: str
    source: bytes
    tree: ast.Module | None  # None if it is not valid Python

    @cached_property
    def bindings(self) -> dict[str, list[ast.AST]]:
        """By name: the definitions, assignments and `from` statements that give it a value, at any depth."""
        found: dict[str, list[ast.AST]] = defaultdict(list)
        for node in ast.walk(self.tree) if self.tree else ():
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                found[node.name].append(node)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                found[node.id].append(node)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    found[alias.asname or alias.name].append(node)
        return dict(found)


def read_module(name: str, path: str) -> Module:
    source = b""
    with suppress(OSError), open(path, "rb") as file:
        source = file.read()
    return Module(name, path, source, parsed(source))


def modules_along(dotted: str, search_path: Sequence[str], folder: str = "") -> Iterator[tuple[str, str]]:
    """Yield the name and the path of each package on the way to a module, and of the module.

    `folder` is the name of the package that a relative import starts from.
    """
    for position, part in enumerate(dotted.split(".")):
        spec = _find(part, search_path, is_top_level=not position and not folder)
        if spec is None or (spec.origin and not is_users_own(spec.origin)):
            return
        is_package = spec.submodule_search_locations is not None
        if spec.origin and spec.origin.endswith(".py"):
            name = f"{part}/__init__.py" if is_package else f"{part}.py"
            yield os.path.normpath(os.path.join(folder, name)), spec.origin
        if not is_package:
            return
        folder = os.path.join(folder, part)
        if spec.origin:
            search_path = [os.path.dirname(spec.origin)]
        else:
            search_path = [os.path.join(place, part) for place in search_path]


def _find(name: str, search_path: Sequence[str], *, is_top_level: bool) -> ModuleSpec | None:
    if is_top_level and name in sys.builtin_module_names:
        return None
    spec = PathFinder.find_spec(name, search_path)
    if spec is None and is_top_level and name not in sys.modules:
        with suppress(ImportError, ValueError):
            return importlib.util.find_spec(name)  # an editable install may have a finder of its own
    if spec is None and is_top_level:
        return getattr(sys.modules[name], "__spec__", None)
    return spec


def imported_by(
    module: Module, nodes: Iterable[ast.AST], search_path: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Yield the name and the path of each module that the `import` statements among `nodes` would load."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from modules_along(alias.name, search_path)
        elif isinstance(node, ast.ImportFrom):
            up = [os.pardir] * node.level
            places = [os.path.normpath(os.path.join(module.path, *up))] if up else search_path
            folder = os.path.normpath(os.path.join(module.name, *up)) if up else ""
            for alias in node.names:
                dotted = f"{node.module}.{alias.name}" if node.module else alias.name
                yield from modules_along(dotted, places, folder)


def with_imports(
    first: Iterable[tuple[str, str]],
    search_path: Sequence[str],
    walk: Callable[[ast.AST], Iterable[ast.AST]] = ast.walk,
) -> list[Module]:
    """These modules, and all that they import at any remove. `walk` gives the nodes to look for imports in."""
    waiting = list(first)
    found: dict[str, Module] = {}
    while waiting:
        name, path = waiting.pop()
        if path not in found:
            module = read_module(name, path)
            found[path] = replace(module, tree=None)  # there may be thousands
            waiting += imported_by(module, walk(module.tree) if module.tree else (), search_path)
    return list(found.values())
