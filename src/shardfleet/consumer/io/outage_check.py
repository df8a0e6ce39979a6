"""An input that cannot be had: its own fault, or an outage? It is its own only if another input can be had now."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache

from shardfleet.consumer.io.input_files import InputError, InputFiles
from shardfleet.spec.errors import DeadUrlError, StoreError
from shardfleet.spec.iterables import spread
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.text import locations

_MOST_SILENCES = 3  # of one host


class OutageCheck:
    def __init__(
        self, inputs: InputFiles, shards: Callable[[], Iterable[ShardSpec]], version: Callable[[], object]
    ):
        self._inputs = inputs
        self._shards = shards
        self._version = version  # of the shard list
        self._below = lru_cache(maxsize=64)(self._sample_below)
        self._smallest = lru_cache(maxsize=1)(lambda _: min((shard.size for shard in shards()), default=0))

    def _sample_below(self, folder: str, _version: object) -> list[str]:
        paths = (self._inputs.location(source.path) for shard in self._shards() for source in shard.inputs)
        return spread(path for path in paths if path.startswith(folder))

    def smallest_shard(self) -> int:
        return self._smallest(self._version())

    def _any_answers(self, others: list[str]) -> bool:
        silences = Counter[str]()  # each costs every retry and timeout
        for other in others:
            origin = locations.origin_of(other)
            if silences[origin] >= _MOST_SILENCES:
                continue
            try:
                self._inputs.require(other)
            except InputError as error:
                if locations.is_foreign(other) and not (error.certain or error.missing):
                    silences[origin] += 1
            else:
                return True
        return False

    def rule_out_outage(self, error: InputError) -> None:
        """Raises StoreError unless some other input can be reached."""
        if error.certain:
            return
        # A disk may be mounted anywhere, so a missing file is compared with those that would go with it.
        folder = _nearest_folder(error.location) if error.missing else ""
        if folder and _has_the_like_of(folder, error.location):  # spares reading a long list of shards
            return
        for scope in (f"{folder}/" if folder else "", ""):
            others = [path for path in self._below(scope, self._version()) if path != error.location]
            if self._any_answers(others):
                return
            if others and error.missing:
                raise _gone_together(folder or self._inputs.sources.location)
            if others:
                raise StoreError(error.cause, error.fix)
        # It is the run's only input.
        if locations.is_remote(error.location):
            reader, name = self._inputs.sources.readers.find(error.location)
            with suppress(DeadUrlError):
                if locations.is_foreign(error.location):
                    reader.stat(name)
                else:
                    next(reader.list(name.rpartition("/")[0]), None)
        elif error.missing and not (
            os.path.isdir(self._inputs.sources.layout.root or folder) and os.listdir(folder)
        ):
            raise _gone_together(folder)


def _nearest_folder(location: str) -> str:
    """The deepest folder above a local file that exists."""
    if locations.is_remote(location):
        return ""
    folder = os.path.dirname(location)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder


def _has_the_like_of(folder: str, path: str) -> bool:
    """Whether `folder` is the file's own, and holds another with its suffix."""
    suffix = os.path.splitext(path)[1]
    if not suffix or folder != os.path.dirname(path):
        return False
    with suppress(OSError), os.scandir(folder) as entries:
        return any(entry.name.endswith(suffix) and entry.is_file() for entry in entries)
    return False


def _gone_together(folder: str) -> StoreError:
    return StoreError(
        f"The inputs in {folder} have gone missing together.",
        "Mount its disk. If they were deleted, publish again to drop their shards.",
    )
