"""A row handler's inputs as numbered shards, which keep their numbers from one publish to the next."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from itertools import chain, count, islice, zip_longest
from operator import itemgetter
from typing import NamedTuple

from shardfleet.host.stamps import is_same_version, portable
from shardfleet.inputs.groups import grouped, moves, number_of
from shardfleet.inputs.rows.hidden_tables import are_tables, may_hide_a_table, refuse_hidden_tables
from shardfleet.inputs.rows.part_shards import part_id, shards_of_rows
from shardfleet.inputs.rows.reader import RowReader
from shardfleet.inputs.rows.recut import (
    NO_ROWS,
    Cut,
    Fields,
    RowRange,
    ranges_for,
    stated_rows,
    window_of,
    with_first_rows,
)
from shardfleet.inputs.rows.survey import SHARDS_WANTED, per_shard_for, survey_tables, unpacked_size
from shardfleet.output.parts import Part
from shardfleet.spec.errors import DeadUrlError, StoreError, UsageError
from shardfleet.spec.row_keys import Survey
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import MAX_FILES_PER_SHARD, MAX_SHARDS, ShardSpec, Source
from shardfleet.storage.base import Entry
from shardfleet.storage.parallel import ordered_map
from shardfleet.storage.sources import Sources
from shardfleet.tables.base import BLOCK_ROWS, DamagedError, RowFile, Span, require_columns
from shardfleet.tables.formats import format_of
from shardfleet.text.display import one_line

_FILES_COUNTED = SHARDS_WANTED * 1000
_WHOLE: Fields = {"windows": [None]}
_Known = Callable[[], Iterable[ShardSpec]]


class _Piece(NamedTuple):
    """What a known shard takes of one file."""

    shard: ShardSpec
    position: int  # among its inputs

    @property
    def is_in_a_group(self) -> bool:
        return len(self.shard.inputs) > 1

    @property
    def is_whole(self) -> bool:
        return "span" not in self.shard.fields and window_of(self.shard.fields, self.position) is None

    @property
    def fields(self) -> Fields:
        if self.is_in_a_group:
            return {"windows": [window_of(self.shard.fields, self.position)]}
        return dict(self.shard.fields)

    def fits(self, source: Source) -> bool:
        """Whether it is still a right piece of the file. A whole file is, unless it may have grown."""
        before = self.shard.inputs[self.position]
        if before.size != source.size:
            return False
        if self.is_whole:
            return portable(before.version) == portable(source.version)
        return is_same_version(before.version, source.version)


def _joined(known: ShardSpec, members: Sequence[tuple[int, Source, Fields]]) -> ShardSpec:
    """A known shard, from what it now takes of each of its files that is still there."""
    sources = tuple(source for _, source, _ in members)
    if len(known.inputs) == 1:
        return ShardSpec(known.id, sources, members[0][2])
    windows = [window_of(fields, 0) for _, _, fields in members]
    fields: Fields = {"about": known.fields["about"]}
    if any(windows):
        fields["windows"] = windows
    return ShardSpec(known.id, sources, fields)


class RowSharder:
    """`survey` is that of the first publish; with none, `shards` makes it.

    `rows_read` gives the rows that a known shard took from each of its inputs, if it is finished.
    """

    def __init__(
        self,
        run: Run,
        sources: Sources,
        survey: Survey | None,
        rows_read: Callable[[ShardSpec], list[int] | None],
        consumers: int | None = None,
    ) -> None:
        self.survey = survey
        self._consumers = consumers
        self.uncut: list[str] = []  # new files that hold rows enough for several shards, but are compressed
        self._run = run
        self._reader = RowReader(sources, run)
        self._rows_read = lru_cache(maxsize=1)(lambda shard_id: rows_read(self._known[shard_id]))
        self._known: dict[str, ShardSpec] = {}

    def may_be_a_table(self, name: str) -> bool:
        return self._reader.file(name, among_tables=True).format != "files"

    def count(self, shard: ShardSpec, enough: float = math.inf) -> int:
        """A shard's rows, or `enough` if it has more. It reads them unless that is stated somewhere."""
        if shard.is_awaited:
            return 0
        if not self._reader.reads_tables(shard.inputs[0], shard.fields):
            return int(min(len(shard.inputs), enough, shard.head or math.inf))
        enough = min(enough, shard.head or math.inf)
        rows = 0
        for position, source in enumerate(shard.inputs):
            stated = stated_rows(shard.fields, position)
            rows += self._rows_in(source, enough - rows) if stated is None else stated
            if rows >= enough:
                return int(enough)
        return rows

    def _rows_in(self, source: Source, enough: float) -> int:
        """Of a file that cannot be read, the rows so far. Its shard will fail, and say why."""
        rows = 0
        file = self._reader.file(source.path, among_tables=True)
        with suppress(UsageError, DeadUrlError, FileNotFoundError), closing(self._reader.open(file)) as table:
            if table.rows is not None:
                return table.rows
            for span in table.cut(BLOCK_ROWS):
                rows += span.rows or 0
                if rows >= enough:
                    break
        return rows

    def shards(self, files: Iterator[Entry], known: _Known) -> Iterator[ShardSpec]:
        """`known` streams the shards of the previous publish."""
        head = list(islice(files, _FILES_COUNTED))
        try:
            of_tables = self._reads_tables(head, next(iter(known()), None))
            files = self._all_alike(chain(head, files), of_tables)
            if of_tables:
                shards = self._of_tables(list(files), list(known()))
                yield from self._numbered(sorted(map(self._described, shards), key=lambda shard: shard.id))
            else:
                yield from self._of_files(files, known)
        except FileNotFoundError:
            raise StoreError(
                f"A file in {self._reader.sources.location} vanished while it was being read.",
                "Publish again once the inputs have stopped changing.",
            ) from None

    def shards_of_parts(self, parts: Sequence[Part], known: Iterable[ShardSpec]) -> Iterator[ShardSpec]:
        """For a step that reads another. Each part is cut by its own size, so there is nothing to survey."""
        self.survey = self.survey or Survey(per_shard=per_shard_for(self._run, 0))
        return self._numbered(shards_of_rows(self._run, self._reader, parts, known))

    def _numbered(self, shards: Iterable[ShardSpec]) -> Iterator[ShardSpec]:
        return with_first_rows(shards) if "_row" in (self._run.rows.keep or ()) else iter(shards)

    def _reads_tables(self, head: Sequence[Entry], earlier: ShardSpec | None) -> bool:
        """Where the names leave it open, a run stays as it began."""
        if self._reader.file(head[0].name, among_tables=False).format != "files":
            return True
        if not self.may_be_a_table(head[0].name):
            return False
        if earlier is not None:
            return self._reader.reads_tables(earlier.inputs[0], earlier.fields)
        return are_tables(self._reader.sources, [Source(*file) for file in head])

    def _all_alike(self, files: Iterator[Entry], of_tables: bool) -> Iterator[Entry]:
        first = next(files)
        for file in chain([first], files):
            is_table = self._reader.file(file.name, among_tables=of_tables).format != "files"
            if is_table != of_tables:
                table, plain = (file, first) if is_table else (first, file)
                raise UsageError(
                    f"`input` has both tables, such as {one_line(table.name)}, "
                    f"and other files, such as {one_line(plain.name)}.",
                    'Narrow it with a glob. To make a row of every file, set format = "files" in [rows].',
                )
            yield file

    def _described(self, shard: ShardSpec) -> ShardSpec:
        """With what its consumer could not tell from the shard alone."""
        assert self.survey is not None
        fields = {key: value for key, value in shard.fields.items() if key not in ("tables", "hive", "head")}
        if self._run.rows.format is None and any(format_of(one.path) == "files" for one in shard.inputs):
            fields["tables"] = True
        has_partitions = any(self._reader.partition_of(one.path) for one in shard.inputs)
        if has_partitions and self.survey.hive_numbers is not None:
            fields["hive"] = self.survey.hive_numbers
        return shard._replace(fields=fields)

    def _of_files(self, files: Iterator[Entry], known: _Known) -> Iterator[ShardSpec]:
        require_columns(self._reader.named, ["id", "file"], "a folder's row")
        if not self._run.table.is_default:
            raise UsageError(
                "[table] is set, and `input` is not a table by its suffix.",
                'Add format = "csv", or another, to [rows].',
            )
        if (self._run.rows.per_shard or 0) > MAX_FILES_PER_SHARD:
            raise UsageError(f"A shard holds at most {MAX_FILES_PER_SHARD:,} files.", "Lower `per_shard`.")
        if self.survey is None:
            head = list(islice(files, _FILES_COUNTED))
            per_shard = min(per_shard_for(self._run, len(head), self._consumers), MAX_FILES_PER_SHARD)
            self.survey, files = Survey(per_shard=per_shard), chain(head, files)
        highest = max((number_of(shard.id) for shard in known()), default=-1)
        doubtful: list[Source] = []
        for shard in grouped(files, self.survey.per_shard, known(), part_id):
            if self._run.rows.format is None and number_of(shard.id) > highest:
                doubtful += (source for source in shard.inputs if may_hide_a_table(source.path))
            yield shard._replace(fields={"about": len(shard.inputs)})
        refuse_hidden_tables(self._reader.sources, doubtful)

    def _of_tables(self, files: Sequence[Entry], known: Sequence[ShardSpec]) -> Iterator[ShardSpec]:
        self.survey = self.survey or survey_tables(self._run, self._reader, files, self._consumers)
        self._known = {shard.id: shard for shard in known}
        numbers = count(max((number_of(shard.id) for shard in known), default=-1) + 1)
        sources = {file.name: Source(*file) for file in files}
        before = {source.path: source for shard in known for source in shard.inputs}
        moved = moves(
            (source for path, source in before.items() if path not in sources),
            (source for path, source in sources.items() if path not in before),
        )
        pieces: dict[str, list[_Piece]] = defaultdict(list)  # by today's path
        for shard in sorted(known, key=lambda shard: number_of(shard.id)):
            for position, source in enumerate(shard.inputs):
                pieces[moved.get(source.path, source).path].append(_Piece(shard, position))

        members: dict[str, list[tuple[int, Source, Fields]]] = defaultdict(list)  # by shard id
        appended: list[tuple[Source, Fields]] = []
        for path, its_pieces in pieces.items():
            if path not in sources:
                continue
            source = sources.pop(path)
            # Pieces that a file no longer has become empty, so that none of its old rows stay.
            for piece, fields in zip_longest(its_pieces, self._parts_now(source, its_pieces)):
                if piece:
                    members[piece.shard.id].append((piece.position, source, fields or NO_ROWS))
                else:
                    appended.append((source, fields))

        for shard_id, its_members in members.items():
            yield _joined(self._known[shard_id], sorted(its_members, key=itemgetter(0)))
        for source, fields in appended:
            yield ShardSpec(part_id(next(numbers)), (source,), fields)
        for group, fields in self._new_shards(list(sources.values()), self.survey.per_shard):
            yield ShardSpec(part_id(next(numbers)), group, fields)

    def _parts_now(self, source: Source, pieces: Sequence["_Piece"]) -> list[Fields]:
        """The fields for each of a known file's pieces, and for any more that it needs."""
        first = pieces[0]
        if all(piece.fits(source) for piece in pieces):
            return [piece.fields for piece in pieces]
        counts = [self._rows_of(piece) for piece in pieces]
        recut = None if None in counts else self._recut(source, [count or 0 for count in counts])
        if recut is None:
            return [_WHOLE] if first.is_in_a_group else self._parts_of(source)
        cut, ranges, settled = recut
        parts = [cut.fields_for(rows) | settled for rows in ranges]
        if first.is_whole and len(ranges) == 1:
            parts[0] = first.fields
        elif first.is_in_a_group:
            parts[0] = {"windows": [[0, ranges[0].end]]}
        return parts

    def _rows_of(self, piece: "_Piece") -> int | None:
        stated = stated_rows(piece.shard.fields, piece.position)
        if stated is not None or piece.shard.head is not None:
            return stated
        counted = self._rows_read(piece.shard.id)
        return counted[piece.position] if counted and len(counted) == len(piece.shard.inputs) else None

    def _recut(self, source: Source, counts: list[int]) -> tuple[Cut, list[RowRange], Fields] | None:
        """None if its rows cannot be counted."""
        assert self.survey is not None
        file = self._reader.file(source.path, among_tables=True)
        found = self._spans_of(file) if source.version else None
        if found is None or any(span.rows is None for span in found[0]):
            return None
        spans, settled = found
        if file.compression:
            cut = Cut(spans, "from the start")
            return cut, list(ranges_for(counts, cut.rows, max(cut.rows, 1))), {}
        cut = Cut(spans, "by row" if file.format in ("parquet", "arrow") else "by span")
        return cut, list(ranges_for(counts, cut.rows, self.survey.per_shard)), settled

    def _spans_of(self, file: RowFile) -> tuple[list[Span], Fields] | None:
        """With the fields that their readers need. None if the file is damaged."""
        assert self.survey is not None
        try:
            with closing(self._reader.open(file)) as table:
                spans = list(islice(table.cut(self.survey.per_shard), MAX_SHARDS + 1))
        except DamagedError:
            return None
        return spans, {"table": table.settled_keys} if table.settled_keys else {}

    def _new_shards(
        self, sources: Sequence[Source], per_shard: int
    ) -> Iterator[tuple[tuple[Source, ...], Fields]]:
        """Small files that follow one another share a shard."""
        group: list[Source] = []
        rows = 0
        threads = 16 if self._reader.sources.remote else 1
        for source, parts in zip(sources, ordered_map(self._parts_of, sources, threads), strict=True):
            more = parts[0]["about"] if len(parts) == 1 else math.inf
            if group and (rows + more > per_shard or len(group) == MAX_FILES_PER_SHARD):
                yield tuple(group), {"about": rows}
                group, rows = [], 0
            if len(parts) == 1:
                group, rows = [*group, source], rows + parts[0]["about"]
            else:
                yield from (((source,), fields) for fields in parts)
        if group:
            yield tuple(group), {"about": rows}

    def _parts_of(self, source: Source) -> list[Fields]:
        """`about` is a part's rows, counted or estimated."""
        survey, file = self.survey, self._reader.file(source.path, among_tables=True)
        assert survey is not None
        if not source.version:  # a URL that is dead, or does not say its length
            return [{"about": survey.per_shard}]
        about = math.ceil(unpacked_size(file, source.size) / survey.row_bytes)
        is_small = self._run.rows.per_shard is None and (
            about <= survey.per_shard or source.size <= survey.whole_below
        )
        if file.compression and about > survey.per_shard:
            self.uncut.append(source.path)
        if file.compression or is_small:
            return [{"about": about}]
        found = self._spans_of(file)
        if found is None:
            return [{"about": survey.per_shard}]
        spans, settled = found
        return [
            {"span": list(span), "about": survey.per_shard if span.rows is None else span.rows, **settled}
            for span in spans
        ]
