"""A run's code as it lies on this host: its modules, and the files that its params and commands name."""

import importlib
import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from shardfleet.host.stamps import hash_of_file, stamp_of
from shardfleet.spec.code import Code, FileState
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.text import locations
from shardfleet.usercode.modules import is_users_own, modules_along, with_imports
from shardfleet.usercode.reachable import reachable_code, words_in
from shardfleet.usercode.syntax import hash_of_source

if TYPE_CHECKING:
    from shardfleet.spec.run import Run

NOTEBOOK_FILE = "notebook_cell.py"  # part of the recipe
MOST_FILES_IN_A_FOLDER = 10_000  # a larger one is data

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/bin/", "/usr/bin/", "/usr/lib/", "/usr/local/bin/")
_NOT_CODE = re.compile(
    rf"(^|/)(\.[^./]|{PRIVATE}/|[^/]*(?<![a-z])(py)?caches?(?![a-z])[^/]*/)|\.(log|lock)$", re.I
)
_WEIGHTS = (".safetensors", ".onnx", ".gguf", ".ckpt", ".h5", ".bin", ".model", ".faiss")
_TABLES = (".parquet", ".arrow", ".feather")
_SCRIPT = re.compile(r"[\w./~-]+\.(?:py|sh|bash|r|R|js|mjs|pl|rb|jl|lua|awk|jq|sed|sql)\b")


class CodePlaces(NamedTuple):
    """The keys of a run that say where its code is. It is small, so that other processes can be sent it."""

    handler: str | None
    base_dir: str
    words: Sequence[str] = ()  # of its command and its sidecar
    texts: Sequence[str] = ()  # in its params
    data: Sequence[str] = ()  # the folders of its output and its inputs; the output's is first
    host: str = ""
    scratch: str = os.devnull


def places_of(run: "Run") -> CodePlaces:
    from shardfleet.host.machine import host_name  # psutil is slow to import

    words = [*(run.command or ()), *(run.sidecar.command if run.sidecar else ())]
    data = [locations.split_glob(location)[0] for _, location in run.data_locations[1:]]
    texts = list(_texts_in(run.params))
    return CodePlaces(run.handler, run.base_dir, words, texts, [run.outer_location, *data], host_name())


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)


def _is_inside(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


class Project:
    def __init__(self, places: CodePlaces) -> None:
        self.places = places
        self.module_paths: set[str] = set()  # those that `modules` has read
        self._texts_in_code: list[str] | None = None
        self._states: dict[str, FileState] = {}
        self._where, _, self._callable = (places.handler or "").rpartition(":")
        self._handler_file = self._absolute(self._where) if self._where.endswith(".py") else None
        self.home = places.base_dir
        if self._handler_file and os.path.basename(self._handler_file) != NOTEBOOK_FILE:
            self.home = os.path.dirname(self._handler_file)
        self._folders = [folder for folder in (self.home, places.base_dir) if folder != "/"]

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.places.base_dir, os.path.expanduser(path)))

    # Names

    def holds(self, path: str) -> bool:
        """Whether it lies in the handler's folder or the run file's."""
        return any(_is_inside(path, folder) for folder in self._folders)

    def name_of(self, path: str) -> str:
        """It stays the same when the project is moved."""
        return os.path.relpath(path, self.home) if self.holds(path) else path

    def may_be_code(self, path: str) -> bool:
        """False for the output, libraries, the system's files, and hidden files, caches and logs."""
        if not is_users_own(path) or path.startswith(_SYSTEM):
            return False
        if _is_inside(path, self.places.data[0]) or _is_inside(path, self.places.scratch):
            return False
        if os.path.basename(path).startswith(NOTEBOOK_FILE):  # or its pickle
            return False
        below = next((one for one in self.named_paths if _is_inside(path, one)), None)
        return not _NOT_CODE.search(path.removeprefix(below) if below else self.name_of(path))

    # Modules

    @property
    def search_path(self) -> list[str]:
        folder = os.path.dirname(self._handler_file) if self._handler_file else self.places.base_dir
        return [folder, *filter(os.path.isabs, sys.path)]

    def first_modules(self) -> list[tuple[str, str]]:
        """The name and the path of the handler's own module, and of the packages above it."""
        if self._handler_file:
            return [(os.path.basename(self._handler_file), self._handler_file)]
        return list(modules_along(self._where, self.search_path)) if self._where else []

    def modules(self) -> dict[str, dict[str, str]]:
        importlib.invalidate_caches()
        names = words_in(" ".join([self._callable, *self.places.texts]))
        found = reachable_code(self.first_modules(), names, self.search_path)
        self.module_paths = {one.module.path for one in found}
        self._texts_in_code = sorted({text for one in found for text in one.texts})
        return {one.module.name: one.hashes for one in found}

    # Files

    @cached_property
    def named_paths(self) -> list[str]:
        """Each place that a param or a word may name, whether or not anything is there, and the code's own models."""
        words = self.places.words
        texts = [*self.places.texts, *words, *(word.partition("=")[2] for word in words)]
        texts += [script for word in words for script in _SCRIPT.findall(word)]
        paths = [*map(self._absolute, filter(_may_be_a_path, texts)), *self._models_in_code()]
        return [path for path in dict.fromkeys(paths) if self._may_be_named(path)]

    def _models_in_code(self) -> Iterator[str]:
        """Weights and tables in the project that a string in the code names. C libraries read those, unseen."""
        if self._texts_in_code is None:
            self.modules()
        for text in filter(_may_be_a_path, self._texts_in_code or ()):
            for path in {os.path.normpath(os.path.join(folder, text)) for folder in self._folders}:
                is_input = any(
                    _is_inside(path, place) and not self._holds_code(place) for place in self.places.data
                )
                if self.holds(path) and not is_input and _is_read_unseen(path):
                    yield path

    def _holds_code(self, folder: str) -> bool:
        return _is_inside(self.home, folder)

    def _may_be_named(self, path: str) -> bool:
        is_too_wide = any(
            _is_inside(other, path) for other in (*self.places.data, *self._folders, tempfile.gettempdir())
        )
        is_cache = _NOT_CODE.search(os.path.basename(path) + ("/" if os.path.isdir(path) else ""))
        return not (is_too_wide or is_cache)

    def named_files(self) -> Iterator[str]:
        """Yield the names of those that exist. An empty file is more likely a marker, or a log to be."""
        for path in filter(self.may_be_code, self.named_paths):
            if os.path.isdir(path):
                files = self._files_in(path)
                if files is not None:
                    yield self.name_of(path) + "/"
                    yield from map(self.name_of, files)
            elif has_content(path):
                yield self.name_of(path)
                if path.endswith(".py"):
                    imported = with_imports([("", path)], [os.path.dirname(path), *self.search_path])
                    yield from (self.name_of(module.path) for module in imported)

    def _files_in(self, folder: str) -> list[str] | None:
        """None if there are too many."""
        files = list(islice(self._walk(folder), MOST_FILES_IN_A_FOLDER + 1))
        if len(files) > MOST_FILES_IN_A_FOLDER:
            return None
        return sorted(file for file in files if self.may_be_code(file) and has_content(file))

    def _walk(self, top: str) -> Iterator[str]:
        for folder, subfolders, names in os.walk(top):
            subfolders[:] = [name for name in subfolders if self.may_be_code(f"{folder}/{name}/")]
            yield from (f"{folder}/{name}" for name in names)

    def state_of(self, name: str, known: FileState | None = None) -> FileState | None:
        """A file as it is now, or None if it cannot be read. It is not read if its stamp is a known one."""
        path = os.path.join(self.home, name)
        if name.endswith("/"):
            return self._state_of_folder(os.path.normpath(path))
        with suppress(OSError):
            found = os.stat(path)
            if not stat.S_ISREG(found.st_mode):
                return None
            stamp = f"{found.st_size} {stamp_of(found)}"
            for state in (known, self._states.get(name)):
                if state and state.stamp == stamp:
                    return state
            self._states[name] = FileState(_hash_of(path), stamp, self.places.host)
            return self._states[name]
        return None

    def _state_of_folder(self, folder: str) -> FileState | None:
        if not os.path.isdir(folder):
            return None
        names = [file.removeprefix(folder) for file in self._files_in(folder) or ()]
        return FileState(xxhash.xxh3_64_hexdigest(ascii(names).encode()), "", self.places.host)

    def today(self, known: Mapping[str, FileState]) -> Code:
        """All that can be told without running anything. `known` spares reading files whose stamps are the same."""
        modules = self.modules()
        states = {name: self.state_of(name, known.get(name)) for name in self.named_files()}
        return Code(modules, {name: state for name, state in states.items() if state})


def _may_be_a_path(text: str) -> bool:
    return 0 < len(text) < 1024 and text.isprintable() and "://" not in text


def _is_read_unseen(path: str) -> bool:
    if path.endswith((*_WEIGHTS, *_TABLES)):
        return True
    with suppress(OSError), os.scandir(path) as entries:
        return any(entry.name.endswith(_WEIGHTS) for entry in islice(entries, 100))
    return False


def has_content(path: str) -> bool:
    with suppress(OSError):
        found = os.stat(path)
        return stat.S_ISREG(found.st_mode) and found.st_size > 0
    return False


def _hash_of(path: str) -> str:
    if not path.endswith(".py"):
        return hash_of_file(path).hex()
    with open(path, "rb") as file:
        return hash_of_source(file.read())


def libraries() -> dict[str, str]:
    """The versions of the installed packages, by name. Their folders' names are much quicker than their metadata."""
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        with suppress(OSError):
            for entry in os.listdir(folder):
                if entry.endswith(".dist-info"):
                    name, _, version = entry.removesuffix(".dist-info").partition("-")
                    versions.setdefault(name, version)
    return versions
