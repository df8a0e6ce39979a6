"""Beside each part, a record of its input rows: the hash of each, and how many output rows it made.

A receipt's `rows` names a file in `_shardfleet/rows/`. It is written before the commit and says nothing by itself.
"""

import zlib
from array import array
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import msgpack
import xxhash

from shardfleet.output.records import Records
from shardfleet.spec.shard_spec import PRIVATE

HASH_BYTES = 12
FAILED = -1  # in place of a row's number of outputs

_FOLDER = f"{PRIVATE}/rows"


class RowRecord(NamedTuple):
    hashes: bytes  # one after another
    outputs: "array[int]"
    results: list[str]  # the columns that the handler returned
    shadows_input: bool  # whether the input has one of those too
    input_rows: list[int]  # how many came from each of the shard's tables
    named_files: list[str]  # the local ones

    def hashes_of(self, rows: Iterable[int]) -> bytes:
        return b"".join(self.hashes[row * HASH_BYTES : (row + 1) * HASH_BYTES] for row in rows)

    @property
    def failed_rows(self) -> list[int]:
        if FAILED not in self.outputs:
            return []
        return [row for row, count in enumerate(self.outputs) if count == FAILED]


def split_hashes(hashes: bytes) -> list[bytes]:
    return [hashes[start : start + HASH_BYTES] for start in range(0, len(hashes), HASH_BYTES)]


def pack(value: object) -> bytes:
    return zlib.compress(msgpack.packb(value, unicode_errors="surrogateescape"), 1)


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(zlib.decompress(data), unicode_errors="surrogateescape")


class RowRecords:
    def __init__(self, records: Records) -> None:
        self._records = records

    def write(self, record: RowRecord) -> str:
        """Returns its key."""
        rest = pack([record.outputs.tobytes(), *record[2:]])
        data = msgpack.packb([record.hashes, rest])  # hashes do not compress, and trying is slow
        key = xxhash.xxh3_128_hexdigest(data)
        self._records.store.write(f"{_FOLDER}/{key}", data)
        return key

    def read(self, key: str | None) -> RowRecord | None:
        """None if it is absent or damaged, which only costs calls."""
        data = self._records.store.read(f"{_FOLDER}/{key}") if key and key.isalnum() else None
        if data is None or xxhash.xxh3_128_hexdigest(data) != key:
            return None
        hashes, packed = msgpack.unpackb(data)
        outputs, *rest = unpack(packed)
        return RowRecord(hashes, array("i", outputs), *rest)

    def keep_only(self, keys: Collection[str]) -> None:
        store = self._records.store
        store.delete(
            [entry.name for entry in store.list(_FOLDER) if entry.name.rpartition("/")[2] not in keys]
        )
