"""Which rows of the previous parts serve each shard that is to be made. No row is in two shards' maps.

previous/reuse.json         each shard's map
previous/maps/<key>         a map. It never changes, so a receipt that names it says which rows are spent
previous/maps/<key>.rows    the results that it names, if they lay scattered over many parts
"""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import xxhash
from pydantic import BaseModel

from shardfleet.output.previous import PREVIOUS, place_of
from shardfleet.output.records import Records
from shardfleet.output.row_records import pack, unpack
from shardfleet.spec.receipt import Receipt
from shardfleet.spec.shard_spec import ShardSpec

_INDEX = f"{PREVIOUS}/reuse.json"
_MAPS = f"{PREVIOUS}/maps"


class PartRows(NamedTuple):
    """Some input rows of one previous part."""

    place: str
    sha256: str
    record: str  # the key of the part's row record
    rows: "array[int]"  # rising

    @classmethod
    def of(cls, receipt: Receipt, rows: "array[int]") -> "PartRows":
        return cls(place_of(receipt), receipt["sha256"], receipt["rows"], rows)


@dataclass
class ReuseMap:
    parts: list[PartRows]
    failed: bytes  # the hashes of rows that have failed before
    kept_code: list[str]  # the older versions that made any of the results
    seconds: float  # that the model once spent on them
    is_gathered: bool

    @property
    def rows(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    def encode(self) -> bytes:
        parts = [(part.place, part.sha256, part.record, part.rows.tobytes()) for part in self.parts]
        return pack([parts, self.failed, self.kept_code, self.seconds, self.is_gathered])

    @cached_property
    def key(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.encode())

    @property
    def gathered_name(self) -> str:
        return f"{_MAPS}/{self.key}.rows"


class ReuseIndex(BaseModel):
    needs_model: bool = True
    maps: dict[str, tuple[int, str]] = {}  # by shard id: the generation that it is for, and its key

    def key_for(self, shard_id: str, generation: int) -> str | None:
        meant_for, key = self.maps.get(shard_id, (None, None))
        return key if meant_for == generation else None


class ReuseMaps:
    def __init__(self, records: Records) -> None:
        self._records = records

    def index(self) -> ReuseIndex:
        return self._records.latest(_INDEX, ReuseIndex) or ReuseIndex()

    def read(self, key: str | None) -> ReuseMap | None:
        data = self._records.store.read(f"{_MAPS}/{key}") if key and key.isalnum() else None
        if data is None or xxhash.xxh3_128_hexdigest(data) != key:
            return None
        parts, *rest = unpack(data)
        found = ReuseMap(
            [PartRows(place, sha256, record, array("I", rows)) for place, sha256, record, rows in parts],
            *rest,
        )
        found.key = key  # another zlib would pack it otherwise
        return found

    def of(self, shard: ShardSpec) -> ReuseMap | None:
        return self.read(self.index().key_for(shard.id, shard.generation))

    def write(self, found: ReuseMap) -> None:
        self._records.store.create(f"{_MAPS}/{found.key}", found.encode())

    def assign(self, keys: Mapping[str, str], *, needs_model: bool) -> None:
        """Give shards their maps, by id, in place of all earlier ones."""
        generations = self._records.generations()
        maps = {shard_id: (generations.get(shard_id, 0), key) for shard_id, key in keys.items()}
        index = ReuseIndex(needs_model=needs_model or not maps, maps=maps)
        if index != self.index():
            self._records.rewrite(_INDEX, index.model_dump_json().encode())
