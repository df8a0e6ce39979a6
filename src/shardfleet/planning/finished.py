"""What a run's output holds, as its receipts tell it."""

import sys
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from shardfleet.output.receipts import CheckedReceipt, examined, examined_quickly
from shardfleet.output.records import Records
from shardfleet.planning.staleness import OutputState
from shardfleet.spec.receipt import Counts, Receipt, add_counts, is_outdated, versions_behind
from shardfleet.spec.shard_spec import Naming

_SAMPLE = 200  # receipts, for the price


class MadeOutput(NamedTuple):
    """As little of a receipt as a plan needs, since there may be millions."""

    state: OutputState
    shard_id: str | None = None
    versions: tuple[str, ...] = ()
    input_hash: str | None = None
    part: Receipt | None = None  # all of it, for a row handler


ABSENT = MadeOutput(OutputState.ABSENT)


@dataclass
class Measurements:
    """What the outputs so far have cost, in all."""

    shards: int = 0
    rows: int = 0
    seconds: float = 0
    counts: Counts = field(default_factory=dict)

    def add(self, receipt: Receipt) -> None:
        if receipt["seconds"] is None:
            return
        self.shards += 1
        self.rows += int(receipt["counts"].get("rows_in", 0))
        self.seconds += receipt.get("model_seconds", receipt["seconds"])
        add_counts(self.counts, receipt["counts"])


class FinishedOutputs:
    """`presumed` is a version of the code that is known to have made every output.

    With that, a bucket's receipts are asked for only when they are needed, since each is a request.
    """

    def __init__(self, records: Records, naming: Naming, *, by_rows: bool, presumed: str | None) -> None:
        self.measured = Measurements()
        self.nested: list[str] = []  # folders that are other runs' outputs
        self.outdated: set[str] = set()  # files that a late writer has put back
        self._committed = records.committed(naming)
        self.names = self._committed.names(records.shards, self.nested)
        self._records = records
        self._naming = naming
        self._by_rows = by_rows
        self._generations = records.generations()
        self._found: dict[str, MadeOutput] = {}
        self._presumed: MadeOutput | None = None
        inputs = records.published_inputs()
        self._adopted = set(inputs.adopted if inputs else ())
        if presumed and records.store.remote and not by_rows and len(self.names) > _SAMPLE:
            self._presumed = MadeOutput(OutputState.INTACT, versions=(presumed,))
            receipts = examined(records, set(islice(self.names, _SAMPLE)), naming)
        else:
            receipts = examined_quickly(records, set(self.names), naming)
        for found in receipts:
            self._take_in(found)

    def _take_in(self, found: CheckedReceipt) -> None:
        receipt = found.receipt
        name = receipt["output"]
        if is_outdated(receipt, self._generations):
            self.names.discard(name)
            self.outdated.add(name)
        elif receipt["consumer"] is None:
            self._found[name] = MadeOutput(OutputState.ADOPTED)
        else:
            self.measured.add(receipt)
            self._found[name] = MadeOutput(
                OutputState.DAMAGED if found.is_altered else OutputState.INTACT,
                receipt["id"],
                tuple(map(sys.intern, versions_behind(receipt))),
                receipt.get("input_hash"),
                receipt if self._by_rows else None,
            )

    def of(self, name: str, shard_id: str, *, is_unchanged: bool = False) -> MadeOutput:
        """`is_unchanged` says that the shard is listed just as it was, so that its input's hash is not needed."""
        if name not in self.names:
            if name in self.outdated or not self._committed.holds_unlisted(name):
                return ABSENT
            self.names.add(name)
            self._look_at(name)  # it may have been committed just now
        elif self._presumed and name not in self._found and shard_id not in self._adopted:
            if is_unchanged:
                return self._presumed
            self._look_at(name)
        if name not in self.names:
            return ABSENT
        return self._found.get(name) or MadeOutput(
            OutputState.ADOPTED if shard_id in self._adopted else OutputState.FOREIGN
        )

    def _look_at(self, name: str) -> None:
        for found in examined(self._records, {name}, self._naming):
            self._take_in(found)

    def forget(self) -> None:
        self.names = set()
        self._found = {}

    def parts(self) -> list[Receipt]:
        return [found.part for found in self._found.values() if found.part]
