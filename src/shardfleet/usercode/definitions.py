"""Whether a top-level statement may have an effect though nothing names it. Nothing is imported.

A decorator may register a function, and a base a class. So a definition is harmless only if those are known not to.
"""

import ast
from collections.abc import Callable

from shardfleet.usercode.modules import Module

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
# Gives the user's own module that a `from` statement takes a name from, or None for a library.
FindOrigin = Callable[[Module, ast.ImportFrom], Module | None]

_HARMLESS_DECORATORS = frozenset(
    """staticmethod classmethod property abstractmethod abc.abstractmethod dataclass dataclasses.dataclass
    cache lru_cache cached_property functools.cache functools.lru_cache functools.cached_property
    contextmanager contextlib.contextmanager torch.no_grad torch.inference_mode torch.autocast""".split()  # noqa: SIM905
)
_HARMLESS_BASES = frozenset(
    """object Exception ABC abc.ABC NamedTuple TypedDict Protocol Enum enum.Enum BaseModel pydantic.BaseModel
    nn.Module torch.nn.Module""".split()  # noqa: SIM905
)
_MOST_ANCESTORS = 10


def acts_when_defined(module: Module, statement: ast.stmt, find_origin: FindOrigin) -> bool:
    if not isinstance(statement, Definition) or statement.name.startswith("__"):
        return True
    if not all(_is_harmless_decorator(module, one, find_origin) for one in statement.decorator_list):
        return True
    if not isinstance(statement, ast.ClassDef):
        return _has_a_call(statement.args)
    if not _has_harmless_bases(module, statement, find_origin, _MOST_ANCESTORS):
        return True
    return any(_acts_in_a_class(module, inner, find_origin) for inner in statement.body)


def _acts_in_a_class(module: Module, statement: ast.stmt, find_origin: FindOrigin) -> bool:
    if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return _has_a_call(statement)
    are_harmless = all(_is_harmless_decorator(module, one, find_origin) for one in statement.decorator_list)
    return not are_harmless or _has_a_call(statement.args)


def _has_a_call(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Call) for inner in ast.walk(node))


def _is_harmless_decorator(module: Module, decorator: ast.expr, find_origin: FindOrigin) -> bool:
    if isinstance(decorator, ast.Call):
        if any(map(_has_a_call, [*decorator.args, *decorator.keywords])):
            return False
        decorator = decorator.func
    name = ast.unparse(decorator)
    return name in _HARMLESS_DECORATORS and not _users_bindings(module, name, find_origin)


def _has_harmless_bases(
    module: Module, definition: ast.ClassDef, find_origin: FindOrigin, depth: int
) -> bool:
    if definition.keywords or not depth:  # a metaclass is among the keywords
        return False
    for name in map(ast.unparse, definition.bases):
        bindings = _users_bindings(module, name, find_origin)
        if not bindings and name not in _HARMLESS_BASES:
            return False
        for home, base in bindings:
            if not isinstance(base, ast.ClassDef) or _hears_of_subclasses(home, base, find_origin):
                return False
            if not _has_harmless_bases(home, base, find_origin, depth - 1):
                return False
    return True


def _hears_of_subclasses(module: Module, base: ast.ClassDef, find_origin: FindOrigin) -> bool:
    is_plain = all(_is_harmless_decorator(module, one, find_origin) for one in base.decorator_list)
    return not is_plain or "__init_subclass__" in ast.unparse(base)


def _users_bindings(module: Module, name: str, find_origin: FindOrigin) -> list[tuple[Module, ast.AST]]:
    """Where the user's own code gives `name` a value. An import is followed to the definition, for one hop."""
    found: list[tuple[Module, ast.AST]] = []
    for node in module.bindings.get(name, ()):
        if not isinstance(node, ast.ImportFrom):
            found.append((module, node))
        elif origin := find_origin(module, node):
            names_there = [alias.name for alias in node.names if (alias.asname or alias.name) == name]
            found += [(origin, one) for one in origin.bindings.get(names_there[0], [node])]
    return found
