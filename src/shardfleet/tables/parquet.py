"""Rows of Parquet, read by ranges and only in the wanted columns."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

import pyarrow as pa
import pyarrow.parquet as pq

from shardfleet.spec.errors import UsageError
from shardfleet.storage.ranges import Ranges
from shardfleet.tables import base
from shardfleet.tables.base import RowFile, Span
from shardfleet.tables.batches import BatchTable
from shardfleet.text.display import one_line


class ParquetTable(BatchTable):
    """A Parquet file. Unless `exact`, it is cut at a row group's edge where one is near."""

    def __init__(self, file: RowFile, wanted: Sequence[str] | None, *, exact: bool = True) -> None:
        super().__init__(file, wanted)
        self._exact = exact
        metadata = self._parquet.metadata
        self._edges = [0, *accumulate(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))]
        self.rows = self._edges[-1]
        in_nanoseconds = self._reader("ns", metadata)
        pairs = zip(self._parquet.schema_arrow, in_nanoseconds.schema_arrow, strict=True)
        with_int96 = {ours.name for ours, other in pairs if ours.type != other.type}
        self._int96_columns = [name for name in self._wanted if name in with_int96]
        self._in_nanoseconds = in_nanoseconds

    def _open(self) -> pa.Schema:
        self._parquet = self._reader("us")
        return self._parquet.schema_arrow

    def _reader(self, int96_unit: str, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
        return pq.ParquetFile(
            self._source,
            metadata=metadata,
            pre_buffer=False,  # with this default, or the next, a whole row group would be in memory
            buffer_size=(4 if self._file.store.remote else 1) * 1024**2,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        )

    def cut(self, per_shard: int) -> Iterator[Span]:
        rows = self._edges[-1]
        cuts = [0]
        while cuts[-1] + per_shard < rows:
            cut = cuts[-1] + per_shard
            edge = self._nearest_edge(cut)
            is_near = abs(edge - cut) <= per_shard / 2
            cuts.append(edge if is_near and not self._exact else cut)
        if cuts[-1] < rows or not rows:  # an empty file still gets one span
            cuts.append(rows)
        for start, end in pairwise(cuts):
            yield Span(start, end, rows=end - start)

    def _nearest_edge(self, row: int) -> int:
        after = bisect_left(self._edges, row)
        return min(self._edges[after - 1 : after + 1], key=lambda edge: abs(edge - row))

    def _group_start(self, row: int) -> int:
        return self._edges[bisect_right(self._edges, row) - 1]

    def _batches_from(self, group_start: int) -> Iterator[pa.RecordBatch]:
        for number in range(bisect_left(self._edges, group_start), len(self._edges) - 1):
            group = self._parquet.metadata.row_group(number)
            if isinstance(self._source, Ranges):
                self._source.expect(self._wanted_bytes(group))
            rows = 0
            for batch in self._group(number, group):
                rows += len(batch)
                yield batch
            if rows != group.num_rows:
                raise self._file.damaged("it has fewer rows than its footer says")

    def _wanted_bytes(self, group: pq.RowGroupMetaData) -> Iterator[tuple[int, int]]:
        wanted = set(self._wanted)
        for number, path in enumerate(self._parquet.reader.column_paths):
            if path[0] in wanted:
                chunk = group.column(number)
                start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
                yield start, start + chunk.total_compressed_size

    def _group(self, number: int, group: pq.RowGroupMetaData) -> Iterator[pa.RecordBatch]:
        size = base.rows_in_a_block(
            group.num_rows, group.total_byte_size, group.num_columns, self._file.batch_rows
        )
        wanted = None if self._wanted == self.columns else self._wanted
        batches = self._parquet.iter_batches(size, [number], wanted, use_threads=False)
        if not self._int96_columns:
            yield from batches
            return
        finer = self._in_nanoseconds.iter_batches(size, [number], self._int96_columns, use_threads=False)
        for batch, in_nanoseconds in zip(batches, finer, strict=True):
            for name in self._int96_columns:
                exact = self._exact_times(name, batch[name], in_nanoseconds[name])
                batch = batch.set_column(batch.schema.get_field_index(name), name, exact)
            yield batch

    def _exact_times(self, name: str, microseconds: pa.Array, nanoseconds: pa.Array) -> pa.Array:
        """Return Spark's INT96 times in whichever unit holds them exactly."""
        # Microseconds drop digits, and nanoseconds wrap round in 2262.

        if microseconds.cast(nanoseconds.type, safe=False).equals(nanoseconds):
            return microseconds
        with suppress(pa.ArrowInvalid):
            microseconds.cast(nanoseconds.type)
            return nanoseconds
        raise UsageError(
            f"The column `{one_line(name)}` of {self._file.name} has both nanoseconds and years past 2262.",
            "No Arrow type holds those together. Round the times, or leave the column out of `columns`.",
        )
