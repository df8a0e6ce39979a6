"""A virtual environment for each lock, in a folder that several hosts on one machine may share.

environments/<key>/        the environment. It is whole only if it has the file `built`, whose time is its last use
environments/<key>.use     locked by all who use it, so that it is not pruned
environments/<key>.build   locked by the one who builds or removes it
downloads/                 uv's cache, whose files the environments link to
"""

import hashlib
import os
import shutil
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardfleet.host.files import FileLock
from shardfleet.pool.uv import run_uv
from shardfleet.spec.errors import HostError

_BUILT = "built"
_BLOCK = 512  # bytes, as `stat` counts them
_FAILURE = "The dependencies could not be installed"


class Environments:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._root = folder
        self._folder = folder / "environments"
        self._downloads = folder / "downloads"
        self._most_bytes = most_bytes

    @contextmanager
    def using(self, pins: str, cancelled: threading.Event) -> Iterator[Path]:
        """Build the environment unless it is there, and keep it for the length of a `with` block."""
        key = hashlib.sha256(repr([pins, sys.executable, sys.version, _own_libraries()]).encode()).hexdigest()
        path = self._folder / key[:32]
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".use")) as use:
                use.acquire(shared=True)
                self._require(path, pins, cancelled)
                yield path
                (path / _BUILT).touch()
        except OSError as error:
            raise HostError(
                f"Cannot use {error.filename}: {error.strerror}.",
                "Free some space there, or set XDG_CACHE_HOME.",
            ) from None
        finally:
            self.prune()

    def _require(self, path: Path, pins: str, cancelled: threading.Event) -> None:
        with FileLock(path.with_suffix(".build")) as building:
            building.acquire()
            if (path / _BUILT).exists():
                return
            shutil.rmtree(path, ignore_errors=True)  # what a killed build has left
            with FileLock(self._downloads.with_suffix(".use")) as downloading:
                downloading.acquire(shared=True)
                self._build(path, pins, cancelled, [building.fileno(), downloading.fileno()])
            os.sync()  # or a power cut could leave the mark, and files that are empty
            (path / _BUILT).touch()
        self.prune()

    def _build(self, path: Path, pins: str, cancelled: threading.Event, locks: list[int]) -> None:
        def uv(*words: str | Path) -> None:
            run_uv("--cache-dir", self._downloads, *words, failure=_FAILURE, cancelled=cancelled, locks=locks)

        uv("venv", "--python", sys.executable, path)
        (path / "pins.txt").write_text(pins)
        uv(
            "pip",
            "install",
            "--python",
            path,
            "--no-deps",
            "--compile-bytecode",
            "--requirement",
            path / "pins.txt",
        )
        # The host's libraries come after the run's own.
        libraries = sysconfig.get_path("purelib", "posix_prefix", {"base": str(path)})
        lines = [f"import site; site.addsitedir({folder!a})\n" for folder in _own_libraries()]
        Path(libraries, "zz_shardfleet_host.pth").write_text("".join(lines))

    def prune(self) -> None:
        """Keep to the size: uv's cache goes first, and then the environments that have been unused for longest."""
        with suppress(OSError):
            environments = [path for path in self._folder.iterdir() if path.is_dir()]
            for path in (self._downloads, *sorted(environments, key=_last_use)):
                if _bytes_in(self._root) <= self._most_bytes:
                    return
                _remove_unless_in_use(path)


def _own_libraries() -> list[str]:
    """The folders from which this process imports shardfleet and its libraries."""
    installed = [folder for folder in sys.path if folder.endswith(("/site-packages", "/dist-packages"))]
    return list(dict.fromkeys([str(Path(__file__).parents[2]), *installed]))


def _last_use(environment: Path) -> float:
    with suppress(OSError):
        return (environment / _BUILT).stat().st_mtime
    return 0


def _remove_unless_in_use(path: Path) -> None:
    with FileLock(path.with_suffix(".use")) as use, FileLock(path.with_suffix(".build")) as building:
        if use.try_acquire() and building.try_acquire():
            (path / _BUILT).unlink(missing_ok=True)
            shutil.rmtree(path, ignore_errors=True)


def _bytes_in(top: Path) -> int:
    """On disk. A file with several names counts once."""
    blocks = {}
    for folder, _, names in os.walk(top):
        for name in names:
            with suppress(OSError):
                found = os.lstat(os.path.join(folder, name))
                blocks[found.st_ino] = found.st_blocks
    return _BLOCK * sum(blocks.values())
