"""Today's inputs against those that a shard was listed with, and that its output was made from.

Sizes, times and versions only say when to look. Then content decides.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING

import xxhash

from shardfleet.host.stamps import is_same_version, portable
from shardfleet.inputs.content import identity_of, read_input_hash
from shardfleet.output.records import Records
from shardfleet.output.row_records import RowRecords
from shardfleet.planning.finished import MadeOutput
from shardfleet.planning.staleness import InputState
from shardfleet.spec.errors import NeedsUserError, UsageError
from shardfleet.spec.receipt import Receipt
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec, Source
from shardfleet.storage.sources import Sources
from shardfleet.text import locations

if TYPE_CHECKING:
    from shardfleet.inputs.rows.reader import RowReader

_UNREADABLE = (FileNotFoundError, NeedsUserError, UsageError)  # its shard will fail, and say why


class Listing(Enum):
    """How a shard is listed today, against how it was."""

    SAME = auto()
    RESIGNED = auto()  # only the signatures of its URLs differ
    TOUCHED = auto()  # only change times differ, as after a move, a new link or a careful copy
    FEWER = auto()  # it has lost some of its files
    OTHER = auto()


def compare(stored: ShardSpec, today: ShardSpec) -> Listing:
    if stored is today:
        return Listing.SAME
    if 0 < len(today.inputs) < len(stored.inputs) and _are_among(today.inputs, stored.inputs):
        return Listing.FEWER
    if identity_of(stored) != identity_of(today):
        return Listing.OTHER
    pairs = list(zip(stored.inputs, today.inputs, strict=True))
    if any(_careful_copy(old) != _careful_copy(new) for old, new in pairs):
        return Listing.OTHER
    if not all(is_same_version(old.version, new.version) for old, new in pairs):
        return Listing.TOUCHED
    is_exact = stored.fields == today.fields and all(old.path == new.path for old, new in pairs)
    return Listing.SAME if is_exact else Listing.RESIGNED


def _careful_copy(source: Source) -> tuple[int, str, int | None]:
    return source.size, portable(source.version), source.start


def _are_among(some: Iterable[Source], others: Iterable[Source]) -> bool:
    by_path = {source.path: source for source in others}
    return all(
        source.path in by_path
        and by_path[source.path].size == source.size
        and is_same_version(by_path[source.path].version, source.version)
        for source in some
    )


def stamp_of_shard(shard: ShardSpec) -> str:
    """All that formats 1 and 2 knew of what an output was made from."""
    return xxhash.xxh3_64_hexdigest(ascii([identity_of(shard), *map(_careful_copy, shard.inputs)]).encode())


class InputCheck:
    def __init__(self, run: Run, records: Records, sources: Sources) -> None:
        self.row_hashes: dict[str, bytearray] = {}  # of the shards that were read, until the plan drops them
        self.files_stamps: dict[str, str] = {}  # as `PublishedInputs` has them
        self.named_files_changed = False
        self._run = run
        self._records = records
        self._sources = sources
        self._published = records.published_inputs()
        self._kept = records.kept_changed()
        self._last_read: tuple[ShardSpec, str | None] | None = None

    def listing_of(self, stored: ShardSpec | None, today: ShardSpec) -> Listing:
        if stored is None or self._has_other_query(today):
            return Listing.OTHER
        has_moved = [one.path for one in stored.inputs] != [one.path for one in today.inputs]
        listing = compare(stored, today)
        keeps_paths = "_file" in (self._run.rows.keep or ())
        return Listing.OTHER if keeps_paths and has_moved and listing is Listing.RESIGNED else listing

    def state_of(
        self, stored: ShardSpec | None, today: ShardSpec, listing: Listing, made: MadeOutput
    ) -> InputState:
        """For a shard that has an output."""
        is_kept = today.id in self._kept
        if listing is Listing.FEWER:
            return InputState.FEWER
        if stored and self._run.by_rows and stored.head not in (None, today.head):
            return InputState.LONGER
        stamp = self._new_files_stamp(made.part) if made.part else None
        if listing in (Listing.SAME, Listing.RESIGNED) and stamp is None:
            return InputState.KEPT if is_kept else InputState.SAME
        if made.input_hash is None:  # it is judged by what is recorded
            if stored is None or listing is Listing.TOUCHED:
                return InputState.KEPT if is_kept else InputState.SAME
            return InputState.CHANGED
        if stored and not is_kept and self._differs_unread(stored, today):
            return InputState.CHANGED
        if stamp:
            self.files_stamps[today.id] = stamp
        now = self.input_hash(today)
        if now == made.input_hash:
            return InputState.SAME
        if is_kept and now and now == self.kept_hash(today.id):
            return InputState.KEPT
        self.named_files_changed |= listing is Listing.SAME
        return InputState.CHANGED

    def kept_hash(self, shard_id: str) -> str | None:
        return self._published.kept_hashes.get(shard_id) if self._published else None

    def _differs_unread(self, stored: ShardSpec, today: ShardSpec) -> bool:
        """A table of another size may still have the same rows. A URL's size may be unknown."""
        if self._run.by_rows:
            return False
        if identity_of(stored) != identity_of(today):
            return True
        pairs = zip(stored.inputs, today.inputs, strict=True)
        return any(old.size != new.size and old.version and new.version for old, new in pairs)

    def _new_files_stamp(self, part: Receipt) -> str | None:
        """The stamp of the local files that a part's rows name, if it is not a known one."""
        if "files_stamp" not in part:
            return None
        from shardfleet.inputs.rows.hashes import files_stamp  # pyarrow is slow to import

        record = RowRecords(self._records).read(part.get("rows"))
        stamp = files_stamp(record.named_files if record else (), self._sources.layout.root)
        if stamp == part["files_stamp"]:
            return None
        if record and self._published and self._published.files_stamps.get(part["id"]) == stamp:
            self.files_stamps[part["id"]] = stamp
            return None
        return stamp

    def input_hash(self, shard: ShardSpec) -> str | None:
        """It reads the shard's inputs. None if they cannot be read."""
        if self._last_read is None or self._last_read[0] is not shard:
            self._last_read = (shard, None)
            with suppress(*_UNREADABLE):
                self._last_read = (shard, self._read(shard))
        return self._last_read[1]

    def _read(self, shard: ShardSpec) -> str:
        if not self._run.by_rows:
            return read_input_hash(shard, self._sources)
        from shardfleet.inputs.rows.hashes import read_hashes

        hashes = read_hashes(self._run, self._reader, shard)
        self.row_hashes[shard.id] = hashes.rows
        return hashes.input_hash()

    @cached_property
    def _reader(self) -> "RowReader":
        from shardfleet.inputs.rows.reader import RowReader

        return RowReader(self._sources, self._run)

    def close(self) -> None:
        if "_reader" in vars(self):
            self._reader.close()

    # A URL's name in the run leaves out its query, so a change to that has to be noticed apart.

    @cached_property
    def _queries(self) -> dict[str, str]:
        has_urls = any(map(locations.is_web, self._run.input_patterns))
        urls = self._sources.layout.urls if has_urls else {}
        return {name: locations.query_hash(url) for name, url in urls.items()}

    def _has_other_query(self, shard: ShardSpec) -> bool:
        published = self._published
        if published is None or not (self._queries or published.queries):
            return False
        return not all(published.has_query(one.path, self._queries.get(one.path, "")) for one in shard.inputs)

    def queries_to_record(self, shards: Iterable[ShardSpec]) -> dict[str, str]:
        if not self._queries:
            return {}
        queries = {one.path: self._queries.get(one.path, "") for shard in shards for one in shard.inputs}
        [(usual, _)] = Counter(queries.values()).most_common(1)
        return {"": usual} | {name: query for name, query in sorted(queries.items()) if query != usual}
