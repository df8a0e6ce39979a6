"""A shard as the producer describes it, and the name of its output."""

import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

SUCCESS = "_SUCCESS"
PRIVATE = "_shardfleet"
RESERVED_NAMES = frozenset({SUCCESS, PRIVATE})

MAX_SHARDS = 10_000_000
MAX_FILES_PER_SHARD = 10_000
MAX_FIELDS = 1_000
MAX_FIELDS_BYTES = 256 * 1024
MAX_ID_BYTES = 900


class Source(NamedTuple):
    """One input file, or one piece of it."""

    path: str  # below the run's input root; a manifest may also give an absolute path or an s3:// URL
    size: int  # of the piece, when `start` is set
    version: str  # differs once the content may have changed
    start: int | None = None


class Naming(NamedTuple):
    """How a run names its outputs."""

    suffix: str | None = None
    folder: str = ""

    @classmethod
    def of(cls, recipe: Mapping[str, Any]) -> "Naming":
        if "each" in recipe:
            return cls(recipe.get("suffix") or ".parquet", recipe.get("data_dir", "data"))
        return cls(recipe.get("suffix"), recipe.get("data_dir", ""))


class Job(NamedTuple):
    id: str
    inputs: tuple[Source, ...]
    fields: Mapping[str, Any]
    generation: int = 0  # raised whenever earlier work on the shard stops being wanted

    @property
    def size(self) -> int:
        return sum(source.size for source in self.inputs)

    def output_name(self, naming: Naming) -> str:
        suffix, folder = naming
        if suffix is None and self.inputs:
            suffix = posixpath.splitext(self.inputs[0].path)[1] or None
        name = self.id if suffix is None else posixpath.splitext(self.id)[0] + suffix
        return f"{folder}/{name}" if folder else name


def name_problem(name: str) -> str | None:
    """Why `name` cannot be a shard's id or the name of its output, if it cannot."""
    try:
        encoded = name.encode()
    except UnicodeEncodeError:
        return "is not valid UTF-8"
    parts = name.split("/")
    if not name:
        return "is empty"
    if name[0] == "/" or ".." in parts:
        return "leaves the output folder"
    if "" in parts or "." in parts:
        return "has an empty or `.` part"
    if not RESERVED_NAMES.isdisjoint(parts):
        return f"uses a reserved name ({SUCCESS} or {PRIVATE})"
    if "\0" in name:
        return "holds a NUL character"
    if len(encoded) > 255 and (len(encoded) > MAX_ID_BYTES or max(map(len, encoded.split(b"/"))) > 255):
        return f"is too long (the limits are {MAX_ID_BYTES} bytes, and 255 between slashes)"
    return None
