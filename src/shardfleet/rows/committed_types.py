"""Choosing a part's column types when its values disagree: those already committed win, then the commonest."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from shardfleet.output.part_types import PartTypes
from shardfleet.output.receipts import own_receipts
from shardfleet.output.records import Records
from shardfleet.rows.spool import Segment, Spool
from shardfleet.tables import parts, value_types
from shardfleet.tables.arrays import type_of
from shardfleet.tables.value_types import NULL, MisfitError, TableType, ValueType
from shardfleet.text.display import one_line

_ADVICE = 'Give one kind of value; or declare the column "string" in `types`, which takes any as JSON.'


class TypeDecision(NamedTuple):
    types: TableType  # of the rows that stay
    misfits: dict[str, str]  # the rows that fail, by name, each with its reason


def decide_types(spool: Spool, committed: TableType) -> TypeDecision:
    """Return the types for the spool's rows, and the rows that must fail because they do not fit them."""
    values: dict[str, Counter[ValueType]] = defaultdict(Counter)
    for segment in spool.summaries:
        for name, kind in segment.types.items():
            values[name][kind] += segment.value_counts[name]
    chosen = {name: value_types.commonest(kinds, committed.get(name, NULL)) for name, kinds in values.items()}
    if all(value_types.fits(chosen[name], kind) for name, kinds in values.items() for kind in kinds):
        return TypeDecision(value_types.first_that_fit(segment.types for segment in spool.summaries), {})
    misfits: dict[str, str] = {}
    for whole in spool.segments():
        for row, reason in _misfits_in(whole, chosen):
            misfits.setdefault(row, reason)
    remaining = (parts.types_in(whole.without(misfits)) for whole in spool.segments())
    return TypeDecision(value_types.first_that_fit(remaining), misfits)


def _misfits_in(segment: Segment, chosen: TableType) -> Iterator[tuple[str, str]]:
    """Yield each row that does not fit, with its reason. Values that fit widen `chosen`, so they fit one another."""

    def search(name: str, column: pa.Array, start: int) -> Iterator[tuple[int, str]]:
        try:
            chosen[name] = value_types.widened(chosen[name], type_of(column))
        except MisfitError as error:
            if half := len(column) // 2:
                yield from search(name, column.slice(0, half), start)
                yield from search(name, column.slice(half), start + half)
            else:
                yield start, f"A value in its `{one_line(name)}` {error}. {_ADVICE}"

    found: list[tuple[int, str]] = []
    for name, column in zip(segment.table.schema.names, segment.table.columns, strict=True):
        found += search(name, column, 0)
    rows = segment.row_names() if found else []
    return ((rows[position], reason) for position, reason in sorted(found))


class CommittedTypes:
    """What one handler process knows of the types of its run's parts.

    It may miss a part that another consumer commits at the same moment. If the two then disagree, the later one is
    made again when the run's parts are widened.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        self._notes = PartTypes(records)
        self._known: TableType = {}
        self._generations = records.generations()

    def decide(self, spool: Spool) -> TypeDecision:
        """Decide a part's types. Receipts are read only if some part may disagree, so the cost does not grow."""
        generations = self._records.generations()
        if generations is not self._generations:  # outputs have been redone
            self._known = {}
            self._generations = generations

        decision = decide_types(spool, self._known)
        if self._is_known(decision.types):
            return decision
        if all(value_types.tables_fit(noted, decision.types) for noted in self._notes.all_noted()):
            return decision
        self._known = value_types.first_that_fit([*self._read_committed(), self._known])
        return decide_types(spool, self._known)

    def _is_known(self, types: TableType) -> bool:
        return value_types.first_that_fit([self._known, types]) == self._known

    def _read_committed(self) -> list[TableType]:
        receipts = own_receipts(self._records, self._records.outputs())
        return [types for types, _ in self._notes.by_types(receipts)]

    def will_commit(self, types: TableType) -> None:
        self._known = value_types.first_that_fit([self._known, types])

    def note(self, types: TableType) -> str:
        return self._notes.note(types)
