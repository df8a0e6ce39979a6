"""A shard's inputs as local files."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shardfleet.host.machine import disk_free, make_scratch
from shardfleet.inputs.discovery import input_root
from shardfleet.model import locations
from shardfleet.model.errors import NeedsUserError, StoreError
from shardfleet.model.job import Job, Source
from shardfleet.model.run import Run
from shardfleet.model.units import show_size
from shardfleet.storage import open_store
from shardfleet.storage.base import Store


class InputError(StoreError):
    """One input cannot be had. That may be its own fault, or an outage."""

    def __init__(self, location: str, cause: str, fix: str = "", *, missing: bool = False) -> None:
        super().__init__(cause, fix)
        self.location, self.missing = location, missing


class NoRoomError(StoreError):
    pass


def _missing(location: str) -> InputError:
    return InputError(
        location, f"The input {location} is missing.", "Restore it, or publish again.", missing=True
    )


class InputFiles:
    def __init__(self, run: Run) -> None:
        self.root = input_root(run)
        self._in_place = run.by_rows  # whose handler process reads only what it needs
        self.copied = (locations.is_remote(self.root) or run.split is not None) and not self._in_place
        self._anywhere = run.manifest is not None
        self._stores: dict[str, Store] = {}
        self._lock = threading.Lock()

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

    def location(self, source: Source) -> str:
        return locations.resolve(source.path, self.root) if self._anywhere else f"{self.root}/{source.path}"

    def needs_copy(self, job: Job) -> bool:
        if not self._anywhere and not self.copied:
            return False
        return any(
            source.start is not None or locations.is_remote(self.location(source)) for source in job.inputs
        )

    def require(self, location: str) -> None:
        """Raises InputError unless the file can be reached. It reads none of it."""
        if locations.is_remote(location):
            store, name = self.store_of(location)
            try:
                found = store.stat(name) is not None
            except NeedsUserError as error:
                raise InputError(location, error.cause, error.fix) from None
        elif not (found := os.access(location, os.R_OK)) and os.path.exists(location):
            raise InputError(location, f"The input {location} may not be read.", "Let this user read it.")
        if not found:
            raise _missing(location)

    def fetch(self, job: Job, folder: Path | None) -> list[str]:
        """Local paths: the inputs themselves, or copies in `folder`."""
        if folder is None:
            paths = [self.location(source) for source in job.inputs]
            for path in paths[:1] if self._in_place and locations.is_remote(self.root) else paths:
                self.require(path)
            return paths
        make_scratch(folder)
        if (free := disk_free(folder)) is not None and free < job.size:
            raise NoRoomError(
                f"The scratch disk is too full for an input of {show_size(job.size)}.",
                f"Free space in {folder.parent}, or set SHARDFLEET_SCRATCH.",
            )
        if len(job.inputs) == 1:
            return [self._copy(job.inputs[0], folder)]
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(self._copy, job.inputs, [folder] * len(job.inputs)))

    def store_of(self, location: str) -> tuple[Store, str]:
        """And the file's name there."""
        if locations.is_remote(location):
            bucket, _, name = location.removeprefix(locations.S3).partition("/")
            place = locations.S3 + bucket
        else:
            place, name = locations.split(location)
        with self._lock:
            return self._stores.get(place) or self._stores.setdefault(place, open_store(place)), name

    def _copy(self, source: Source, folder: Path) -> str:
        location = self.location(source)
        store, name = self.store_of(location)
        # The copy keeps its relative path, so that handlers see the same names for a bucket as for a folder.
        target = folder.joinpath(*(part for part in source.path.split("/") if part not in ("", ".", "..")))
        make_scratch(target.parent)
        try:
            store.download(name, target, None if source.start is None else (source.start, source.size))
        except FileNotFoundError:
            raise _missing(location) from None
        except StoreError as error:
            raise InputError(location, error.cause, error.fix) from None
        return str(target)
