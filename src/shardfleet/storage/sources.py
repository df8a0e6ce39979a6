"""A run's inputs as one Reader, by the names that its shards hold, wherever they lie."""

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from shardfleet.spec.run import Run
from shardfleet.storage.base import Entry, OnName, Reader
from shardfleet.storage.commits import Commits
from shardfleet.storage.layout import InputLayout
from shardfleet.storage.readers import Readers
from shardfleet.text import locations


def readers_for(run: Run, commits: Commits | None = None) -> Readers:
    """Return a run's readers. A run that follows another reads its own bucket with the output's credentials."""
    follows = run.after or run.source_location
    own_bucket = locations.origin_of(run.output_location) if follows else ""
    return Readers(run.fetch, own_bucket, commits)


def local_name(location: str) -> str:
    """Name a local copy. It ends as the original does, since libraries choose a decoder by the suffix."""
    _, name = locations.split(location)
    if locations.is_web(location):
        name = posixpath.basename(unquote(name))
    return re.sub(r"[^\w.-]", "_", name)[-60:].lstrip(".") or "file"


class Sources(Reader):
    def __init__(self, layout: InputLayout, readers: Readers) -> None:
        self.layout = layout
        self.readers = readers
        self.location = " and ".join(map(locations.shown, layout.roots))
        self.remote = layout.is_remote

    def _find(self, name: str) -> tuple[Reader, str]:
        return self.readers.find(self.layout.location(name))

    def list(
        self, folder: str = "", enter: Callable[[str], bool] | None = None, dangling: OnName | None = None
    ) -> Iterator[Entry]:
        reader, top = self.readers.find(self.layout.root)
        skip = len(f"{top}/") if top else 0  # the reader's names begin with the root, and ours do not
        found = reader.list(
            posixpath.join(top, folder).rstrip("/"),
            (lambda name: enter(name[skip:])) if enter else None,
            (lambda name: dangling(name[skip:])) if dangling else None,
        )
        return (Entry(name[skip:], size, version) for name, size, version in found)

    def stat(self, name: str) -> Entry | None:
        reader, there = self._find(name)
        found = reader.stat(there)
        return None if found is None else found._replace(name=name)

    def open(self, name: str, start: int = 0) -> AbstractContextManager[IO[bytes]]:
        reader, there = self._find(name)
        return reader.open(there, start)

    def open_ranges(self, name: str) -> AbstractContextManager[IO[bytes]]:
        reader, there = self._find(name)
        return reader.open_ranges(there)

    def download(self, name: str, target: Path, span: tuple[int, int] | None = None) -> Entry:
        reader, there = self._find(name)
        return reader.download(there, target, span)._replace(name=name)


def folder_at(location: str, readers: Readers) -> Sources:
    return Sources(InputLayout(location), readers)
