"""Rows of an Arrow file or stream, as Feather, Polars and `datasets` write them."""

import io
from collections.abc import Iterator

import pyarrow as pa

from shardfleet.tables import base
from shardfleet.tables.base import Span
from shardfleet.tables.batches import BatchTable

_FILE_MARK = b"ARROW1"
_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"


class ArrowTable(BatchTable):
    """An Arrow file or stream. Neither says where a row is, so the whole file counts as one group."""

    def _open(self) -> pa.Schema:
        self._is_stream = self._source.read(len(_FILE_MARK)) != _FILE_MARK
        return self._reader().schema

    def _reader(self) -> pa.RecordBatchReader | pa.RecordBatchFileReader:
        self._source.seek(0)
        return pa.ipc.open_stream(self._source) if self._is_stream else pa.ipc.open_file(self._source)

    def _stored_batches(self) -> Iterator[pa.RecordBatch]:
        reader = self._reader()
        if not self._is_stream:
            yield from map(reader.get_batch, range(reader.num_record_batches))
            return
        yield from reader
        if self._source.read(1):
            raise self._file.damaged("more follows the stream's end")
        self._source.seek(-len(_STREAM_END), io.SEEK_END)
        if self._source.read() != _STREAM_END:
            raise self._file.damaged("the stream has no end mark")

    def cut(self, per_shard: int) -> Iterator[Span]:
        rows = (row for block in self.read(Span()) for row in block.places)
        return base.cut_every(((end, 1) for end, _ in enumerate(rows, 1)), per_shard)

    def _group_start(self, row: int) -> int:
        return 0

    def _batches_from(self, group_start: int) -> Iterator[pa.RecordBatch]:
        for stored in self._stored_batches():
            batch = stored.select(self._wanted)
            size = base.rows_in_a_block(len(batch), batch.nbytes, batch.num_columns, self._file.batch_rows)
            for start in range(0, len(batch), size):
                yield batch.slice(start, min(size, len(batch) - start))
