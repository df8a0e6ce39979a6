"""The file that a row names, as a local path."""

import itertools
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from shardfleet.inputs.web import FetchError, Web, local_name
from shardfleet.model import locations
from shardfleet.model.errors import NeedsUserError, StoreError
from shardfleet.model.rows import fill_from
from shardfleet.model.run import Run
from shardfleet.model.units import show_size
from shardfleet.storage import open_store


class NamedFiles:
    def __init__(self, root: str, run: Run, folder: Path) -> None:
        self._root, self._template, self._most = root, run.table.file, run.fetch.max_size
        self._folder, self._numbers, self._web = folder, itertools.count(), Web(run.fetch)

    def close(self) -> None:
        self._web.close()

    def fetch(self, row: Mapping[str, Any], table: str) -> tuple[Path, bool]:
        """And whether it is a copy, for `discard`. Raises FetchError."""
        location = self._location(row, table)
        if location.startswith("/"):
            if not os.path.isfile(location) or not os.access(location, os.R_OK):
                raise FetchError("missing", f"The file {location} is missing, or may not be read.")
            return Path(location), False
        (folder := self._folder / str(next(self._numbers))).mkdir()
        try:
            if locations.is_remote(location):
                self._from_bucket(location, target := folder / local_name(location))
            else:
                self._web.download(location, target := folder / local_name(unquote(urlsplit(location).path)))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return target, True

    @staticmethod
    def discard(copy: Path) -> None:
        shutil.rmtree(copy.parent, ignore_errors=True)

    def _location(self, row: Mapping[str, Any], table: str) -> str:
        if self._template is None:
            return str(row["file"])
        try:
            named = fill_from(self._template, row).strip()
            urlsplit(named)
        except ValueError as error:
            raise FetchError("refused", f"It names no file: {error}.") from None
        if re.match(r"\w+://", named):
            return named
        if "\0" in named or (named.startswith("/") and locations.is_remote(self._root)):
            raise FetchError("refused", f"{named!r:.200} is no path beside the table.")
        return locations.resolve(named, locations.split(locations.resolve(table, self._root))[0])

    def _from_bucket(self, location: str, target: Path) -> None:
        bucket, _, name = location.removeprefix(locations.S3).partition("/")
        try:
            store = open_store(locations.S3 + bucket)
            if self._template and (entry := store.stat(name)) and entry.size > self._most:
                raise FetchError(
                    "refused", f"{location} is over `max_size` in [fetch] ({show_size(self._most)})."
                )
            store.download(name, target)
        except FileNotFoundError:
            raise FetchError("missing", f"The file {location} is missing.") from None
        except StoreError as error:
            raise FetchError(
                "missing" if isinstance(error, NeedsUserError) else "unreachable", error.cause
            ) from None
