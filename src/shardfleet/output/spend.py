"""What an output has cost. Each handler process keeps a file, which it writes ahead of its calls.

So a file's amounts are never less than the bill. They equal it once the process has no call under way.
"""

from pydantic import BaseModel

from shardfleet.output.records import Records
from shardfleet.spec.receipt import Counts, add_counts
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.storage.parallel import ordered_map

_FOLDER = f"{PRIVATE}/spend"


class Spend(BaseModel):
    version: int  # rises with each write
    amounts: Counts


class SpendFiles:
    def __init__(self, records: Records) -> None:
        self._records = records

    def write(self, spender: str, spend: Spend) -> None:
        self._records.store.write(f"{_FOLDER}/{spender}.json", spend.model_dump_json().encode())

    def _names(self) -> list[str]:
        return [entry.name for entry in self._records.store.list(_FOLDER) if entry.name.endswith(".json")]

    def by_spender(self) -> dict[str, Spend]:
        names = self._names()
        threads = min(len(names), 16) if self._records.store.remote else 1
        found = ordered_map(lambda name: self._records.load(name, Spend), names, threads)
        return {
            name.removeprefix(f"{_FOLDER}/").removesuffix(".json"): spend
            for name, spend in zip(names, found, strict=True)
            if spend
        }

    def totals(self) -> Counts:
        totals: Counts = {}
        for spend in self.by_spender().values():
            add_counts(totals, spend.amounts)
        return totals

    def drop_all(self) -> None:
        self._records.store.delete(self._names())
