"""A step's outputs as the next step sees them. Each is a part: one file, or the files of a folder."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from shardfleet.host.stamps import portable
from shardfleet.output.records import Records
from shardfleet.spec.shard_spec import AWAITED, RESERVED_NAMES, Naming, ShardSpec, Source


class Part(NamedTuple):
    name: str  # in the step's output
    files: tuple[Source, ...]  # for one that is not committed yet, a stand-in with the version AWAITED
    among: int  # about how many parts the step has

    @property
    def is_awaited(self) -> bool:
        return self.files[0].version == AWAITED


def parts_of(records: Records) -> list[Part]:
    """One for each of the step's shards, in the order of their names."""
    naming = records.require_run().naming
    return parts_among(records, records.shards(), naming, records.outputs())


def parts_among(
    records: Records, shards: Iterable[ShardSpec], naming: Naming, committed: Container[str]
) -> list[Part]:
    """For a list of shards that need not be stored yet. Only the `committed` outputs count."""
    among = {shard.output_name(naming): _stated_among(shard) for shard in shards}
    files = _files_by_output(records, naming, among)
    parts = []
    for name in sorted(among):
        found = files.get(name) if name in committed else None
        parts.append(Part(name, tuple(found or [Source(name, 0, AWAITED)]), among[name] or len(among)))
    return parts


def _stated_among(shard: ShardSpec) -> int | None:
    """A shard of rows says so itself, since its list grows while parts are cut. A manifest's row may say anything."""
    among = shard.fields.get("among")
    return among if type(among) is int and among > 0 else None


def _files_by_output(records: Records, naming: Naming, names: Container[str]) -> dict[str, list[Source]]:
    files = defaultdict(list)
    for entry in records.store.list(enter=lambda folder: folder not in RESERVED_NAMES):
        owners = _folders_above(entry.name) if naming.of_folders else [entry.name]
        for name in filter(names.__contains__, owners):
            # A commit links the file and then unlinks its draft, so its change time says nothing.
            files[name].append(Source(entry.name, entry.size, portable(entry.version)))
    return files


def _folders_above(name: str) -> Iterator[str]:
    return map(str, PurePosixPath(name).parents)


def reads_just(shards: Iterable[ShardSpec], parts: Iterable[Part]) -> bool:
    """Whether the shards read these parts as they are now, and no other."""
    read = {(source.path, source.version) for shard in shards for source in shard.inputs}
    return read == {(source.path, source.version) for part in parts for source in part.files}
