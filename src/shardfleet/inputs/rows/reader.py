"""From a shard of rows to the blocks that it holds.

A shard's fields say what its publish learned, so that its consumer need not look at the rest of the run:

    about      its rows, counted or estimated
    span       the part of its one file that it reads
    windows    for each input, the rows to skip and then to take, or null for all
    head       how many rows it has, if a trial has cut it short
    first      how many rows of its one file come before its own, if `_row` is kept
    table      the [table] keys that took all of that file to tell
    tables     true if it has a file whose name leaves open that it is a table
    hive       the keys of its Hive folders that are numbers; absent if its folders give no columns
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from shardfleet.inputs.rows import hive
from shardfleet.inputs.rows.recut import window_of
from shardfleet.spec.errors import UsageError
from shardfleet.spec.row_keys import ORIGIN_COLUMNS, columns_in
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import Source
from shardfleet.storage.sources import Sources
from shardfleet.tables.base import BLOCK_ROWS, Block, RowFile, Span, Table, require_columns
from shardfleet.tables.formats import format_of, open_table, possible_format_of, row_file
from shardfleet.tables.text_file import HEAD_BYTES
from shardfleet.text import locations


class RowReader:
    """It keeps the last table open, since the next shard is often the next part of it."""

    def __init__(self, sources: Sources, run: Run) -> None:
        self.sources = sources
        self._run = run
        self.skipped_lines = 0  # of the shard that was read last
        self._last: tuple[Source, Table] | None = None
        rows, keys = run.rows, run.table
        in_template = columns_in(keys.file or "")
        seen = list(run.prompt_columns) or rows.columns
        self._origin = [name for name in ORIGIN_COLUMNS if name in (rows.keep or ())]
        # The columns that the handler gets, and those that are read. None stands for all that the input has.
        self._seen = seen and list(dict.fromkeys([*seen, *in_template]))
        self.wanted = None
        if self._seen and (rows.columns or rows.keep is not None):
            self.wanted = list(dict.fromkeys([*self._seen, *(rows.columns or ()), *(rows.keep or ())]))
        self.hides_columns = self._seen != self.wanted or bool(self._origin)
        named = {
            **dict.fromkeys(set(rows.keep or ()) - set(self._origin), "rows.keep"),
            **dict.fromkeys(rows.columns or (), "rows.columns"),
            **run.prompt_columns,
            **dict.fromkeys(in_template, "table.file"),
        }
        self.named = {  # each column that a key names and the input must have, with that key
            name: key
            for name, key in sorted(named.items())
            if not (name == "file" and keys.file and key not in ("rows.columns", "table.file"))
        }

    @property
    def seen_names(self) -> list[str] | None:
        """The columns that the handler gets, if the run names them."""
        return self._seen

    def seen_among(self, names: Collection[str]) -> list[str]:
        if self._seen is None:
            return [name for name in names if name not in self._origin]
        return [name for name in self._seen if name in names]

    def unseen_among(self, names: Collection[str]) -> list[str]:
        """The columns that are read only to be kept."""
        seen = set(self.seen_among(names))
        return [name for name in self.wanted or names if name in names and name not in seen]

    def file(self, path: str, *, among_tables: bool) -> RowFile:
        by_name = possible_format_of(path) if among_tables else format_of(path)
        return row_file(self.sources, path, self._run.rows.format or by_name)

    def reads_tables(self, first: Source, fields: Mapping[str, Any]) -> bool:
        """Whether a shard reads tables, by its first input."""
        return self.file(first.path, among_tables="tables" in fields).format != "files"

    def open(self, file: RowFile, settled: Mapping[str, Any] | None = None, limit: float = math.inf) -> Table:
        keys = self._run.table.model_copy(update=settled)
        exact = self._run.rows.per_shard is not None
        file = file._replace(batch_rows=self._run.rows.batch_size)
        return open_table(file, keys, wanted=self.wanted, exact=exact, limit=limit)

    def partition_of(self, path: str) -> dict[str, str | None]:
        """The columns that a table's folders give."""
        root = self.sources.layout.root.removeprefix(self._run.base_dir)
        return hive.texts_in([*hive.own_folders(root), *path.split("/")[:-1]])

    def close(self) -> None:
        last, self._last = self._last, None
        if last:
            last[1].close()

    def blocks(self, sources: Sequence[Source], fields: Mapping[str, Any]) -> Iterator[tuple[RowFile, Block]]:
        """Raises UsageError for a file that is not what was published, or lacks a column."""
        self.skipped_lines = 0
        head = fields.get("head")
        if sources and not self.reads_tables(sources[0], fields):
            yield from self._files_as_rows(sources[:head])
        elif Span(*fields.get("span", ())).rows != 0:
            yield from _window(self._rows_of_all(sources, fields), 0, head)

    def _rows_of_all(
        self, sources: Sequence[Source], fields: Mapping[str, Any]
    ) -> Iterator[tuple[RowFile, Block]]:
        for position, source in enumerate(sources):
            skip, take = window_of(fields, position) or (0, None)
            first = fields.get("first", 0)
            for file, block in _window(self._rows_of(source, fields), skip, take):
                yield file, self._with_origin(block, file.path, first)
                first += len(block.places)

    def _with_origin(self, block: Block, path: str, first: int) -> Block:
        count = len(block.places)
        origin: dict[str, Sequence[str | int]] = {
            "_file": [path] * count,
            "_row": range(first, first + count),
        }
        return _with_columns(block, {name: origin[name] for name in self._origin})

    def _files_as_rows(self, sources: Sequence[Source]) -> Iterator[tuple[RowFile, Block]]:
        for start in range(0, len(sources), BLOCK_ROWS):
            paths = [source.path for source in sources[start : start + BLOCK_ROWS]]
            rows: list[dict[str, Any]] = [{"id": path, "file": self._unfetched(path)} for path in paths]
            for row in rows if self._origin else ():
                row |= {name: row["id"] if name == "_file" else 0 for name in self._origin}
            yield RowFile(self.sources, paths[0], "files"), Block(rows, paths, 200 * len(rows))

    def _unfetched(self, path: str) -> str:
        """A kept `file` column holds this, and a URL may hold a secret."""
        location = self.sources.layout.location(path)
        return path if locations.is_foreign(location) else location

    def _rows_of(self, source: Source, fields: Mapping[str, Any]) -> Iterator[tuple[RowFile, Block]]:
        file = self.file(source.path, among_tables=True)
        span = Span(*fields.get("span", ()))
        self._require_unchanged(file, source)
        table = self._table(file, source, fields)
        partition = hive.typed(self.partition_of(source.path), fields["hive"]) if "hive" in fields else {}
        if table.columns:
            require_columns(self.named, [*table.columns, *partition], file.path)
        if self.wanted:
            partition = {name: value for name, value in partition.items() if name in self.wanted}
        count, skipped_before = 0, table.skipped_lines
        for block in table.read(span):
            count += len(block.places)
            rows = len(block.places)
            yield file, _with_columns(block, {name: [value] * rows for name, value in partition.items()})
        self.skipped_lines += table.skipped_lines - skipped_before
        # A step's part is replaced whole, so what was read is of one version.
        if not self._run.source_location:
            self._require_unchanged(file, source)
        if span.rows not in (None, count):
            raise _changed(file)

    def _table(self, file: RowFile, source: Source, fields: Mapping[str, Any]) -> Table:
        if self._last is None or self._last[0] != source:
            self.close()
            # The publish has read all of a file that it cut.
            limit = HEAD_BYTES if "span" in fields else math.inf
            self._last = (source, self.open(file, fields.get("table"), limit))
        return self._last[1]

    def _require_unchanged(self, file: RowFile, source: Source) -> None:
        """Early, to name the cause. The consumer compares versions, before the call and after it."""
        entry = file.store.stat(file.path)
        if entry is None:
            raise FileNotFoundError(locations.shown(self.sources.layout.location(file.path)))
        if source.version and entry.size != source.size:
            raise _changed(file)


def _window(
    blocks: Iterator[tuple[RowFile, Block]], skip: int, take: int | None
) -> Iterator[tuple[RowFile, Block]]:
    """Leave out the first `skip` rows, and stop after `take` more."""
    if take is None:
        yield from blocks
        return
    start = 0
    for file, block in blocks if take else ():
        count = len(block.places)
        part = slice(max(skip - start, 0), min(skip + take - start, count))
        if part.start < part.stop:
            size = block.size * (part.stop - part.start) // count
            yield file, Block(block.rows[part], block.places[part], size)
        start += count
        if start >= skip + take:
            return


def _with_columns(block: Block, columns: Mapping[str, Sequence[str | int | None]]) -> Block:
    """The block with these columns added, unless the file has them itself."""
    if not columns:
        return block
    if isinstance(block.rows, list):
        for name, values in columns.items():
            for row, value in zip(block.rows, values, strict=True):
                if type(row) is dict:
                    row.setdefault(name, value)
        return block
    import pyarrow as pa

    batch = block.rows
    for name, values in columns.items():
        if name not in batch.schema.names:
            batch = batch.append_column(name, pa.array(values))
    return block._replace(rows=batch)


class ChangedError(UsageError):
    pass


def _changed(file: RowFile) -> ChangedError:
    return ChangedError(
        f"{file.name} has changed since it was published.", "Publish again, with `run` or `publish`."
    )
