"""Reading any URL that is not S3 or the web, through its fsspec driver."""

import posixpath
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import fsspec

from shardfleet.spec.errors import DeadUrlError, NeedsUserError, ShardfleetError, UsageError
from shardfleet.spec.row_keys import FetchKeys
from shardfleet.storage import addresses
from shardfleet.storage.base import Entry, OnName
from shardfleet.storage.downloads import NO_VERSION, Answer, Interrupted, RetryingReader
from shardfleet.text import locations
from shardfleet.text.display import one_line
from shardfleet.text.passwords import without_passwords

T = TypeVar("T")
_PACKAGES = {
    "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs", "abfss": "adlfs", "sftp": "paramiko",
    "ssh": "paramiko", "hf": "huggingface_hub", "webdav": "webdav4", "smb": "smbprotocol", "oss": "ossfs",
}  # fmt: skip
_VERSION_KEYS = (
    "blob_id",
    "xet_hash",
    "etag",
    "ETag",
    "mtime",
    "modified",
    "last_modified",
    "LastModified",
    "modify",
)
_FIRST_CHUNK = 64 * 1024  # whoever starts in the middle often wants only the next line end
_LARGEST_CHUNK = 16 * 1024 * 1024
_LISTING_PATIENCE = 10  # times `timeout`, since one call lists a whole folder


def require_driver(scheme: str) -> None:
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        fix = f"Run: pip install {_PACKAGES[scheme]}" if scheme in _PACKAGES else f"{error}."
        raise UsageError(f"{scheme}:// needs a driver that is not installed.", fix) from None
    except ValueError:
        raise UsageError(
            f"No driver is known for {scheme}://.",
            "Give a path, or a URL such as https://, s3://, hf://, gs://, az:// or sftp://. "
            "For R2 or MinIO, write s3:// and set AWS_ENDPOINT_URL.",
        ) from None


def status_of(error: BaseException) -> object:
    """Return an error's HTTP status, from wherever the Hub's, Azure's and Google's clients keep it."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None) or getattr(error, "code", None)


def _is_denial(error: Exception) -> bool:
    if isinstance(error, PermissionError) or "Authentication" in type(error).__name__:
        return True
    return status_of(error) in (401, 403) or str(error).startswith("Forbidden")  # as gcsfs words a 403


class Driver(RetryingReader):
    """Reads from one host or bucket. Not every driver can be shared by threads, so each use borrows its own."""

    def __init__(self, location: str, settings: FetchKeys) -> None:
        super().__init__(location, settings)
        require_driver(locations.scheme_of(location))
        self._idle = deque[Any]()

    def _url(self, name: str) -> str:
        return f"{self.location}/{name}"

    def _connect(self) -> Any:
        if "::" in self.location or addresses.is_forbidden(urlsplit(self.location).hostname or ""):
            raise DeadUrlError(self._cannot("", "is a chained URL or a link-local address"))
        return fsspec.core.url_to_fs(f"{self.location}/", skip_instance_cache=True)[0]

    def _path(self, system: Any, name: str) -> str:
        """Return a file's path as the driver spells it."""
        return posixpath.join(system._strip_protocol(f"{self.location}/") or "/", name)

    def _uncached(self, system: Any) -> Any:
        system.invalidate_cache()
        return system

    def _call(self, name: str, action: Callable[[], T], patience: float = 1) -> T:
        """Call the driver on a new thread. Drivers have no common timeout, so one that hangs is abandoned there."""
        outcome = Future[T]()

        def run() -> None:
            try:
                outcome.set_result(action())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="driver", daemon=True).start()
        try:
            return outcome.result(patience * self._settings.timeout)
        except ShardfleetError:
            raise
        except (FileNotFoundError, NotADirectoryError):
            raise self._no_such_file(name) from None
        except Exception as error:
            said = one_line(without_passwords(f"{type(error).__name__}: {error}"))[:300].rstrip(": .")
            if _is_denial(error):
                raise self._denied(name, said) from None
            raise Interrupted(f"gave no whole answer ({said})") from None

    def _denied(self, name: str, said: str) -> NeedsUserError:
        fix = "Check the credentials that its driver is given."
        return NeedsUserError(self._cannot(name, f"denies access ({said})"), fix)

    @contextmanager
    def _borrowed(self, name: str) -> Iterator[tuple[Any, str]]:
        """Yield a connection and the file's path there. A connection that has failed is not used again."""
        try:
            system = self._idle.pop()
        except IndexError:
            system = self._call(name, self._connect)
        is_reusable = True
        try:
            yield system, self._call(name, lambda: self._path(system, name))
        except Interrupted:
            is_reusable = False
            raise
        finally:
            if is_reusable:
                self._idle.append(system)

    def _look_up(self, system: Any, path: str, name: str) -> Entry | None:
        info = self._call(name, lambda: self._uncached(system).info(path), _LISTING_PATIENCE)
        return _entry(name, info)

    def _stat(self, name: str) -> Entry | None:
        with suppress(FileNotFoundError), self._borrowed(name) as (system, path):
            return self._look_up(system, path, name)
        return None

    def _children(self, folder: str) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError), self._borrowed(folder) as (system, path):
            found = self._call(
                folder, lambda: self._uncached(system).ls(path, detail=True), _LISTING_PATIENCE
            )
            return [one for one in found if one["name"].strip("/") != path.strip("/")]
        return []

    def list(
        self, folder: str = "", enter: Callable[[str], bool] | None = None, dangling: OnName | None = None
    ) -> Iterator[Entry]:
        children = self._retrying(folder, partial(self._children, folder))
        for info in sorted(children, key=lambda child: child["name"]):
            name = posixpath.join(folder, posixpath.basename(info["name"].rstrip("/")))
            if info["type"] == "directory":
                if enter is None or enter(name):
                    yield from self.list(name, enter, dangling)
                continue
            entry = _entry(name, info) or self.stat(name)  # a listing does not follow links
            if entry:
                yield entry
            elif dangling:
                dangling(name)

    @contextmanager
    def _request(self, name: str, start: int, end: int | None) -> Iterator[Answer]:
        with self._borrowed(name) as (system, path):
            found = self._look_up(system, path, name)
            if found is None:
                raise self._no_such_file(name)
            file = self._call(name, lambda: system.open(path, "rb", cache_type="none"))

            def chunks() -> Iterator[bytes]:
                position = start
                stop = found.size if end is None else min(end, found.size)
                step = _FIRST_CHUNK if end is None else _LARGEST_CHUNK
                self._call(name, lambda: file.seek(min(start, stop)))
                while position < stop:
                    size = min(step, stop - position)
                    patience = 1 + size / 1024**2
                    chunk = self._call(name, partial(_read, file, position, size), patience)
                    if not chunk:
                        return
                    position += len(chunk)
                    step = min(8 * step, _LARGEST_CHUNK)
                    if position == stop and self._look_up(system, path, name) != found:
                        raise Interrupted("was replaced meanwhile")  # the next try finds out how
                    yield chunk

            try:
                yield Answer(found.size, found.version, start, chunks())
            finally:
                self._call(name, file.close)


def _read(file: Any, at: int, size: int) -> bytes:
    if hasattr(file, "prefetch"):  # SFTP would otherwise wait for each 32 KiB in turn
        return b"".join(file.readv([(at, size)]))
    return bytes(file.read(size))


def _entry(name: str, info: dict[str, Any]) -> Entry | None:
    if info["type"] != "file":
        return None
    version = next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), NO_VERSION)
    return Entry(name, int(info["size"]), version)
