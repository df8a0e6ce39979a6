"""Rows of Parquet, read by ranges and only in the wanted columns."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, pairwise

import pyarrow as pa
import pyarrow.parquet as pq

from shardfleet.tables import base
from shardfleet.tables.base import Block, RowFile, Span


class ParquetTable:
    """A row group can be decoded only from its start, so one span's reading goes on where the last one's ended."""

    def __init__(self, file: RowFile, wanted: Sequence[str] | None, *, exact: bool = True) -> None:
        self._file, self._wanted, self._exact = file, wanted, exact
        self._open = ExitStack()
        with ExitStack() as stack:
            source = stack.enter_context(file.store.open_ranges(file.path))
            with self._damage():
                # With either default, a whole row group would be in memory.
                buffer = (4 if file.store.remote else 1) * 1024**2
                self._parquet = pq.ParquetFile(source, pre_buffer=False, buffer_size=buffer)
            self._open = stack.pop_all()
        metadata = self._parquet.metadata
        self.schema = self._parquet.schema_arrow
        self.columns: list[str] = self.schema.names
        self._edges = [0, *accumulate(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))]
        self.rows = self._edges[-1]
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._ahead: pa.RecordBatch | None = None  # decoded, from `_position` on
        self._position = 0

    def close(self) -> None:
        self._open.close()

    @contextmanager
    def _damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowInvalid, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise self._file.damaged(error) from None

    def cut(self, per_shard: int) -> Iterator[Span]:
        cuts = [0]
        while (cut := cuts[-1] + per_shard) < self.rows:
            after = bisect_left(self._edges, cut)
            edge = min(self._edges[after - 1 : after + 1], key=lambda edge: abs(edge - cut))
            cuts.append(cut if self._exact or abs(edge - cut) > per_shard / 2 else edge)
        for start, end in pairwise(cuts if cuts[-1] == self.rows > 0 else [*cuts, self.rows]):
            yield Span(start, end, rows=end - start)

    def read(self, span: Span) -> Iterator[Block]:
        start, end = span.start, self.rows if span.end is None else span.end
        while start < end:
            with self._damage():
                batch = self._from(start).slice(0, end - start)
            yield Block(batch, range(start, start + len(batch)), batch.nbytes)
            start += len(batch)

    def _from(self, row: int) -> pa.RecordBatch:
        group = bisect_right(self._edges, row) - 1
        ahead, self._ahead = self._ahead, None  # after an error, the group is begun again
        if ahead is None or not self._edges[group] <= self._position <= row:
            self._batches, self._position = self._group(group), self._edges[group]
            ahead = next(self._batches)
        while self._position + len(ahead) <= row:
            self._position += len(ahead)
            if (ahead := next(self._batches, None)) is None:
                raise self._file.damaged("it has fewer rows than its footer says")
        self._ahead = ahead
        return ahead.slice(row - self._position)

    def _group(self, number: int) -> Iterator[pa.RecordBatch]:
        group = self._parquet.metadata.row_group(number)
        rows = min(base.BLOCK_ROWS, base.BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1) + 1)
        batches: Iterator[pa.RecordBatch] = self._parquet.iter_batches(
            rows, [number], self._wanted, use_threads=False
        )
        return batches
