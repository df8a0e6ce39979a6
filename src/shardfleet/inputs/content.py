"""What a shard handler's output is made from, as one hash: the inputs' names and bytes, and the manifest's row."""

import json
from collections.abc import Iterable

import xxhash

from shardfleet.host.stamps import hash_of_stream
from shardfleet.spec.shard_spec import ShardSpec, Source
from shardfleet.storage.base import Reader
from shardfleet.storage.parallel import ordered_map
from shardfleet.text import locations


def identity_of(shard: ShardSpec) -> str:
    """All but the inputs' content. A URL's signature is no part of it."""
    paths = [source.path for source in shard.inputs]
    if not shard.fields:  # only a manifest's row holds a whole URL
        return ascii(paths)
    return ascii(
        [*map(locations.unsigned, paths), locations.unsigned(json.dumps(shard.fields, sort_keys=True))]
    )


def input_hash(shard: ShardSpec, contents: Iterable[bytes]) -> str:
    """`contents` has the hash of each input."""
    return xxhash.xxh3_128_hexdigest(identity_of(shard).encode() + b"".join(contents))


def read_input_hash(shard: ShardSpec, sources: Reader) -> str:
    def content_of(source: Source) -> bytes:
        with sources.open(source.path, source.start or 0) as stream:
            return hash_of_stream(stream, None if source.start is None else source.size)

    return input_hash(shard, ordered_map(content_of, shard.inputs, 8 if sources.remote else 1))
