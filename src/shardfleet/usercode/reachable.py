"""Which of the user's functions and classes a handler can reach. Nothing is imported.

It goes by names alone: a definition is reached if any code that is reached has its name as a variable, an attribute
or a word in a string. That counts too much, and never too little, unless names are put together at run time. Where
there is a sign of that, everything counts.

Only the nearest modules are searched, since an editable install may have thousands. The handler process reports any
other that it loads, as a whole file.
"""

import ast
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardfleet.usercode.definitions import Definition, acts_when_defined
from shardfleet.usercode.modules import Module, imported_by, read_module
from shardfleet.usercode.syntax import hash_of_nodes, hash_of_source

# With these, code can get at a definition that it does not name.
_DOUBTFUL_CALLS = frozenset({"globals", "locals", "vars", "dir", "eval", "exec", "__import__"})
_DOUBTFUL_NAMES = frozenset(
    """__dict__ __globals__ __subclasses__ attrgetter methodcaller getmembers import_module importlib runpy
    pkgutil pickle cloudpickle dill joblib unsafe_load hydra sys.modules sys.path torch.load""".split()  # noqa: SIM905
)
_DOUBT = "*"
_MOST_MODULES = 60


def words_in(text: str) -> list[str]:
    return re.findall(r"[^\W\d]\w*", text)


class _Search:
    def __init__(self, search_path: Sequence[str]) -> None:
        self.modules: dict[str, Module] = {}  # by path
        self.reached: dict[str, list[ast.stmt]] = defaultdict(list)  # by the module's path
        self.texts: dict[str, set[str]] = defaultdict(set)  # the same
        self._search_path = search_path
        self._origins: dict[str, Module] = {}  # by path: those that bases and decorators come from
        self._names: set[str] = set()
        self._unreached: dict[str, list[tuple[Module, ast.stmt]]] = defaultdict(list)  # by name
        self._waiting: deque[tuple[Module, ast.stmt]] = deque()

    def load(self, name: str, path: str) -> None:
        if path in self.modules:
            return
        if len(self.modules) == _MOST_MODULES:
            self.mention([_DOUBT])
            return
        module = self.modules[path] = read_module(name, path)
        for statement in module.tree.body if module.tree else ():
            if _runs_only_as_a_script(statement):
                continue
            own_name = statement.name if isinstance(statement, Definition) else ""
            if self._names & {own_name, _DOUBT} or acts_when_defined(module, statement, self._origin_of):
                self._waiting.append((module, statement))
            else:
                self._unreached[own_name].append((module, statement))

    def _origin_of(self, module: Module, statement: ast.ImportFrom) -> Module | None:
        along = list(imported_by(module, [statement], self._search_path))
        if not along:
            return None
        name, path = along[-1]
        if path not in self._origins:
            self._origins[path] = self.modules.get(path) or read_module(name, path)
        return self._origins[path]

    def mention(self, names: Iterable[str]) -> None:
        for name in sorted(set(names) - self._names):
            self._names.add(name)
            for reached in list(self._unreached) if name == _DOUBT else [name]:
                self._waiting += self._unreached.pop(reached, ())

    def finish(self) -> None:
        while self._waiting:
            module, statement = self._waiting.popleft()
            self.reached[module.path].append(statement)
            nodes = list(ast.walk(statement))
            for name, path in imported_by(module, nodes, self._search_path):
                self.load(name, path)
            constants = (node.value for node in nodes if isinstance(node, ast.Constant))
            self.texts[module.path].update(value for value in constants if isinstance(value, str))
            self.mention(name for node in nodes for name in _names_in(node))


def _runs_only_as_a_script(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    return ast.unparse(statement.test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _names_in(node: ast.AST) -> Iterator[str]:
    """The names that one node mentions, with `_DOUBT` if it may get at any."""
    names = []
    match node:
        case ast.Name():
            names = [node.id]
        case ast.Attribute(value=ast.Name() as owner):
            names = [node.attr, f"{owner.id}.{node.attr}"]
        case ast.Attribute():
            names = [node.attr]
        case ast.alias() if node.asname or node.name in _DOUBTFUL_NAMES:
            names = [node.name]  # under its own name, it is mentioned where it is used
        case ast.ImportFrom(module=str() as origin):
            names = [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
        case ast.Constant(value=str() as text) if not re.search(r"\s", text):
            yield from words_in(text)
        case ast.Call(func=ast.Name() as called) if _is_doubtful_call(called.id, node.args):
            yield _DOUBT
    yield from names
    if not _DOUBTFUL_NAMES.isdisjoint(names):
        yield _DOUBT


def _is_doubtful_call(function: str, arguments: Sequence[ast.expr]) -> bool:
    if function == "getattr":
        return len(arguments) < 2 or not isinstance(arguments[1], ast.Constant)
    return function in _DOUBTFUL_CALLS


class ReachedCode(NamedTuple):
    """What is reached in one module."""

    module: Module
    hashes: dict[str, str]  # as `Code.modules` has them
    texts: set[str]  # its strings


def reachable_code(
    first: Iterable[tuple[str, str]], names: Iterable[str], search_path: Sequence[str]
) -> list[ReachedCode]:
    """`first` gives the name and the path of the modules to begin with, and `names` what is called in them."""
    search = _Search(search_path)
    search.mention(names)
    for name, path in first:
        search.load(name, path)
    search.finish()
    return [
        ReachedCode(module, _hashes(module, search.reached[path]), search.texts[path])
        for path, module in search.modules.items()
    ]


def _hashes(module: Module, reached: list[ast.stmt]) -> dict[str, str]:
    if module.tree is None:
        return {"": hash_of_source(module.source)}
    statements: dict[str, list[ast.AST]] = {"": []}
    used_so_far: set[str] = set()
    for statement in sorted(reached, key=lambda one: (one.lineno, one.col_offset)):
        if not isinstance(statement, Definition):
            statements[""].append(statement)
            used_so_far.update(_variables_in(statement))
            continue
        statements.setdefault(statement.name, []).append(statement)
        if used_so_far & {statement.name, "*"}:  # then it matters which of the two comes first
            statements[""].append(ast.Constant(statement.name))
    return {name: hash_of_nodes(nodes) for name, nodes in statements.items()}


def _variables_in(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
