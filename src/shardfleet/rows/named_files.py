"""The file that a row names, as a local path."""

import itertools
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardfleet.inputs.rows.named_file import FetchError, location_named_by
from shardfleet.spec.errors import DeadUrlError, NeedsUserError, StoreError, UsageError
from shardfleet.spec.run import Run
from shardfleet.storage.sources import Sources, local_name
from shardfleet.text import locations
from shardfleet.text.units import show_size
from shardfleet.usercode.watcher import note_inputs


class NamedFiles:
    def __init__(self, sources: Sources, run: Run, folder: Path) -> None:
        self._sources = sources
        self._template = run.table.file
        self._max_size = run.fetch.max_size
        self._folder = folder
        self._numbers = itertools.count()

    def fetch(self, row: Mapping[str, Any], table: str) -> tuple[Path, bool]:
        """Return the local path of a row's file, and whether it is a copy to `discard`. Raises FetchError."""
        location = self._location(row, table)
        if location.startswith("/"):
            if not os.path.isfile(location) or not os.access(location, os.R_OK):
                raise FetchError("missing", f"The file {location} is missing, or may not be read.")
            note_inputs([location])
            return Path(location), False
        folder = self._folder / str(next(self._numbers))
        folder.mkdir()
        try:
            target = folder / local_name(location)
            self._download(location, target)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return target, True

    @staticmethod
    def discard(copy: Path) -> None:
        shutil.rmtree(copy.parent, ignore_errors=True)

    def _location(self, row: Mapping[str, Any], table: str) -> str:
        if self._template is None:
            file: str = row["file"]
            return file if file[0] == "/" or locations.is_s3(file) else self._sources.layout.location(file)
        return location_named_by(row, self._template, self._sources.layout.location(table))

    def _download(self, location: str, target: Path) -> None:
        try:
            reader, name = self._sources.readers.find(location)
            if self._template and locations.is_s3(location):  # other readers apply the limit themselves
                entry = reader.stat(name)
                if entry and entry.size > self._max_size:
                    raise DeadUrlError(
                        f"{location} is over `max_size` in [fetch] ({show_size(self._max_size)})."
                    )

            reader.download(name, target)
        except FileNotFoundError as error:
            if locations.is_web(location):
                raise FetchError("refused", str(error.strerror)) from None
            raise FetchError("missing", f"The file {locations.shown(location)} is missing.") from None
        except (DeadUrlError, UsageError) as error:
            raise FetchError("refused", " ".join(str(error).splitlines())) from None
        except StoreError as error:
            raise FetchError(
                "missing" if isinstance(error, NeedsUserError) else "unreachable", error.cause
            ) from None
