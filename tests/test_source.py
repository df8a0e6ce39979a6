"""Rules for the source that the linters cannot check."""

import ast
from collections import Counter
from pathlib import Path

import pytest

import shardfleet

SOURCE = Path(shardfleet.__file__).parent
PACKAGES = sorted(file.parent for file in SOURCE.glob("*/**/__init__.py"))


def test_no_class_name_is_used_twice():
    trees = [ast.parse(file.read_text()) for file in SOURCE.rglob("*.py")]
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert names["Run"] == 1
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: str(package.relative_to(SOURCE)))
def test_a_packages_docstring_lists_its_files(package):
    _, _, table = ast.get_docstring(ast.parse((package / "__init__.py").read_text())).partition("\n\n")
    listed = {line.split()[0] for line in table.splitlines()}
    modules = {file.stem for file in package.glob("*.py")} - {"__init__"}
    assert listed == modules | {file.parent.name for file in package.glob("*/__init__.py")}
