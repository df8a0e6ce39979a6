"""A shard's inputs as local files."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shardfleet.host.machine import disk_free, make_scratch
from shardfleet.inputs.discovery import input_root
from shardfleet.model import locations
from shardfleet.model.errors import StoreError
from shardfleet.model.job import Job, Source
from shardfleet.model.run import Run
from shardfleet.model.units import show_size
from shardfleet.storage import open_store
from shardfleet.storage.base import Store


class InputFiles:
    def __init__(self, run: Run) -> None:
        self.root = input_root(run)
        self.copied = locations.is_remote(self.root) or run.split is not None
        self._anywhere = run.manifest is not None
        self._stores: dict[str, Store] = {}
        self._lock = threading.Lock()

    def allows(self, job: Job) -> bool:
        """Only a manifest may name inputs outside the input root."""
        return self._anywhere or not any(
            source.path.startswith(("/", locations.S3)) or ".." in source.path.split("/")
            for source in job.inputs
        )

    def _location(self, source: Source) -> str:
        return locations.resolve(source.path, self.root) if self._anywhere else f"{self.root}/{source.path}"

    def needs_copy(self, job: Job) -> bool:
        if not self._anywhere and not self.copied:
            return False
        return any(
            source.start is not None or locations.is_remote(self._location(source)) for source in job.inputs
        )

    def check_root(self) -> None:
        if not locations.is_remote(self.root) and not os.path.isdir(self.root):
            raise StoreError(f"The input folder {self.root} is not there.", "Mount it, or correct `input`.")

    def fetch(self, job: Job, folder: Path | None) -> list[str]:
        """Local paths: the inputs themselves, or copies in `folder`. FileNotFoundError if one has gone."""
        if folder is None:
            return [self._location(source) for source in job.inputs]
        self.check_root()
        make_scratch(folder)
        if (free := disk_free(folder)) is not None and free < job.size:
            raise StoreError(
                f"The scratch disk is too full for an input of {show_size(job.size)}.",
                f"Free space in {folder.parent}, or set SHARDFLEET_SCRATCH.",
            )
        if len(job.inputs) == 1:
            return [self._copy(job.inputs[0], folder)]
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(self._copy, job.inputs, [folder] * len(job.inputs)))

    def _copy(self, source: Source, folder: Path) -> str:
        location = self._location(source)
        if locations.is_remote(location):
            bucket, _, name = location.removeprefix(locations.S3).partition("/")
            place = locations.S3 + bucket
        else:
            place, name = locations.split(location)
        with self._lock:
            store = self._stores.get(place) or self._stores.setdefault(place, open_store(place))
        # The copy keeps its relative path, so that handlers see the same names for a bucket as for a folder.
        target = folder.joinpath(*(part for part in source.path.split("/") if part not in ("", ".", "..")))
        make_scratch(target.parent)
        try:
            store.download(name, target, None if source.start is None else (source.start, source.size))
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "The input is missing", location) from None
        return str(target)
