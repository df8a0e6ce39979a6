"""Any other URL, through its fsspec driver."""

import errno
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
    """The HTTP status, where the Hub's, Azure's and Google's clients keep it."""
    return getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)


def _is_denial(error: Exception) -> bool:
    if isinstance(error, PermissionError) or "Authentication" in type(error).__name__:
        return True
    return status_of(error) in (401, 403) or str(error).startswith("Forbidden")  # as gcsfs words a 403


class Driver(RetryingReader):
    """`location` is a host or a bucket. Not every driver can be shared by threads, so each use borrows its own."""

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
        """As the driver spells it."""
        return posixpath.join(system._strip_protocol(f"{self.location}/") or "/", name)

    def _uncached(self, system: Any) -> Any:
        system.invalidate_cache()
        return system

    def _call(self, name: str, action: Callable[[], T], patience: float = 1) -> T:
        """Drivers have no common timeout, so one that hangs is left behind on its thread."""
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
            raise FileNotFoundError(errno.ENOENT, "No such file", self.shown(name)) from None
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
        """A connection, and the file's path there. One that has met trouble is not used again."""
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
            self._idle += [system] * is_reusable

    def _stat(self, name: str) -> Entry | None:
        with suppress(FileNotFoundError), self._borrowed(name) as (system, path):
            return _entry(
                name, self._call(name, lambda: self._uncached(system).info(path), _LISTING_PATIENCE)
            )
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
        for info in sorted(
            self._retrying(folder, partial(self._children, folder)), key=lambda one: one["name"]
        ):
            name = posixpath.join(folder, posixpath.basename(info["name"].rstrip("/")))
            if info["type"] == "directory":
                if enter is None or enter(name):
                    yield from self.list(name, enter, dangling)
            elif file := _entry(name, info) or self.stat(name):
                yield file
            elif dangling:
                dangling(name)

    @contextmanager
    def _request(self, name: str, start: int, end: int | None) -> Iterator[Answer]:
        with self._borrowed(name) as (system, path):

            def look() -> Entry | None:
                return _entry(
                    name, self._call(name, lambda: self._uncached(system).info(path), _LISTING_PATIENCE)
                )

            if (found := look()) is None:
                raise FileNotFoundError(errno.ENOENT, "No such file", self.shown(name))
            file = self._call(name, lambda: system.open(path, "rb", cache_type="none"))

            def chunks() -> Iterator[bytes]:
                at, stop = start, found.size if end is None else min(end, found.size)
                step = _FIRST_CHUNK if end is None else _LARGEST_CHUNK
                self._call(name, lambda: file.seek(min(start, stop)))
                while at < stop:
                    size = min(step, stop - at)
                    if not (chunk := self._call(name, partial(_read, file, at, size), 1 + size / 1024**2)):
                        return
                    at, step = at + len(chunk), min(8 * step, _LARGEST_CHUNK)
                    if at == stop and look() != found:  # the next try finds out how
                        raise Interrupted("was replaced meanwhile")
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
