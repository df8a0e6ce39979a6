"""Which files a snapshot holds: the handler's folder and what the run names, and no keys or data."""

import heapq
import logging
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from shardfleet.inputs.globs import Glob
from shardfleet.snapshot.data_files import Mentions, is_data
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.text import locations
from shardfleet.text.display import one_line, some_of
from shardfleet.text.units import show_size
from shardfleet.usercode.imports import handler_file
from shardfleet.usercode.project import Project, places_of

log = logging.getLogger(__name__)

OWN_FOLDER = "Give the handler a folder of its own, and keep models and data on the hosts or in a bucket."
_MAX_FILES = 10_000
_LARGEST_NAMED = 5
_NOT_CODE = ("__pycache__", "node_modules")
_SETTINGS_AND_NOTES = (".toml", ".md", ".rst", ".log")
_MARKS_OF_NOT_CODE = ("pyvenv.cfg", "conda-meta", PRIVATE)
_NAME_OF_A_KEY = re.compile(
    r".*\.(env|key|p12|pfx|ppk|jks|keytab)|id_(rsa|dsa|ecdsa|ed25519)|kubeconfig|kaggle\.json"
    r"|(.*[-_.])?(secrets?|credentials?|token|api_?key)(\.(txt|json|toml|ya?ml|ini|cfg|csv))?",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----")


def is_a_key(path: Path, content: bytes) -> bool:
    return bool(_NAME_OF_A_KEY.fullmatch(path.name) or _PRIVATE_KEY.search(content))


def code_files(run: Run, max_size: int, leave_out: Collection[Path] = ()) -> list[Path]:
    """The files of every step. Raises UsageError if they come to more than `max_size` bytes."""
    data = _Data(run, leave_out)
    files: set[Path] = set()
    unread: set[Path] = set()
    for step in run.served_runs:
        files.update(_named_files(step))
        if folder := _code_folder(step):
            found = list(islice(_walk(folder, folder.resolve(), data), _MAX_FILES + 1))
            if len(found) > _MAX_FILES:
                raise UsageError(f"The handler's folder holds over {_MAX_FILES:,} files.", OWN_FOLDER)
            left = _unread_data(step, folder, found, max_size)
            files.update(set(found) - left)
            unread.update(left)
    _require_size(run, files, max_size)
    if names := [path.name for path in sorted(unread - files)]:
        log.info("Leaving out data that neither the code nor a param names: %s.", some_of(names))
    return sorted(files)


def _unread_data(run: Run, folder: Path, files: Collection[Path], max_size: int) -> set[Path]:
    data = set(filter(is_data, files))
    if not data:
        return data
    settings = {path for path in files if path.suffix in _SETTINGS_AND_NOTES}
    code = set(files) - data - settings
    _require_size(run, code, max_size)
    places = places_of(run)
    given = [f'"{text}"' for text in (*places.texts, *places.words)]
    mentions = Mentions([*given, *map(_text_of, code)])
    # Only those that the code reads count, since run files and notes name inputs.
    read_settings = [path for path in settings if mentions.cover(path.relative_to(folder))]
    _require_size(run, read_settings, max_size)
    mentions.add(map(_text_of, read_settings))
    return {path for path in data if not mentions.cover(path.relative_to(folder))}


def _text_of(path: Path) -> str:
    with suppress(OSError):  # packing says why
        return path.read_text("utf-8", errors="replace")
    return ""


def _require_size(run: Run, files: Collection[Path], max_size: int) -> None:
    sizes = {path: path.stat().st_size for path in files}
    if sum(sizes.values()) > max_size:
        largest = [
            f"{one_line(os.path.relpath(path, run.base_dir))} ({show_size(sizes[path])})"
            for path in heapq.nlargest(_LARGEST_NAMED, sizes, key=sizes.__getitem__)
        ]
        raise UsageError(
            f"The code comes to {show_size(sum(sizes.values()))}, and a snapshot holds {show_size(max_size)}. "
            f"The largest files: {', '.join(largest)}.",
            OWN_FOLDER,
        )


class _Data:
    """What the run reads as its input, and what it writes."""

    def __init__(self, run: Run, others: Collection[Path]) -> None:
        self._places = {Path(run.outer_location), *others}
        self._inputs: list[tuple[Path, Glob]] = []
        for _, location in run.served_runs[0].data_locations:
            fixed, pattern = locations.split_glob(location)
            self._places.add(Path(fixed))
            self._inputs.append((Path(fixed), Glob(pattern)))

    def holds(self, path: Path) -> bool:
        """For a path below the handler's folder. Inputs that lie around the handler are known by their pattern."""
        if path in self._places:
            return True
        if path.suffix == ".py" or not path.is_file():
            return False
        return any(
            path.is_relative_to(folder) and glob.matches(path.relative_to(folder).as_posix())
            for folder, glob in self._inputs
        )


def _named_files(run: Run) -> Iterator[Path]:
    project = Project(places_of(run))
    _require_no_way_out(project)
    for name in project.named_files():
        # Any other name is a path of the hosts' own.
        if not os.path.isabs(name) and not name.endswith("/"):
            path = Path(os.path.normpath(os.path.join(project.home, name)))
            if not _is_hidden(Path(name)) and _stays_inside(path, path.parent.resolve()):
                yield path


def _require_no_way_out(project: Project) -> None:
    """On a host, such a path would lead somewhere else."""
    for text in (*project.places.texts, *project.places.words):
        path = os.path.normpath(os.path.join(project.places.base_dir, text))
        if text.startswith("../") and os.path.exists(path) and not project.holds(path):
            raise UsageError(
                f"`{one_line(text)}` is outside the run's folder, so a snapshot would not have it.",
                "Move it into that folder, or give a whole path that the hosts have too.",
            )


def _code_folder(run: Run) -> Path | None:
    """None if the hosts have the code installed, or the run has none."""
    base = Path(run.base_dir)
    if run.handler is None:
        scripts = [base / word for word in run.command or () if not os.path.isabs(word)]
        return base if any(map(os.path.isfile, scripts)) else None
    if file := handler_file(run.handler, run.base_dir):
        return Path(file).parent
    top = re.split("[.:]", run.handler)[0]
    return base if (base / top).is_dir() or (base / f"{top}.py").is_file() else None


def _walk(folder: Path, top: Path, data: _Data) -> Iterator[Path]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"Cannot list {one_line(str(folder))}: {error.strerror}.", OWN_FOLDER) from None
    for path in paths:
        if path.name.startswith(".") or path.name in _NOT_CODE or data.holds(path):
            continue
        if path.is_file() and _stays_inside(path, top):
            yield path
        elif path.is_dir() and not path.is_symlink() and not _is_marked(path):
            yield from _walk(path, top, data)


def _is_marked(folder: Path) -> bool:
    """As a virtual environment, or as a run's output."""
    return any(os.path.exists(folder / mark) for mark in _MARKS_OF_NOT_CODE)


def _stays_inside(file: Path, top: Path) -> bool:
    """A link may lead to anything of the user's, so it has to stay among the visible files here."""
    real = file.resolve()
    return real.is_relative_to(top) and not _is_hidden(real.relative_to(top))


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") and part != ".." for part in path.parts)
