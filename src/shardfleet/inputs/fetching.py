"""A shard's inputs as local files, in the versions that were published."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from shardfleet.host.machine import disk_free, make_scratch
from shardfleet.inputs.discovery import input_root
from shardfleet.inputs.versions import Versions
from shardfleet.inputs.web import FetchError, Web, local_name
from shardfleet.model import locations
from shardfleet.model.errors import NeedsUserError, StoreError
from shardfleet.model.job import Job, Source
from shardfleet.model.published import PublishedInputs
from shardfleet.model.run import Run
from shardfleet.model.units import show_size
from shardfleet.storage import open_store
from shardfleet.storage.base import Entry, Store
from shardfleet.storage.disk import DiskStore
from shardfleet.storage.parallel import ordered_map

_THREADS = 8


class InputError(StoreError):
    """One input cannot be had. Unless it is `certain` to be its own fault, that may be an outage."""

    def __init__(
        self, location: str, cause: str, fix: str = "", *, missing: bool = False, certain: bool = False
    ) -> None:
        super().__init__(cause, fix)
        self.location, self.missing, self.certain = location, missing, certain


class NoRoomError(StoreError):
    pass


class Held(NamedTuple):
    paths: list[str]
    seen: Sequence[Entry | None]  # None for one that was not looked at


def _missing(location: str) -> InputError:
    return InputError(
        location, f"The input {location} is missing.", "Restore it, or publish again.", missing=True
    )


def _changed(location: str) -> InputError:
    return InputError(
        location,
        f"The input {location} has changed since it was published.",
        "Once it has stopped changing, `shardfleet run` or `publish` takes it as it then is.",
        certain=True,
    )


class InputFiles:
    def __init__(
        self,
        run: Run,
        published: Callable[[], PublishedInputs | None] = lambda: None,
        root: str | None = None,
    ) -> None:
        self.root = root or input_root(run)
        self._in_place = run.by_rows  # whose handler process reads only what it needs
        self.copied = (locations.is_remote(self.root) or run.split is not None) and not self._in_place
        self._anywhere = run.manifest is not None
        self._stores: dict[str, Store] = {}
        self._disk, self._web = DiskStore(""), Web(run.fetch)
        self._lock = threading.Lock()
        self._versions = Versions(self.root, self.find, published)

    def allows(self, job: Job) -> bool:
        """Only a manifest may name inputs outside the input root."""
        return (
            self._anywhere
            or not job.inputs
            or not any(
                source.path.startswith(("/", locations.S3)) or ".." in source.path.split("/")
                for source in job.inputs
            )
        )

    def location(self, path: str) -> str:
        return locations.resolve(path, self.root) if self._anywhere else f"{self.root}/{path}"

    def find(self, path: str) -> tuple[Store, str]:
        return self.store_of(self.location(path))

    def store_of(self, location: str) -> tuple[Store, str]:
        """And the file's name there."""
        if not locations.is_remote(location):
            return self._disk, location[1:]
        bucket, _, name = location.removeprefix(locations.S3).partition("/")
        place = locations.S3 + bucket
        with self._lock:
            return self._stores.get(place) or self._stores.setdefault(place, open_store(place)), name

    def needs_copy(self, job: Job) -> bool:
        if not self._anywhere and not self.copied:
            return False
        return any(source.start is not None or self.location(source.path)[0] != "/" for source in job.inputs)

    def require(self, location: str) -> Entry:
        """Raises InputError unless the file can be reached. It reads none of it."""
        if locations.is_web(location):
            return self._from_web(location, None)
        store, name = self.store_of(location)
        if not store.remote and not os.access(location, os.R_OK):
            if not os.path.exists(location):
                raise _missing(location)
            raise InputError(location, f"The input {location} may not be read.", "Let this user read it.")
        try:
            found = store.stat(name)
        except NeedsUserError as error:
            raise InputError(location, error.cause, error.fix) from None
        if found is None:
            raise _missing(location)
        return found

    def fetch(self, job: Job, folder: Path | None) -> Held:
        """The inputs themselves, or copies in `folder`."""
        if folder is None:
            paths = [self.location(source.path) for source in job.inputs]
            looked_at = 1 if self._in_place and locations.is_remote(self.root) else len(paths)
            held = Held(
                paths, [self.require(path) if at < looked_at else None for at, path in enumerate(paths)]
            )
        else:
            make_scratch(folder)
            if (free := disk_free(folder)) is not None and free < job.size:
                raise NoRoomError(
                    f"The scratch disk is too full for an input of {show_size(job.size)}.",
                    f"Free space in {folder.parent}, or set SHARDFLEET_SCRATCH.",
                )
            threads = min(_THREADS, len(job.inputs))
            copies = list(ordered_map(lambda source: self._copy(source, folder), job.inputs, threads))
            held = Held([path for path, _ in copies], [found for _, found in copies])
        for source, found in zip(job.inputs, held.seen, strict=True):
            if found and not self._is_published(job, source, found):
                raise _changed(self.location(source.path))
        return held

    def change_in(self, job: Job, seen: Sequence[Entry | None]) -> InputError | None:
        """Since it was fetched. An input that has gone was still the right one."""

        def change(at: int) -> InputError | None:
            source, before = job.inputs[at], seen[at]
            if locations.is_web(location := self.location(source.path)):
                return None
            store, name = self.store_of(location)
            with suppress(StoreError if store.remote and before else NeedsUserError):  # a copy cannot change
                if (now := store.stat(name)) and not (
                    now[1:] == before[1:] if before else self._is_published(job, source, now)
                ):
                    return _changed(location)
            return None

        threads = min(_THREADS, len(seen)) if len(seen) > 1 and locations.is_remote(self.root) else 1
        return next(filter(None, ordered_map(change, range(len(seen)), threads)), None)

    def _is_published(self, job: Job, source: Source, found: Entry) -> bool:
        shared = source.start is not None or (self._in_place and "span" in job.fields)
        return not source.version or self._versions.is_published(source, found, shared=shared)

    def _from_web(self, url: str, target: Path | None) -> Entry:
        try:
            self._web.download(url, target)
        except FetchError as error:
            raise InputError(url, str(error), certain=error.kind == "refused") from None
        return Entry(locations.shown(url), 0, "")

    def _copy(self, source: Source, folder: Path) -> tuple[str, Entry]:
        location = self.location(source.path)
        if locations.is_web(location):
            target = make_scratch(folder / f"{hash(location):x}") / local_name(
                unquote(urlsplit(location).path)
            )
            return str(target), self._from_web(location, target)
        store, name = self.store_of(location)
        # The copy keeps its relative path, so that handlers see the same names for a bucket as for a folder.
        target = folder.joinpath(*(part for part in source.path.split("/") if part not in ("", ".", "..")))
        make_scratch(target.parent)
        try:
            return str(target), store.download(
                name, target, None if source.start is None else (source.start, source.size)
            )
        except FileNotFoundError:
            raise (_changed if source.start is not None and store.stat(name) else _missing)(
                location
            ) from None
        except StoreError as error:
            raise InputError(location, error.cause, error.fix) from None
