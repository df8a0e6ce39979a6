"""The hash of each input row as the handler sees it, and of all that a part is made from.

The pipeline and the planner both use this, so that they agree.
"""

import os
import pickle
from array import array
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice, repeat
from typing import Any

import msgpack
import pyarrow as pa
import xxhash

from shardfleet.host.stamps import hash_of_file, stamp_of
from shardfleet.inputs.rows.named_file import FetchError, location_named_by
from shardfleet.inputs.rows.reader import RowReader
from shardfleet.output.row_records import HASH_BYTES
from shardfleet.spec.row_keys import columns_in
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.storage.parallel import ordered_map
from shardfleet.tables.base import Block, RowFile
from shardfleet.tables.digests import ColumnDigest
from shardfleet.tables.parts import labels_in
from shardfleet.tables.row_bytes import rows_as_bytes
from shardfleet.tables.to_python import columns_of, rows_of
from shardfleet.text import locations

_ABSENT = "absent"
_DIGESTS_AT_ONCE = 1024  # few enough to stay in the processor's cache


def _shortened(digests: bytes) -> bytes:
    """The first 12 bytes of every 16."""
    words = array("I", digests)
    del words[3::4]
    return words.tobytes()


def _stamp(path: str) -> str:
    try:
        found = os.stat(path)
    except OSError:
        return _ABSENT
    return f"{found.st_size} {stamp_of(found)}"


def _combined(stamps: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest("\n".join(stamps).encode())


def files_stamp(names: Sequence[str], root: str) -> str:
    """It changes whenever one of a row record's `named_files` may have."""
    return _combined(_stamp(os.path.join(root, name)) for name in names)


@lru_cache(maxsize=64)  # many rows may name one file
def _content(path: str, stamp: str) -> bytes:
    with suppress(OSError):
        if os.path.isfile(path):
            return hash_of_file(path)
    return b""


def _as_pickle(value: object) -> msgpack.ExtType:
    return msgpack.ExtType(0, pickle.dumps(value, 4))


class ShardHashes:
    """Give it a shard's blocks in order. A local file counts in its row's hash once `add_file` has been called."""

    def __init__(self, run: Run, reader: RowReader, shard: ShardSpec) -> None:
        self.rows = bytearray()
        self._run = run
        self._reader = reader
        self._layout = reader.sources.layout
        self._sources = {source.path: source for source in shard.inputs}
        self._input_rows = dict.fromkeys(self._sources, 0)
        self._pack = msgpack.Packer(default=_as_pickle, unicode_errors="surrogatepass").pack
        self._seed = lru_cache(maxsize=256)(lambda names: xxhash.xxh3_64_intdigest(ascii(names).encode()))
        self._files: dict[int, str] = {}  # not yet hashed, by row
        self._stamps: dict[str, str] = {}
        # The columns that are kept without the handler seeing them, and the types of all.
        self._unseen_columns = ColumnDigest()
        self._unseen_values = xxhash.xxh3_128()
        self._schemas: list[pa.Schema] = []

    def __len__(self) -> int:
        return len(self.rows) // HASH_BYTES

    def of(self, start: int, end: int) -> bytes:
        return bytes(self.rows[start * HASH_BYTES : end * HASH_BYTES])

    def add(self, file: RowFile, block: Block, columns: dict[str, list[Any]] | None = None) -> None:
        """`columns` are the seen ones as Python's values, if the caller has them all."""
        first = len(self)
        if file.format == "files":
            self._add_files_as_rows(block)
            return
        self._input_rows[file.path] += len(block.places)
        if isinstance(block.rows, list):
            self._add_dicts(block.rows)
        else:
            self._add_batch(block.rows, columns)
        if self._run.table.file:
            self._note_named_files(file, block, first)

    def _add_files_as_rows(self, block: Block) -> None:
        for row in block.rows:
            source = self._sources[row["id"]]
            location = self._layout.location(source.path)
            is_local = not locations.is_remote(location)
            if is_local:
                self._files[len(self)] = location
            # A remote file is known by its version, since the planner would have to download it.
            version = () if is_local else (source.size, source.version, locations.query_hash(location))
            self.rows += self._hash([source.path, self._reader.seen_names, *version], 0)

    def _hash(self, values: object, seed: int) -> bytes:
        try:
            return xxhash.xxh3_128_digest(self._pack(values), seed)[:HASH_BYTES]
        except (ValueError, OverflowError):  # it is nested too deeply for msgpack, or is too large a number
            return xxhash.xxh3_128_digest(pickle.dumps(values, 4), seed)[:HASH_BYTES]

    def _add_dicts(self, rows: list[Any]) -> None:
        reader = self._reader
        for row in rows:
            if type(row) is not dict:
                self.rows += self._hash(row, 0)
                continue
            if reader.hides_columns:
                self._unseen_values.update(self._hash({key: row[key] for key in reader.unseen_among(row)}, 0))
            if reader.hides_columns or reader.seen_names:
                row = {key: row[key] for key in reader.seen_among(row)}
            self.rows += self._hash(tuple(row.values()), self._seed(tuple(row)))

    def _add_batch(self, batch: pa.RecordBatch, columns: dict[str, list[Any]] | None) -> None:
        if not any(batch.schema.equals(schema, check_metadata=True) for schema in self._schemas):
            self._schemas.append(batch.schema)
        for name in self._reader.unseen_among(dict.fromkeys(batch.schema.names)):
            self._unseen_columns.add(name, batch[name])
        batch = seen_columns(batch, self._reader)
        as_arrow = self._run.rows.batch_as == "arrow"
        packed = rows_as_bytes(batch, self._pack) if as_arrow else self._packed_rows(batch, columns)
        digests = map(xxhash.xxh3_128_digest, packed, repeat(self._seed(tuple(batch.schema.names))))
        while joined := b"".join(islice(digests, _DIGESTS_AT_ONCE)):
            self.rows += _shortened(joined)

    def _packed_rows(self, batch: pa.RecordBatch, columns: dict[str, list[Any]] | None) -> Iterable[bytes]:
        unreadable: Collection[int] = ()
        if columns is None:
            columns, unreadable = columns_of(batch)
        rows = zip(*columns.values(), strict=True) if columns else [()] * len(batch)
        if not unreadable:
            return map(self._pack, rows)
        return [
            batch.take([at]).serialize() if at in unreadable else self._pack(row)
            for at, row in enumerate(rows)
        ]

    def _note_named_files(self, file: RowFile, block: Block, first: int) -> None:
        template = self._run.table.file or ""
        rows = block.rows
        if not isinstance(rows, list):
            rows = rows_of(rows.select(sorted(set(columns_in(template)) & set(rows.schema.names))))
        table = self._layout.location(file.path)
        for position, row in enumerate(rows, first):
            with suppress(FetchError):  # the row will fail
                location = location_named_by(row if type(row) is dict else {}, template, table)
                if not locations.is_remote(location):
                    self._files[position] = location

    def add_file(self, row: int) -> None:
        """Read the local file that a row names, if it does. Any thread may call this."""
        path = self._files.pop(row, None)
        if path is None:
            return
        stamp = self._stamps.setdefault(path, _stamp(path))
        both = self.of(row, row + 1) + _content(path, stamp)
        self.rows[row * HASH_BYTES : (row + 1) * HASH_BYTES] = xxhash.xxh3_128_digest(both)[:HASH_BYTES]

    def add_files(self, before: int) -> None:
        """Like `add_file`, for all rows before that one."""
        rows = [row for row in list(self._files) if row < before]
        for _ in ordered_map(self.add_file, rows, min(len(rows), 8)):
            pass

    @property
    def input_rows(self) -> list[int]:
        """From each table."""
        return list(self._input_rows.values()) if any(self._input_rows.values()) else []

    def named_files(self) -> tuple[list[str], str | None]:
        """Their names, from the input's folder if they lie in it, and their `files_stamp` as they were hashed."""
        if not self._run.table.file or not self._stamps:
            return [], None
        paths = sorted(self._stamps)
        root = self._layout.root
        names = [path.removeprefix(f"{root}/") if root else path for path in paths]
        return names, _combined(self._stamps[path] for path in paths)

    def input_hash(self) -> str:
        self.add_files(len(self))
        types = set()
        for schema in self._schemas:
            labels = labels_in(schema)
            types |= {ascii((field.name, str(field.type), labels.get(field.name))) for field in schema}
        hasher = xxhash.xxh3_128(self.rows)
        hasher.update(self._unseen_values.digest() + self._unseen_columns.digest())
        hasher.update("".join(sorted(types)).encode())
        return hasher.hexdigest()


def seen_columns(batch: pa.RecordBatch, reader: RowReader) -> pa.RecordBatch:
    if not (reader.seen_names or reader.hides_columns):
        return batch
    return batch.select(reader.seen_among(dict.fromkeys(batch.schema.names)))


def read_hashes(run: Run, reader: RowReader, shard: ShardSpec) -> ShardHashes:
    hashes = ShardHashes(run, reader, shard)
    for file, block in reader.blocks(shard.inputs, shard.fields):
        hashes.add(file, block)
    hashes.add_files(len(hashes))
    return hashes
