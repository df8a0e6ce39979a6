"""Hashing Python by its syntax tree, so that comments, layout and Python's version do not count."""

import ast
import warnings
from collections.abc import Iterable

import xxhash

_LAYOUT = ("kind", "type_comment", "type_ignores", "ctx")
_TOO_MUCH = (SyntaxError, ValueError, RecursionError)


def parsed(source: bytes) -> ast.Module | None:
    """None if it is not valid Python."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # its import will warn
            return ast.parse(source)
    except _TOO_MUCH:
        return None


def hash_of_nodes(nodes: Iterable[ast.AST]) -> str:
    hasher = xxhash.xxh3_64()
    waiting: list[object] = [list(nodes)]
    while waiting:  # not by recursion, since a long expression is a deep tree
        value = waiting.pop()
        if isinstance(value, ast.AST):
            fields = _fields_of(value)
            hasher.update(f"{type(value).__name__}({','.join(fields)})".encode())
            waiting += fields.values()
        elif isinstance(value, list):
            hasher.update(b"[%d]" % len(value))
            waiting += value
        else:
            hasher.update(ascii(hex(value) if type(value) is int else (value,)).encode())
    return hasher.hexdigest()


def _fields_of(node: ast.AST) -> dict[str, object]:
    """Empty fields are left out, since each version of Python adds some."""
    fields = {}
    for name, value in sorted(ast.iter_fields(node), key=lambda field: field[0]):
        if isinstance(node, ast.JoinedStr) and name == "values":
            value = [part for part in value if not _is_empty_text(part)]  # only some versions have these
        if name not in _LAYOUT and value is not None and value != []:
            fields[name] = value
    return fields


def _is_empty_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value == ""


def hash_of_source(source: bytes) -> str:
    tree = parsed(source)
    return hash_of_nodes(tree.body) if tree else xxhash.xxh3_64_hexdigest(source)
