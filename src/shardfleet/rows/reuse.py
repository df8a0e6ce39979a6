"""The old results that one shard may take in place of calls, found by their rows' hashes."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardfleet.output.old_results import LINE, OldResults
from shardfleet.output.reuse_maps import ReuseMap
from shardfleet.output.row_records import split_hashes
from shardfleet.rows.results import ABSENT, Columns


class OldRow(NamedTuple):
    results: OldResults
    start: int  # of its outputs, in the results' table
    outputs: int


class Stretch(NamedTuple):
    """Consecutive input rows that all need the model, or that one slice of old results serves."""

    start: int
    end: int
    old: OldRow | None  # then either it is one row, or each has one output, or none has any

    def columns(self) -> Columns:
        """The old results."""
        assert self.old is not None
        results, start, outputs = self.old
        table = results.table.slice(start, outputs)
        if not results.are_lines:
            return {name: table[name].combine_chunks() for name in results.columns}
        rows = [json.loads(line) for line in table[LINE].to_pylist()]
        return {name: [row.get(name, ABSENT) for row in rows] for name in results.columns}


class ReusableRows:
    def __init__(self, reuse_map: ReuseMap, found: Iterable[OldResults]) -> None:
        self.map = reuse_map
        self.taken = 0
        self.failed_before = set(split_hashes(reuse_map.failed))
        self._rows: dict[bytes, list[OldRow]] = {}  # the next to be taken is last
        for results in reversed(list(found)):
            end = sum(results.outputs)
            for row_hash, outputs in zip(
                split_hashes(results.hashes)[::-1], results.outputs[::-1], strict=True
            ):
                end -= outputs
                self._rows.setdefault(row_hash, []).append(OldRow(results, end, outputs))

    def take(self, hashes: bytes) -> list[OldRow | None]:
        """An old result for each row that has one. Each is given once."""
        candidates = map(self._rows.get, split_hashes(hashes))
        taken = [rows.pop() if rows else None for rows in candidates]
        self.taken += len(taken) - taken.count(None)
        return taken


def _continues(first: OldRow | None, rows: int, following: OldRow | None) -> bool:
    """Whether a row can join a stretch of `rows` that began with `first`."""
    if first is None or following is None:
        return first is following
    if first.outputs != following.outputs or first.outputs > 1:
        return False
    return not first.outputs or (first.results is following.results and following.start == first.start + rows)


def stretches(taken: list[OldRow | None], start: int) -> Iterator[Stretch]:
    """Group a block's rows, from `start` on."""
    while start < len(taken):
        first = taken[start]
        end = start + 1
        while end < len(taken) and _continues(first, end - start, taken[end]):
            end += 1
        yield Stretch(start, end, first and first._replace(outputs=first.outputs * (end - start)))
        start = end
