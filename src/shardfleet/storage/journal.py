"""Receipts on disk. Each consumer appends to its own journal before it commits, so a lost commit has a row too."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache

from shardfleet.spec.receipt import Receipt, files_of
from shardfleet.storage.base import Reader, Staged

# Inode and modification time. A link keeps both, so they tell whose file won without reading it.
Stamp = list[int]
Row = tuple[Receipt, Stamp]


def _stamp(path: str, receipt: Receipt, found: os.stat_result | None = None) -> Stamp | None:
    """Return an output's stamp, or None unless its sizes match the receipt. A folder's time is its newest file's."""
    with suppress(FileNotFoundError, NotADirectoryError):
        found = found or os.stat(path)
        if "files" not in receipt:
            return [found.st_ino, found.st_mtime_ns] if found.st_size == receipt["bytes"] else None
        files = [os.stat(f"{path}/{file['name']}") for file in receipt["files"]]
        if [file.st_size for file in files] == [file["bytes"] for file in receipt["files"]]:
            return [found.st_ino, max((file.st_mtime_ns for file in files), default=0)]
    return None


def rows_for(batch: Sequence[Staged]) -> list[Row]:
    return [(one.receipt, _stamp(one.path, one.receipt, one.found) or [0, 0]) for one in batch]


def append(path: str, rows: Iterable[Row]) -> None:
    with open(path, "ab") as file:
        # The leading newline ends a line that a full disk or a crash cut short.
        file.write(b"\n" + json.dumps(list(rows), separators=(",", ":")).encode())


def rows_in(journals: Sequence[str]) -> Iterator[Row]:
    for path in journals:
        with open(path, "rb") as file:
            for line in file:
                try:
                    yield from json.loads(line)
                except ValueError:
                    continue


def true_receipts(
    store: Reader, journals: Sequence[str], outputs: set[str], hashed: list[Row]
) -> Iterator[Receipt]:
    """Yield the receipt of what each output holds now. Those found only by hashing are also added to `hashed`."""
    unsure: dict[str, list[Row]] = defaultdict(list)
    for receipt, stamp in rows_in(journals):
        name = receipt["output"]
        if name not in outputs:
            continue
        stamp_now = _stamp(f"{store.location}/{name}", receipt)
        if stamp_now == stamp:
            outputs.remove(name)
            unsure.pop(name, None)
            yield receipt
        elif stamp_now is not None:  # it was copied, touched or edited, or this is a loser's
            unsure[name].append((receipt, stamp_now))
    for name, rows in unsure.items():
        row = _by_content(store, rows)
        if row is not None:
            receipt, _ = row
            outputs.remove(name)
            hashed.append(row)
            yield receipt


def _generation(row: Row) -> int:
    receipt, _ = row
    return receipt["generation"] or 0


def _by_content(store: Reader, rows: list[Row]) -> Row | None:
    """Return the latest of the rows whose hashes match the output's content."""
    digest = cache(store.digest)
    for receipt, stamp in sorted(rows, key=_generation, reverse=True):
        with suppress(FileNotFoundError):
            if all(digest(file["name"])[1] == file["sha256"] for file in files_of(receipt)):
                return receipt, stamp
    return None
