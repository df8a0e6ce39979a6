"""From the parts of the step before to the shards of a shard handler."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence

from shardfleet.inputs.groups import grouped, numbered_id
from shardfleet.inputs.pieces import pieces
from shardfleet.output.parts import Part
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.storage.base import Entry, Reader


def shards_of_files(
    run: Run, parts: Sequence[Part], sources: Reader, known: Iterable[ShardSpec]
) -> Iterator[ShardSpec]:
    """One for each part, unless the step groups them or splits them."""
    files = [file for part in parts for file in part.files]
    if run.files_per_shard == "all":
        return iter([ShardSpec(numbered_id(0), tuple(files), {})])
    if run.files_per_shard:
        return grouped((Entry(*file[:3]) for file in files), run.files_per_shard, known)
    if run.split:
        return _split(parts, run.split, sources, list(known))
    return (ShardSpec(part.name, part.files, {}) for part in parts)


def _split(parts: Sequence[Part], size: int, sources: Reader, known: list[ShardSpec]) -> Iterator[ShardSpec]:
    ready = (Entry(*file[:3]) for part in parts if not part.is_awaited for file in part.files)
    yield from pieces(sources, ready, size, known)
    for part in parts:
        if part.is_awaited:
            stem, suffix = posixpath.splitext(part.name)
            yield ShardSpec(f"{stem}_{0:05}{suffix}", part.files, {})  # as its first piece will be named
