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
    """An earlier stage's output is taken to be in this one's bucket, where the credentials for inputs are no use."""
    return Readers(run.fetch, locations.origin_of(run.output_location) if run.after else "", commits)


def local_name(location: str) -> str:
    """Libraries choose a decoder by the suffix, so a copy ends as the original does."""
    name = locations.split(location)[1]
    name = posixpath.basename(unquote(name)) if locations.is_web(location) else name
    return re.sub(r"[^\w.-]", "_", name)[-60:].lstrip(".") or "file"


class Sources(Reader):
    def __init__(self, layout: InputLayout, readers: Readers) -> None:
        self.layout, self.readers = layout, readers
        self.location = " and ".join(map(locations.shown, layout.roots))
        self.remote = layout.is_remote

    def _find(self, name: str) -> tuple[Reader, str]:
        return self.readers.find(self.layout.location(name))

    def list(
        self, folder: str = "", enter: Callable[[str], bool] | None = None, dangling: OnName | None = None
    ) -> Iterator[Entry]:
        reader, top = self.readers.find(self.layout.root)
        skip = len(top) + bool(top)
        found = reader.list(
            posixpath.join(top, folder).rstrip("/"),
            enter and (lambda name: enter(name[skip:])),
            dangling and (lambda name: dangling(name[skip:])),
        )
        return (Entry(name[skip:], size, version) for name, size, version in found)

    def stat(self, name: str) -> Entry | None:
        reader, there = self._find(name)
        return (found := reader.stat(there)) and found._replace(name=name)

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
