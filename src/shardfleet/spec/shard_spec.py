"""A shard as the producer describes it, and the name of its output."""

import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from shardfleet.text.locations import is_web, shown

FORMAT = 3  # of the files in an output, unless they have a version of their own
SUCCESS = "_SUCCESS"
PRIVATE = "_shardfleet"
RESERVED_NAMES = frozenset({SUCCESS, PRIVATE})

MAX_SHARDS = 10_000_000
MAX_FILES_PER_SHARD = 10_000
MAX_FILES_PER_FOLDER = 100_000
MAX_FIELDS = 1_000
MAX_FIELDS_BYTES = 256 * 1024
MAX_ID_BYTES = 900
AWAITED = "awaited"  # in place of the version of an input that a step has yet to make

# Stored runs are named by this list, so it can change only with the format.
_FILE_SUFFIXES = frozenset(
    """.3gp .7z .aac .aif .aiff .arrow .avi .avif .bam .bin .bmp .bz2 .cif .csv .dcm .doc .docx .epub .exr .fa .fasta
    .fastq .fits .flac .flv .gif .glb .gz .h5 .hdf5 .heic .htm .html .jp2 .jpeg .jpg .json .jsonl .jxl .log .m4a .m4v
    .mat .md .mid .midi .mkv .mov .mp3 .mp4 .mpeg .mpg .nc .ndjson .nii .npy .npz .obj .oga .ogg .opus .parquet .pcm
    .pdb .pdf .pkl .ply .png .ppt .pptx .pt .pth .py .raw .rst .rtf .safetensors .sph .srt .svg .tar .tex .tfrecord
    .tgz .tif .tiff .toml .tsv .txt .vtt .warc .wav .webm .webp .wma .wmv .xls .xlsx .xml .xz .yaml .yml .zip
    .zst""".split()  # noqa: SIM905
)


class Source(NamedTuple):
    """One input file, or one piece of it."""

    path: str  # below the run's input root; a manifest may also give an absolute path or a URL
    size: int  # of the piece, when `start` is set
    version: str  # differs once the content may have changed; empty, like the size, for a URL of which neither is known
    start: int | None = None

    @property
    def shown(self) -> str:
        return shown(self.path)

    @property
    def suffix(self) -> str:
        path = urlsplit(self.path).path if is_web(self.path) else self.path
        return posixpath.splitext(path)[1]


class Naming(NamedTuple):
    """How a run names its outputs."""

    suffix: str | None = None
    folder: str = ""
    free_ids: bool = False  # ids need not be file names, so a dot need not begin a suffix
    of_folders: bool = False  # each output is a folder

    @classmethod
    def of(cls, recipe: Mapping[str, Any], format: int = FORMAT) -> "Naming":
        if "each" in recipe:
            return cls(recipe.get("suffix") or ".parquet", recipe.get("data_dir", "data"))
        free_ids = format > 1 and recipe.get("shards_from") == "manifest"
        if recipe.get("writes") == "folder":
            return cls(recipe.get("suffix") or "", recipe.get("data_dir", ""), free_ids, of_folders=True)
        return cls(recipe.get("suffix"), recipe.get("data_dir", ""), free_ids)


class ShardSpec(NamedTuple):
    """A shard as it is listed and queued. A handler gets a `Shard`, which is built from this."""

    id: str
    inputs: tuple[Source, ...]
    fields: Mapping[str, Any]
    generation: int = 0  # raised whenever earlier work on the shard stops being wanted

    @property
    def size(self) -> int:
        return sum(source.size for source in self.inputs)

    @property
    def is_awaited(self) -> bool:
        """Whether it only holds a place in the list, until the step before has made its input."""
        return any(source.version == AWAITED for source in self.inputs)

    @property
    def head(self) -> int | None:
        """Of a shard of rows that a trial has cut short: how many rows it has."""
        head: int | None = self.fields.get("head")
        return head

    def cut_short(self, head: int | None) -> "ShardSpec":
        return self if head is None else self._replace(fields={**self.fields, "head": head})

    def output_name(self, naming: Naming) -> str:
        suffix = naming.suffix
        if suffix is None and self.inputs:
            suffix = self.inputs[0].suffix or None
        name = self.id
        if suffix is not None:
            stem, ending = posixpath.splitext(name)
            keeps_ending = naming.free_ids and not self._is_file_suffix(ending, suffix)
            name = (name if keeps_ending else stem) + suffix
        return f"{naming.folder}/{name}" if naming.folder else name

    def in_brief(self, recipe: Mapping[str, Any]) -> "ShardSpec":
        """The shard as a message holds it. A merge's inputs would not fit, so its consumer reads them from the list."""
        return self._replace(inputs=self.inputs[:1]) if recipe.get("files_per_shard") == "all" else self

    def _is_file_suffix(self, ending: str, new_suffix: str) -> bool:
        if ending == new_suffix or ending.lower() in _FILE_SUFFIXES:
            return True
        is_an_inputs = any(source.suffix.lower() == ending.lower() for source in self.inputs)
        return is_an_inputs and not ending[1:].isdigit()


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
