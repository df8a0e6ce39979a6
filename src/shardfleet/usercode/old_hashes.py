"""The hashes that formats 1 and 2 would have given today's code, so that their outputs open with no question.

Such a hash is of the bytes of the handler's file, and of those in its folder that its import loaded.
"""

import ast
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from shardfleet.usercode.cell_hash import CellHash
from shardfleet.usercode.modules import with_imports
from shardfleet.usercode.project import NOTEBOOK_FILE, Project

_MAX_SCRIPT_BYTES = 1024 * 1024


def old_hashes(project: Project, command: list[str] | None) -> list[str]:
    """The likeliest is first. Which imports ran is not known, so there are several."""
    if command:
        paths = (Path(project.places.base_dir, word) for word in command if not os.path.isabs(word))
        scripts = [
            path for path in paths if os.path.isfile(path) and path.stat().st_size <= _MAX_SCRIPT_BYTES
        ]
        return [_hash_of(map(Path.read_bytes, sorted(scripts, key=str)), command)]
    first = project.first_modules()
    if not first:
        return []
    name, path = first[-1]
    if name == NOTEBOOK_FILE:
        *lines_of_format_2, _ = Path(path).read_bytes().splitlines(keepends=True)
        return [_hash_of(lines_of_format_2)]
    folder = project.search_path[0] + os.sep
    hashes = []
    for walk in (_nodes_run_at_import, ast.walk, lambda tree: ()):
        modules = sorted(with_imports(first, project.search_path, walk), key=lambda module: module.path)
        hashes.append(
            _hash_of(one.source for one in modules if one.path.startswith(folder) or one.path == path)
        )
    return hashes


def _hash_of(contents: Iterable[bytes], words: Iterable[str] = ()) -> str:
    return hashlib.sha256("\0".join(words).encode() + b"".join(contents)).hexdigest()[:16]


def _nodes_run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        is_skipped = isinstance(child, ast.If) and any(
            word in ast.unparse(child.test) for word in ("__main__", "TYPE_CHECKING")
        )
        if isinstance(child, ast.stmt | ast.ExceptHandler) and not is_skipped:
            yield child
            if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
                yield from _nodes_run_at_import(child)


def old_cell_hash(handler: object) -> str:
    """It took in the bytes of the files beside the notebook."""

    def source_of(module: ModuleType) -> bytes:
        file = vars(module).get("__file__") or ""
        is_users = file.startswith(os.getcwd() + os.sep) and "-packages" not in file and os.path.isfile(file)
        return Path(file).read_bytes() if is_users else b""

    walk = CellHash(source_of)
    walk.add(handler)
    return walk.hasher.hexdigest()
