"""What Parquet and Arrow files have in common: groups of rows that can be decoded only from their start."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import pyarrow as pa

from shardfleet.spec.errors import UsageError
from shardfleet.tables.base import Block, RowFile, Span, Table, doubled
from shardfleet.text.display import one_line


class BatchTable(Table):
    """A table of Arrow batches. A span that starts in the group where the last one ended continues from there."""

    def __init__(self, file: RowFile, wanted: Sequence[str] | None) -> None:
        self._file = file
        with ExitStack() as stack:
            self._source = stack.enter_context(file.store.open_ranges(file.path))
            with self._naming_damage():
                names: list[str] = self._open().names
            repeated = doubled(names)
            if repeated is not None:
                raise UsageError(f"{file.name} has two columns called `{one_line(repeated)}`.", "Rename one.")
            self._closing = stack.pop_all()
        self.columns = names
        present = set(names)
        self._wanted = names if wanted is None else [name for name in wanted if name in present]
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._ahead: pa.RecordBatch | None = None  # decoded, from `_position` on
        self._position = 0

    @abstractmethod
    def _open(self) -> pa.Schema:
        """Read the file's header or footer from `_source`."""

    @abstractmethod
    def _group_start(self, row: int) -> int:
        """The first row of the group that `row` is in."""

    @abstractmethod
    def _batches_from(self, group_start: int) -> Iterator[pa.RecordBatch]:
        """Yield small batches of the wanted columns, from a group's start to the file's end."""

    def close(self) -> None:
        self._batches = iter(())  # it refers back to us, and would keep its pages until a collection
        self._closing.close()

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise self._file.damaged(error) from None

    def read(self, span: Span) -> Iterator[Block]:
        start = span.start
        while span.end is None or start < span.end:
            with self._naming_damage():
                batch = self._batch_at(start)
            if batch is None:
                return
            if span.end is not None:
                batch = batch.slice(0, min(span.end - start, len(batch)))
            yield Block(batch, range(start, start + len(batch)), batch.nbytes)
            start += len(batch)

    def _batch_at(self, row: int) -> pa.RecordBatch | None:
        """Return a batch that starts at `row`, or None past the file's end."""
        group_start = self._group_start(row)
        ahead = self._ahead
        self._ahead = None  # so that after an error, the group is begun again
        if ahead is None or not group_start <= self._position <= row:
            self._batches = self._batches_from(group_start)
            self._position = group_start
            ahead = next(self._batches, None)
        while ahead is not None and self._position + len(ahead) <= row:
            self._position += len(ahead)
            ahead = next(self._batches, None)
        self._ahead = ahead
        if ahead is None:
            return None
        skip = row - self._position
        return ahead.slice(skip, len(ahead) - skip)
