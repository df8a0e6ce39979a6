"""A shard's inputs as local files, in the versions that were published."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardfleet.host.machine import disk_free, make_scratch
from shardfleet.host.stamps import hash_of_file
from shardfleet.inputs.content import input_hash
from shardfleet.inputs.discovery import published_commits, sources_of
from shardfleet.inputs.versions import Versions, is_unchanged
from shardfleet.spec.errors import DeadUrlError, NeedsUserError, StoreError
from shardfleet.spec.published import PublishedInputs
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec, Source
from shardfleet.storage.base import Entry
from shardfleet.storage.parallel import ordered_map
from shardfleet.storage.sources import local_name
from shardfleet.text import locations
from shardfleet.text.locations import shown
from shardfleet.text.units import show_size

_THREADS = 8
Seen = tuple[Source, Entry | None]  # as it was when it was fetched, if it was looked at


class InputError(StoreError):
    """One input cannot be had. Unless it is `certain` to be its own fault, that may be an outage."""

    def __init__(
        self,
        location: str,
        cause: str,
        fix: str = "",
        *,
        missing: bool = False,
        certain: bool = False,
        changed: bool = False,
    ) -> None:
        super().__init__(cause, fix)
        self.location, self.missing, self.certain = location, missing, certain
        self.changed = changed


class NoRoomError(StoreError):
    pass


class FetchedFiles(NamedTuple):
    paths: list[str]
    seen: Sequence[Seen]
    hash: str | None = None


def _missing(location: str) -> InputError:
    if locations.is_web(location):
        return InputError(
            location, f"The input {shown(location)} answers 404.", "Correct its URL.", certain=True
        )
    return InputError(
        location, f"The input {shown(location)} is missing.", "Restore it, or publish again.", missing=True
    )


def _unreadable(location: str, error: StoreError) -> InputError:
    return InputError(location, error.cause, error.fix, certain=isinstance(error, DeadUrlError))


def _changed(location: str) -> InputError:
    return InputError(
        location,
        f"The input {shown(location)} has changed since it was published.",
        "Once it has stopped changing, `shardfleet run` or `publish` takes it as it then is.",
        certain=True,
        changed=True,
    )


class InputFiles:
    def __init__(self, run: Run, published: Callable[[], PublishedInputs | None] = lambda: None) -> None:
        self.sources = sources_of(run, published_commits(published))
        self.location = self.sources.layout.location
        self._in_place = run.by_rows  # whose handler process reads only what it needs
        self.copied = (self.sources.remote or run.split is not None) and not self._in_place
        self._is_a_steps = run.source_location is not None
        self._parallel = run.fetch.parallel
        self._versions = Versions(self.sources, published)

    def allows(self, shard: ShardSpec) -> bool:
        return all(self.sources.layout.allows(source.path) for source in shard.inputs)

    def will_be_relisted(self, error: InputError) -> bool:
        """Whether the step before has replaced its part. That is no fault: the shard is about to be listed anew."""
        return self._is_a_steps and (error.missing or error.changed)

    def needs_copy(self, shard: ShardSpec) -> bool:
        if not self.sources.layout.is_open:
            return self.copied and bool(shard.inputs)
        return any(locations.is_remote(self.location(source.path)) for source in shard.inputs)

    def require(self, location: str) -> Entry:
        """Raises InputError unless the file can be reached. It reads none of it."""
        reader, name = self.sources.readers.find(location)
        if not reader.remote and not os.access(location, os.R_OK):
            if not os.path.exists(location):
                raise _missing(location)
            raise InputError(location, f"The input {location} may not be read.", "Let this user read it.")
        try:
            found = reader.stat(name)
        except StoreError as error:
            if isinstance(error, NeedsUserError) or locations.is_foreign(location):
                raise _unreadable(location, error) from None
            raise
        if found is None:
            raise _missing(location)
        return found

    def fetch(self, shard: ShardSpec, folder: Path | None) -> FetchedFiles:
        """The inputs themselves, or copies in `folder`."""
        found: list[Entry | None]
        if folder is None:
            paths = [self.location(source.path) for source in shard.inputs]
            looked_at = 1 if self._in_place and self.sources.remote else len(paths)
            found = [self.require(path) if at < looked_at else None for at, path in enumerate(paths)]
        else:
            make_scratch(folder)
            if (free := disk_free(folder)) is not None and free < shard.size:
                raise NoRoomError(
                    f"The scratch disk is too full for an input of {show_size(shard.size)}.",
                    f"Free space in {folder.parent}, or set SHARDFLEET_SCRATCH.",
                )
            threads = min(self._parallel, len(shard.inputs))
            copies = list(ordered_map(lambda source: self._copy(source, folder), shard.inputs, threads))
            paths, found = [path for path, _ in copies], [entry for _, entry in copies]
        seen = list(zip(shard.inputs, found, strict=True))
        for source, entry in seen:
            if entry and not self._is_published(shard, source, entry):
                raise _changed(self.location(source.path))
        return FetchedFiles(paths, seen)

    def hashed(self, shard: ShardSpec, fetched: FetchedFiles) -> FetchedFiles:
        """Add the hash of what a shard handler is about to read."""
        if self._in_place:
            return fetched
        try:
            contents = [hash_of_file(path) for path in fetched.paths]
        except OSError as error:
            location = str(error.filename)
            if isinstance(error, FileNotFoundError):
                raise _missing(location) from None
            raise InputError(location, f"Cannot read an input of {shard.id}: {error.strerror}.") from None
        return fetched._replace(hash=input_hash(shard, contents))

    def change_in(self, shard: ShardSpec, seen: Sequence[Seen]) -> InputError | None:
        """Since it was fetched. An input that has gone was still the right one."""
        if self._is_a_steps and self._in_place:  # the hashes of the rows that were read will tell
            return None
        threads = min(_THREADS, len(seen)) if self.sources.remote else 1
        has_changed = ordered_map(lambda one: self._has_changed(shard, *one), seen, threads)
        for (source, _), changed in zip(seen, has_changed, strict=True):
            if changed:
                return _changed(self.location(source.path))
        return None

    def _has_changed(self, shard: ShardSpec, source: Source, before: Entry | None) -> bool:
        location = self.location(source.path)
        if locations.is_foreign(location) and not (self._in_place and source.version):
            return False  # a copy cannot change, and such a server may count each request against us
        with suppress(StoreError if locations.is_remote(location) and before else NeedsUserError):
            now = self.sources.stat(source.path)
            if now and before:
                return not is_unchanged(before, now)
            if now:
                return not self._is_published(shard, source, now)
        return False

    def _is_published(self, shard: ShardSpec, source: Source, found: Entry) -> bool:
        is_cut = self._in_place and not shard.fields.keys().isdisjoint({"span", "windows"})
        shared = source.start is not None or is_cut
        return not source.version or self._versions.is_published(source, found, shared=shared)

    def _copy(self, source: Source, folder: Path) -> tuple[str, Entry]:
        location = self.location(source.path)
        if locations.is_foreign(source.path):
            target = folder / f"{hash(location):x}" / local_name(location)
        else:  # it keeps its relative path, so that handlers see the same names wherever the inputs lie
            target = folder.joinpath(
                *(part for part in source.path.split("/") if part not in ("", ".", ".."))
            )
        make_scratch(target.parent)
        span = None if source.start is None else (source.start, source.size)
        try:
            return str(target), self.sources.download(source.path, target, span)
        except FileNotFoundError:
            raise (_changed if span and self.sources.stat(source.path) else _missing)(location) from None
        except StoreError as error:
            raise _unreadable(location, error) from None
