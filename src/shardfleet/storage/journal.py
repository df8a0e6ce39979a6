"""Receipts on disk. Each consumer appends to its own journal before it commits, so losers have rows too."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardfleet.model.receipt import Receipt
from shardfleet.storage.base import Reader, Staged

# Inode and modification time. A link keeps both, so they tell whose file won without reading it.
Stamp = list[int]


def _stamp(found: os.stat_result) -> Stamp:
    return [found.st_ino, found.st_mtime_ns]


def append(path: str, batch: Sequence[Staged]) -> None:
    rows = [[staged.receipt, _stamp(staged.found or os.stat(staged.path))] for staged in batch]
    with open(path, "ab") as file:
        # The leading newline ends a line that a full disk or a crash cut short.
        file.write(b"\n" + json.dumps(rows, separators=(",", ":")).encode())


def _rows(journals: Sequence[str]) -> Iterator[tuple[Receipt, Stamp]]:
    for path in journals:
        with open(path, "rb") as file:
            for line in file:
                try:
                    yield from json.loads(line)
                except ValueError:
                    continue


def true_receipts(store: Reader, journals: Sequence[str], outputs: set[str]) -> Iterator[Receipt]:
    unsure: dict[str, list[tuple[Receipt, Stamp]]] = defaultdict(list)
    for receipt, stamp in _rows(journals):
        name = receipt["output"]
        if name not in outputs:
            continue
        try:
            found = os.stat(f"{store.location}/{name}")
        except FileNotFoundError:
            continue
        if stamp == _stamp(found) and (receipt["bytes"] == found.st_size or "files" in receipt):
            outputs.remove(name)
            unsure.pop(name, None)
            yield receipt
        else:
            unsure[name].append((receipt, stamp))
    for name, rows in unsure.items():
        if (match := _by_content(store, name, rows)) is not None:
            outputs.remove(name)
            yield match


def _by_content(store: Reader, name: str, rows: list[tuple[Receipt, Stamp]]) -> Receipt | None:
    """The receipt of an output that was copied, touched or edited since its commit."""
    found = os.stat(path := f"{store.location}/{name}")
    if len(rows) == 1 and (rows[0][0]["bytes"] == found.st_size or "files" in rows[0][0]):
        return rows[0][0]  # spares reading every byte of a folder that was moved to another disk
    sha256 = store.folder_content(name)["sha256"] if os.path.isdir(path) else store.digest(name)[1]
    rows.sort(key=lambda row: (row[0]["generation"], row[1][1]), reverse=True)
    matching = [receipt for receipt, _ in rows if receipt["sha256"] == sha256]
    # A file damaged in place keeps its receipt, so that `verify` reports it.
    same_file = [receipt for receipt, stamp in rows if stamp[0] == found.st_ino]
    return next(iter(matching + same_file), None)
