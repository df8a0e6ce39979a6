"""The types of a row handler's parts.

A receipt names its part's types by a hash, and `_shardfleet/types/<hash>.json` spells them out. Such a note is written
before the commit and says nothing by itself, so one that a late or failed attempt leaves does no harm.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from pathlib import PurePath

from shardfleet.output.records import Records
from shardfleet.spec.receipt import Receipt
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.tables import parts
from shardfleet.tables.value_types import TableType, widened_table

_FOLDER = f"{PRIVATE}/types"


class PartTypes:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._notes: dict[str, TableType] = {}  # by hash

    def note(self, types: TableType) -> str:
        """Store them, and return their hash."""
        data = parts.encode_types(types)
        key = hashlib.sha256(data).hexdigest()[:16]
        if key not in self._notes:
            self._records.store.create(f"{_FOLDER}/{key}.json", data)
            self._notes[key] = parts.decode_types(data)
        return key

    def noted(self, key: str) -> TableType | None:
        if key not in self._notes:
            with suppress(ValueError, KeyError, TypeError):
                self._notes[key] = parts.decode_types(
                    self._records.store.read(f"{_FOLDER}/{key}.json") or b""
                )
        return self._notes.get(key)

    def all_noted(self) -> list[TableType]:
        """Those of every committed part, and perhaps more. It costs no look at a receipt."""
        keys = [PurePath(entry.name).stem for entry in self._records.store.list(_FOLDER)]
        return [types for types in map(self.noted, keys) if types is not None]

    def by_types(self, receipts: Iterable[Receipt]) -> list[tuple[TableType, list[Receipt]]]:
        """The parts that have each set of types. If sets clash, the one that comes first here stands.

        That is one with no note, which no consumer could have heeded, and else the one of the most parts.
        """
        groups: dict[str, list[Receipt]] = {}
        unnoted = set()
        for receipt in sorted(receipts, key=lambda receipt: receipt["output"]):
            key = receipt.get("types")
            if key is None or self.noted(key) is None:  # format 2 has no notes
                key = self.note(self._read_from(receipt["output"]))
                unnoted.add(key)
            groups.setdefault(key, []).append(receipt)
        ranked = sorted(groups, key=lambda key: (key not in unnoted, -len(groups[key])))
        return [(self._notes[key], groups[key]) for key in ranked]

    def _read_from(self, name: str) -> TableType:
        with self._records.store.open_ranges(name) as file:
            return reduce(widened_table, map(parts.types_in, parts.read_part(file)))
