"""From a shard of rows to the blocks that it holds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Union

from shardfleet.inputs.sources import Sources
from shardfleet.model import locations
from shardfleet.model.errors import UsageError
from shardfleet.model.job import Source
from shardfleet.model.rows import Rows, TableKeys, columns_in
from shardfleet.model.text import one_line
from shardfleet.tables.base import BLOCK_ROWS, Block, RowFile, Span, format_of, require_columns
from shardfleet.tables.tar import TarTable
from shardfleet.tables.text import TextTable

if TYPE_CHECKING:
    from shardfleet.tables.parquet import ParquetTable

Table = Union[TextTable, TarTable, "ParquetTable"]


class RowReader:
    """It keeps the last table open, since the next shard is often the next part of it."""

    def __init__(self, sources: Sources, rows: Rows, keys: TableKeys) -> None:
        self.sources, self._rows, self._keys = sources, rows, keys
        self._last: tuple[Source, Table] | None = None
        in_template = columns_in(keys.file or "")
        self.wanted = rows.columns and list(dict.fromkeys([*rows.columns, *in_template]))
        self.named = {  # each column that a key names, with that key
            name: key
            for key, names in (
                ("rows.keep", rows.keep),
                ("rows.columns", rows.columns),
                ("table.file", in_template),
            )
            for name in names or ()
            if not (name == "file" and keys.file and key == "rows.keep")
        }

    def file(self, path: str) -> RowFile:
        return RowFile(self.sources, path, self._rows.format or format_of(path))

    def open(self, file: RowFile) -> Table:
        if file.format == "tar":
            return TarTable(file)
        if file.format != "parquet":
            return TextTable(file, self._keys)
        from shardfleet.tables.parquet import ParquetTable

        return ParquetTable(file, self.wanted, exact=self._rows.per_shard is not None)

    def close(self) -> None:
        last, self._last = self._last, None
        if last:
            last[1].close()

    def blocks(self, sources: Sequence[Source], fields: Mapping[str, Any]) -> Iterator[tuple[RowFile, Block]]:
        """Raises UsageError for a file that is not what was published, or lacks a column."""
        if sources and (file := self.file(sources[0].path)).format == "files":
            for start in range(0, len(sources), BLOCK_ROWS):
                paths = [source.path for source in sources[start : start + BLOCK_ROWS]]
                rows = [{"id": path, "file": self._unfetched(path)} for path in paths]
                yield file, Block(rows, paths, 200 * len(rows))
            return
        span = Span(*fields.get("span", ()))
        for source in sources if span.rows != 0 else ():
            file, count = self.file(source.path), 0
            self._require_unchanged(file, source)
            table = self._table(file, source)
            for block in table.read(span):
                count += len(block.places)
                yield file, block
            self._require_unchanged(file, source)
            if span.rows not in (None, count):
                raise _changed(file)

    def _unfetched(self, path: str) -> str:
        """A kept `file` column holds this, and a URL may hold a secret."""
        return path if locations.is_foreign(location := self.sources.layout.location(path)) else location

    def _table(self, file: RowFile, source: Source) -> Table:
        if self._last is None or self._last[0] != source:
            self.close()
            self._last = (source, self.open(file))
        if columns := self._last[1].columns:
            require_columns(self.named, columns, file.path)
        return self._last[1]

    def _require_unchanged(self, file: RowFile, source: Source) -> None:
        """Early, to name the cause. The consumer compares versions, before the call and after it."""
        if (entry := file.store.stat(file.path)) is None:
            raise FileNotFoundError(locations.shown(self.sources.layout.location(file.path)))
        if source.version and entry.size != source.size:
            raise _changed(file)


class ChangedError(UsageError):
    pass


def _changed(file: RowFile) -> ChangedError:
    return ChangedError(
        f"{one_line(file.path)} has changed since it was published.",
        "Publish again, with `run` or `publish`.",
    )
