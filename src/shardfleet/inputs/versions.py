"""Is this file still the one that was published?

Its size and version usually say. But a host may hold its own copies, whose versions all differ, and hashing every
input would make publishing as slow as the run. So a publish hashes a few, and other versions are believed only on a
host where one of those has another version and the same content.
"""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache

from shardfleet.host.machine import host_name
from shardfleet.host.stamps import portable
from shardfleet.spec.errors import StoreError
from shardfleet.spec.published import InputSample, PublishedInputs
from shardfleet.spec.shard_spec import Source
from shardfleet.storage.base import Entry, Reader
from shardfleet.storage.parallel import ordered_map

MOST_SAMPLES = 32
_BLOCK = 256 * 1024
_WHOLE_BELOW = 4 * _BLOCK  # of a larger file, only the start, the middle and the end are hashed


def _digest(store: Reader, name: str, size: int) -> str:
    hasher = hashlib.sha256()
    blocks = [(0, size)] if size < _WHOLE_BELOW else [(at, _BLOCK) for at in (0, size // 2, size - _BLOCK)]
    with store.open_ranges(name) as file:
        for start, length in blocks:
            file.seek(start)
            hasher.update(file.read(length))
    return hasher.hexdigest()[:32]


def take_samples(
    sources: Iterable[Source], store: Reader, earlier: Iterable[InputSample]
) -> list[InputSample]:
    """Of those that can be read, and have not changed since they were listed."""
    known = {(sample.path, sample.version): sample for sample in earlier}

    def sample_of(source: Source) -> InputSample | None:
        if (source.path, source.version) in known:
            return known[source.path, source.version]
        with suppress(StoreError, FileNotFoundError):
            found = store.stat(source.path)
            if found is None or portable(found.version) != portable(source.version):
                return None
            digest = _digest(store, source.path, found.size)
            if store.stat(source.path) == found:
                return InputSample(source.path, found.size, source.version, digest)
        return None

    return [sample for sample in ordered_map(sample_of, sources, 8) if sample]


def is_unchanged(before: Entry, now: Entry) -> bool:
    """A new change time alone may be a new link or owner. If it is more, the next plan finds that by content."""
    return (before.size, portable(before.version)) == (now.size, portable(now.version))


class Versions:
    def __init__(self, store: Reader, published: Callable[[], PublishedInputs | None]) -> None:
        self._store, self._published = store, published
        self._digest = lru_cache(maxsize=2 * MOST_SAMPLES)(
            lambda path, found: _digest(store, path, found.size)
        )
        self._first_seen: dict[tuple[str, str], Entry] = {}
        self._holds_copies = False

    def is_published(self, source: Source, found: Entry, *, shared: bool) -> bool:
        """`shared` says that other shards read the same file, so all must get the same version of it."""
        if source.start is None and found.size != source.size:
            return False
        is_steady = True
        if shared:
            is_steady = is_unchanged(self._first_seen.setdefault((source.path, source.version), found), found)
        if portable(found.version) == portable(source.version):
            return True
        published = self._published()
        if published is None:  # format 1 has no samples
            return is_steady
        for sample in published.samples:
            if (sample.path, portable(sample.version)) == (source.path, portable(source.version)):
                if not self._matches(sample, found):
                    return False
                if sample.size < _WHOLE_BELOW:
                    return True
        self._holds_copies = self._holds_copies or any(
            self._is_copy(one, published) for one in published.samples
        )
        return is_steady and self._holds_copies

    def _matches(self, sample: InputSample, found: Entry) -> bool:
        with suppress(FileNotFoundError):
            return found.size == sample.size and self._digest(sample.path, found) == sample.digest
        return False

    def _is_copy(self, sample: InputSample, published: PublishedInputs) -> bool:
        is_same_place = published.root == self._store.location and (
            self._store.remote or published.host == host_name()
        )
        if is_same_place and sample.size >= _WHOLE_BELOW:  # more likely an edit between the hashed parts
            return False
        found = self._store.stat(sample.path)
        if found is None or portable(found.version) == portable(sample.version):
            return False
        return self._matches(sample, found)
