"""Cut the standard library's docstrings into JSON Lines shards, for the run files that embed text."""

import argparse
import ast
import json
import sysconfig
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

TEXTS = Path(__file__).resolve().parents[1] / "data/demo/texts"
LEFT_OUT = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idlelib",
    "lib2to3",
    "turtledemo",
    "encodings",
}
SHORTEST, LONGEST = 30, 240


def docstrings(node: ast.Module | ast.ClassDef | ast.FunctionDef, name: str) -> Iterator[dict[str, str]]:
    text = " ".join((ast.get_docstring(node) or "").split())
    if len(text) >= SHORTEST:
        yield {"id": name, "text": text if len(text) <= LONGEST else text[:LONGEST].rpartition(" ")[0]}
    for child in () if isinstance(node, ast.FunctionDef) else node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef) and not child.name.startswith("_"):
            yield from docstrings(child, f"{name}.{child.name}")


def library_docstrings() -> Iterator[dict[str, str]]:
    """The files are parsed, never imported."""
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted(library.rglob("*.py")):
        parts = [part for part in path.relative_to(library).with_suffix("").parts if part != "__init__"]
        if not LEFT_OUT.isdisjoint(parts) or not all(
            part.isidentifier() and part[0] != "_" for part in parts
        ):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(path.read_bytes())
        except (SyntaxError, ValueError):
            continue
        yield from docstrings(tree, ".".join(parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=TEXTS)
    parser.add_argument("--shards", type=int, default=40, help="at most this many")
    parser.add_argument("--rows", type=int, default=125, help="in each shard")
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    rows = library_docstrings()
    for number in range(options.shards):
        lines = [json.dumps(row) + "\n" for row in islice(rows, options.rows)]
        path = options.folder / f"part-{number:03}.jsonl"
        if lines and not path.exists():  # a rewritten file would count as a changed input
            draft = path.with_name(f".{path.name}")
            draft.write_text("".join(lines), encoding="utf-8")
            draft.rename(path)
    print(f"{len(list(options.folder.glob('*.jsonl')))} shards of docstrings are in {options.folder}")


if __name__ == "__main__":
    main()
