"""Sharing out the rows of the parts that are going among the shards that are to be made."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardfleet.output.previous import place_of
from shardfleet.output.records import Records
from shardfleet.output.reuse_maps import PartRows, ReuseMap
from shardfleet.output.row_records import HASH_BYTES, RowRecord, RowRecords
from shardfleet.planning.row_join import as_array, matches
from shardfleet.planning.row_reuse import OfferedPart, can_serve
from shardfleet.spec.run import Run
from shardfleet.storage.parallel import ordered_map

_MOST_WASTED = 8  # rows that a consumer may read for each that it takes, before they are gathered for it
_FEW_PARTS = 4


class _OfferedRows(NamedTuple):
    offer: OfferedPart
    start: int  # among all the rows on offer
    rows: "array[int] | None"  # those of the part that are on offer, or None for all
    size: int  # of the part, in input rows


class RowOffers:
    def __init__(
        self, run: Run, records: Records, offers: Sequence[OfferedPart], spent: "dict[str, list[array[int]]]"
    ) -> None:
        self._hashes = bytearray()
        self._failed = bytearray()
        self._parts: list[_OfferedRows] = []
        keys = [offer.receipt.get("rows") for offer in offers]
        row_records = ordered_map(RowRecords(records).read, keys, 8 if records.store.remote else 1)
        for offer, record in zip(offers, row_records, strict=True):
            if record and can_serve(run.recipe, offer, record):
                self._add(offer, record, spent.get(place_of(offer.receipt), []))

    def _add(self, offer: OfferedPart, record: RowRecord, spent: "list[array[int]]") -> None:
        failed = record.failed_rows
        self._failed += record.hashes_of(failed)
        size = len(record.outputs)
        left_out = set(failed).union(*spent)
        rows = array("I", (row for row in range(size) if row not in left_out)) if left_out else None
        if len(left_out) < size:
            self._parts.append(_OfferedRows(offer, len(self._hashes) // HASH_BYTES, rows, size))
            self._hashes += record.hashes if rows is None else record.hashes_of(rows)

    def __bool__(self) -> bool:
        return bool(self._hashes or self._failed)

    def share_out(self, shards: Iterable[tuple[str, bytes | bytearray]]) -> dict[str, ReuseMap]:
        """Give each shard's id and the hashes of its rows. Returns a map for those that have use for one."""
        wanted = bytearray()
        spans = {}
        for shard_id, hashes in shards:
            spans[shard_id] = (len(wanted) // HASH_BYTES, len(hashes) // HASH_BYTES)
            wanted += hashes
        if not wanted:
            return {}
        new = as_array(wanted)
        served_by = matches(new, as_array(self._hashes))
        has_failed = pc.is_in(new, as_array(self._failed))
        starts = [part.start for part in self._parts]
        maps = {}
        for shard_id, span in spans.items():
            positions = served_by.slice(*span).drop_null().sort()
            failed = b"".join(new.slice(*span).filter(has_failed.slice(*span)).to_pylist())
            if len(positions) or failed:
                maps[shard_id] = _map_of(list(self._by_part(positions, starts)), failed)
        return maps

    def _by_part(self, positions: pa.Array, starts: list[int]) -> "Iterator[tuple[_OfferedRows, array[int]]]":
        """Split rising positions among the offered rows into each part's own row numbers."""
        numbers = _as_numbers(positions)
        at = 0
        while at < len(numbers):
            index = bisect_right(starts, numbers[at]) - 1
            part = self._parts[index]
            end = bisect_left(numbers, starts[index + 1]) if index + 1 < len(starts) else len(numbers)
            rows = _as_numbers(pc.subtract(positions[at:end], pa.scalar(part.start, pa.uint32())))
            yield part, rows if part.rows is None else array("I", map(part.rows.__getitem__, rows))
            at = end


def _as_numbers(positions: pa.Array) -> "array[int]":
    """Of an array of uint32 with no nulls."""
    if not len(positions):
        return array("I")
    return array("I", positions.buffers()[1].slice(4 * positions.offset, 4 * len(positions)).to_pybytes())


def _map_of(taken: "Sequence[tuple[_OfferedRows, array[int]]]", failed: bytes) -> ReuseMap:
    parts = [PartRows.of(part.offer.receipt, rows) for part, rows in taken]
    kept_code = sorted({key for part, _ in taken for key in part.offer.kept_code})
    rows_read = sum(part.size for part, _ in taken)
    is_scattered = len(parts) > _FEW_PARTS and rows_read > _MOST_WASTED * sum(
        len(part.rows) for part in parts
    )
    seconds = sum(part.offer.seconds * len(rows) / part.size for part, rows in taken)
    return ReuseMap(parts, failed, kept_code, seconds, is_scattered)
