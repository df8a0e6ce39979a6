"""A row handler's inputs as numbered shards, which keep their numbers from one publish to the next."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, count, islice, zip_longest
from typing import Any

from shardfleet.inputs.groups import grouped, moves, number_of
from shardfleet.inputs.rows.hidden_tables import are_tables, may_hide_a_table, refuse_hidden_tables
from shardfleet.inputs.rows.reader import RowReader
from shardfleet.inputs.rows.survey import SHARDS_WANTED, per_shard_for, survey_tables, unpacked_size
from shardfleet.spec.errors import StoreError, UsageError
from shardfleet.spec.row_keys import Survey
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import MAX_FILES_PER_SHARD, MAX_SHARDS, ShardSpec, Source
from shardfleet.storage.base import Entry
from shardfleet.storage.parallel import ordered_map
from shardfleet.storage.sources import Sources
from shardfleet.tables.base import DamagedError, require_columns
from shardfleet.tables.formats import format_of
from shardfleet.text.display import one_line

_FILES_COUNTED = SHARDS_WANTED * 1000
_Fields = dict[str, Any]
_Known = Callable[[], Iterable[ShardSpec]]


def part_id(number: int) -> str:
    return f"part-{number:08}"


class RowSharder:
    """`survey` is that of the first publish; with none, `shards` makes it."""

    def __init__(self, run: Run, sources: Sources, survey: Survey | None) -> None:
        self.survey = survey
        self.uncut: list[str] = []  # new files that hold rows enough for several shards, but are compressed
        self._run, self._reader = run, RowReader(sources, run)

    def may_be_a_table(self, name: str) -> bool:
        return self._reader.file(name, among_tables=True).format != "files"

    def shards(self, files: Iterator[Entry], known: _Known) -> Iterator[ShardSpec]:
        """`known` streams the shards of the previous publish."""
        head = list(islice(files, _FILES_COUNTED))
        try:
            of_tables = self._reads_tables(head, next(iter(known()), None))
            files = self._all_alike(chain(head, files), of_tables)
            if of_tables:
                shards = self._of_tables(list(files), list(known()))
                yield from sorted(map(self._described, shards), key=lambda shard: shard.id)
            else:
                yield from self._of_files(files, known)
        except FileNotFoundError:
            raise StoreError(
                f"A file in {self._reader.sources.location} vanished while it was being read.",
                "Publish again once the inputs have stopped changing.",
            ) from None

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
        fields = {key: value for key, value in shard.fields.items() if key not in ("tables", "hive")}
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
            per_shard = min(per_shard_for(self._run, len(head)), MAX_FILES_PER_SHARD)
            self.survey, files = Survey(per_shard=per_shard), chain(head, files)
        highest = max((number_of(shard.id) for shard in known()), default=-1)
        doubtful: list[Source] = []
        for shard in grouped(files, self.survey.per_shard, known(), part_id):
            if self._run.rows.format is None and number_of(shard.id) > highest:
                doubtful += (source for source in shard.inputs if may_hide_a_table(source.path))
            yield shard._replace(fields={"about": len(shard.inputs)})
        refuse_hidden_tables(self._reader.sources, doubtful)

    def _of_tables(self, files: Sequence[Entry], known: Sequence[ShardSpec]) -> Iterator[ShardSpec]:
        self.survey = self.survey or survey_tables(self._run, self._reader, files)
        numbers = count(max((number_of(shard.id) for shard in known), default=-1) + 1)
        sources = {file.name: Source(*file) for file in files}
        before = {source.path: source for shard in known for source in shard.inputs}
        moved = moves(
            (source for path, source in before.items() if path not in sources),
            (source for path, source in sources.items() if path not in before),
        )
        known = [
            shard._replace(inputs=tuple(moved.get(one.path, one) for one in shard.inputs)) for shard in known
        ]
        parts: dict[str, list[ShardSpec]] = defaultdict(list)
        for shard in known:
            if len(shard.inputs) == 1:
                parts[shard.inputs[0].path].append(shard)
            elif members := tuple(sources.pop(one.path) for one in shard.inputs if one.path in sources):
                yield ShardSpec(shard.id, members, shard.fields)
        for path, shards in parts.items():
            if (source := sources.pop(path, None)) is None:
                continue
            # Parts that a file no longer has become empty, so that none of its old rows stay.
            now = (
                [shard.fields for shard in shards]
                if source == shards[0].inputs[0]
                else self._parts_of(source)
            )
            for shard, fields in zip_longest(shards, now):
                shard_id = shard.id if shard else part_id(next(numbers))
                yield ShardSpec(shard_id, (source,), fields or {"span": [0, 0, 1, 0], "about": 0})
        for members, fields in self._new_shards(list(sources.values()), self.survey.per_shard):
            yield ShardSpec(part_id(next(numbers)), members, fields)

    def _new_shards(
        self, sources: Sequence[Source], per_shard: int
    ) -> Iterator[tuple[tuple[Source, ...], _Fields]]:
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

    def _parts_of(self, source: Source) -> list[_Fields]:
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
        try:
            with closing(self._reader.open(file)) as table:
                spans = list(islice(table.cut(survey.per_shard), MAX_SHARDS + 1))
        except DamagedError:
            return [{"about": survey.per_shard}]
        settled = {"table": table.settled_keys} if table.settled_keys else {}
        return [
            {"span": list(span), "about": survey.per_shard if span.rows is None else span.rows, **settled}
            for span in spans
        ]
