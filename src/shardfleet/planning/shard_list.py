"""Shards in a temporary file, so that millions of them fit in little memory."""

import json
import tempfile
from collections.abc import Iterable, Iterator

from shardfleet.output.records import shard_line
from shardfleet.spec.shard_spec import ShardSpec, Source

_OFFSET_BITS = 48


def _shard_from(line: bytes) -> ShardSpec:
    shard_id, inputs, fields = json.loads(line)
    return ShardSpec(shard_id, tuple(map(Source._make, inputs)), fields)


class _Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="shardfleet-")  # noqa: SIM115
        self._size = 0
        self._is_at_the_end = True

    def append(self, line: bytes) -> int:
        """Returns its offset."""
        if not self._is_at_the_end:
            self._file.seek(self._size)
            self._is_at_the_end = True
        offset = self._size
        self._size += self._file.write(line)
        return offset

    def line_at(self, offset: int) -> bytes:
        self._is_at_the_end = False
        self._file.seek(offset)
        return self._file.readline()

    def close(self) -> None:
        self._file.close()


class StoredShards:
    """The shards of the last publish, each to be taken once by its id."""

    def __init__(self, shards: Iterable[ShardSpec]) -> None:
        self._spool = _Spool()
        self._offsets: dict[str, int | None] = {}  # None once it has been taken
        for shard in shards:
            self._offsets[shard.id] = self._spool.append(shard_line(shard))

    def was_taken(self, shard_id: str) -> bool:
        return self._offsets.get(shard_id, 0) is None

    def take(self, shard: ShardSpec, line: bytes) -> ShardSpec | None:
        """The stored shard with its id. That is `shard` itself if it has the same line."""
        offset = self._offsets.get(shard.id)
        self._offsets[shard.id] = None
        if offset is None:
            return None
        stored = self._spool.line_at(offset)
        return shard if stored == line else _shard_from(stored)

    def __contains__(self, shard_id: object) -> bool:
        return shard_id in self._offsets

    def rest(self) -> Iterator[ShardSpec]:
        for offset in self._offsets.values():
            if offset is not None:
                yield _shard_from(self._spool.line_at(offset))

    def close(self) -> None:
        self._spool.close()
        self._offsets = {}


class ShardList:
    """The list that a plan would store."""

    def __init__(self, *, largest_first: bool) -> None:
        self._largest_first = largest_first
        self._spool = _Spool()
        self._order: list[int] = []  # size and offset in one number, which sorts largest first

    def __len__(self) -> int:
        return len(self._order)

    def add(self, line: bytes, size: int) -> None:
        rank = -size if self._largest_first else 0
        self._order.append((rank << _OFFSET_BITS) | self._spool.append(line))

    def lines(self, step: int = 1) -> Iterator[bytes]:
        self._order.sort()
        for key in self._order[::step]:
            yield self._spool.line_at(key & ((1 << _OFFSET_BITS) - 1))

    def shards(self, step: int = 1) -> Iterator[ShardSpec]:
        return map(_shard_from, self.lines(step))

    def close(self) -> None:
        self._spool.close()
        self._order = []
