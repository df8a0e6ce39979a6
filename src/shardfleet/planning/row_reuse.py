"""Which rows of the parts that are going may serve again."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from shardfleet.output.records import Records
from shardfleet.output.reuse_maps import PartRows, ReuseMap, ReuseMaps
from shardfleet.output.row_records import RowRecord
from shardfleet.spec.receipt import Receipt


class OfferedPart(NamedTuple):
    """A part that is going, whose results today's code would give too."""

    receipt: Receipt
    kept_code: list[str]  # the older versions behind it, which the user has kept
    keeps_other_columns: bool = False

    @property
    def seconds(self) -> float:
        return self.receipt.get("model_seconds", 0)


def spent_rows(records: Records, map_keys: Iterable[str]) -> "dict[str, list[array[int]]]":
    """By place, the rows of previous parts that these maps have given away."""
    spent = defaultdict(list)
    for reuse_map in map(ReuseMaps(records).read, map_keys):
        for part in reuse_map.parts if reuse_map else ():
            spent[part.place].append(part.rows)
    return spent


def can_serve(recipe: Mapping[str, Any], offer: OfferedPart, record: RowRecord) -> bool:
    """Where a result was absent, its column holds the input's value. That must still be the same."""
    if offer.keeps_other_columns and record.shadows_input:
        return False
    if "rows.columns" not in recipe:
        return True
    unseen = set(recipe.get("rows.keep", ())) - set(recipe["rows.columns"])
    return unseen.isdisjoint(record.results)


def own_rows(offer: OfferedPart, record: RowRecord) -> ReuseMap:
    """The map by which a shard takes all the good rows of its own previous part."""
    failed = set(record.failed_rows)
    rows = array("I", (row for row in range(len(record.outputs)) if row not in failed))
    part = PartRows.of(offer.receipt, rows)
    return ReuseMap(
        [part], record.hashes_of(sorted(failed)), offer.kept_code, offer.seconds, is_gathered=False
    )
