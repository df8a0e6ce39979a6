"""Outputs that are being replaced. They wait in `_shardfleet/previous/` until the run is complete again.

<generation>/<output>   the output as it was
index/<number>.jsonl    their receipts. A later line about an output stands in place of an earlier one
"""

import json
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from shardfleet.output.records import Records
from shardfleet.spec.iterables import batched
from shardfleet.spec.receipt import Receipt, files_of
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.storage.base import Staged, digest_of
from shardfleet.storage.parallel import ordered_map

PREVIOUS = f"{PRIVATE}/previous"
_INDEX = f"{PREVIOUS}/index"


class Retired(TypedDict):
    receipt: Receipt
    stamp: str  # of the shard that it was made from, where that is known
    is_reusable: bool  # False if the user asked for it to be made again, or if it has been put back


def place_of(receipt: Receipt, name: str | None = None) -> str:
    """Where its output waits, or the file `name` of that."""
    return f"{PREVIOUS}/{receipt['generation'] or 0}/{name or receipt['output']}"


class PreviousOutputs:
    def __init__(self, records: Records) -> None:
        self._records = records

    def _indexes(self) -> list[str]:
        return sorted(entry.name for entry in self._records.store.list(_INDEX))

    def exist(self) -> bool:
        return bool(self._indexes())

    def entries(self) -> dict[str, Retired]:
        """By place, the oldest first."""
        found = {}
        for name in self._indexes():
            with suppress(FileNotFoundError), self._records.store.open(name) as lines:
                for entry in map(json.loads, lines):
                    found[place_of(entry["receipt"])] = entry
        return found

    def _add_to_index(self, entries: Iterable[Retired]) -> None:
        name = f"{_INDEX}/{len(self._indexes()):08}-{secrets.token_hex(4)}.jsonl"
        self._records.save_lines(name, (json.dumps(entry).encode() + b"\n" for entry in entries))

    def keep(self, entries: Iterable[Retired]) -> None:
        """Copy these outputs here. They can then be deleted."""

        def copied() -> Iterator[Retired]:
            for batch in batched(entries):
                self._records.store.copy_all(
                    [
                        (file["name"], place_of(entry["receipt"], file["name"]), file["bytes"])
                        for entry in batch
                        for file in files_of(entry["receipt"])
                    ]
                )
                yield from batch

        self._add_to_index(copied())

    def withdraw(self, entries: Iterable[Retired]) -> None:
        """They stay here, and serve no shard."""
        withdrawn = [
            Retired(receipt=one["receipt"], stamp=one["stamp"], is_reusable=False) for one in entries
        ]
        if withdrawn:
            self._add_to_index(withdrawn)

    def put_back(self, entries: Iterable[Retired], generations: Mapping[str, int]) -> None:
        """Commit them again. One that has been damaged here is left, so its shard is made."""
        store = self._records.store
        committed = self._records.committed()
        writer = f"restore-{secrets.token_hex(4)}"
        entries = list(entries)
        for batch in batched(entries, 16):
            with (
                tempfile.TemporaryDirectory(prefix="shardfleet-") as scratch,
                tempfile.TemporaryDirectory(dir=store.staging(writer, Path(scratch))) as folder,
            ):
                wanted = [(f"{folder}/{number}", entry["receipt"]) for number, entry in enumerate(batch)]
                is_whole = ordered_map(lambda one: self._fetch(*one), wanted, 8 if store.remote else 1)
                staged = [
                    Staged(path, receipt | {"generation": generations.get(receipt["id"], 0)})
                    for (path, receipt), whole in zip(wanted, is_whole, strict=True)
                    if whole
                ]
                committed.commit(writer, staged)
        self.withdraw(entries)

    def _fetch(self, target: str, receipt: Receipt) -> bool:
        for file in files_of(receipt):
            path = Path(target + file["name"].removeprefix(receipt["output"]))
            os.makedirs(path.parent, exist_ok=True)
            try:
                self._records.store.download(place_of(receipt, file["name"]), path)
            except FileNotFoundError:
                return False
            with path.open("rb") as content:
                if digest_of(content) != (file["bytes"], file["sha256"]):
                    return False
        return True

    def drop_all(self) -> None:
        store = self._records.store
        store.delete(self._indexes())  # first, so that no entry outlives its file
        names = [entry.name for entry in store.list(PREVIOUS)]
        store.delete(names)
        store.prune([*names, f"{_INDEX}/"])
