"""Web URLs, which may be other people's data: no stored credentials, no cookies, and no link-local addresses."""

import errno
import re
import socket
import ssl
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import httpx

from shardfleet.spec.errors import DeadUrlError, NeedsUserError
from shardfleet.spec.row_keys import FetchKeys
from shardfleet.storage import addresses
from shardfleet.storage.base import Entry, OnName
from shardfleet.storage.downloads import NO_VERSION, Answer, Interrupted, RetryingReader
from shardfleet.storage.pauses import Pause
from shardfleet.text import locations
from shardfleet.text.units import show_duration

_MOST_REDIRECTS = 10
_LONGEST_PAUSE = 300.0
_WORTH_A_RETRY = (408, 425, 429)
_ABSENT = (404, 410)
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)")
_CHUNK = 1024 * 1024
_COMPRESSIONS = frozenset({"gzip", "x-gzip", "deflate", "br", "zstd", "compress"})


class _Refused(Exception):
    pass


@dataclass
class _Host:
    slots: threading.Semaphore
    pause: Pause


class Web(RetryingReader):
    """Reads http:// and https:// URLs. The names that it takes are whole URLs."""

    def __init__(self, settings: FetchKeys) -> None:
        super().__init__("", settings)
        self._hosts = WeakValueDictionary[str, _Host]()
        self._pausing = deque[_Host](maxlen=4096)  # so that a pause outlasts the requests that met it
        self._lock = threading.Lock()
        self._client = httpx.Client(
            timeout=settings.timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=settings.parallel),
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            headers={"User-Agent": "shardfleet", "Accept-Encoding": "identity"},
        )

    def close(self) -> None:
        self._client.close()

    def _url(self, name: str) -> str:
        return name

    def list(
        self, folder: str = "", enter: Callable[[str], bool] | None = None, dangling: OnName | None = None
    ) -> Iterator[Entry]:
        raise NeedsUserError(
            "A web server's folders cannot be listed.", "Name the files, with braces or a list."
        )

    def _host(self, url: str) -> _Host:
        with self._lock:
            new = _Host(threading.Semaphore(self._settings.per_host), Pause())
            return self._hosts.setdefault(locations.origin_of(url), new)

    def stat(self, name: str) -> Entry | None:
        host = self._host(name)
        with host.slots:
            return super().stat(name)

    def download(self, name: str, target: Path, span: tuple[int, int] | None = None) -> Entry:
        host = self._host(name)
        with host.slots:
            return super().download(name, target, span)

    def _stat(self, name: str) -> Entry | None:
        try:
            with suppress(DeadUrlError), self._response("HEAD", name, {}) as head:
                head.read()
                if head.status_code == 200 and _extent(head).size is not None:
                    return _entry(name, head)
        except FileNotFoundError:
            pass  # some servers know a path only for GET, and a signature may be good only for that
        with suppress(FileNotFoundError), self._response("GET", name, {"Range": "bytes=0-0"}) as response:
            return _entry(name, response)
        return None

    @contextmanager
    def _request(self, name: str, start: int, end: int | None) -> Iterator[Answer]:
        ranged = {}
        if start or end:
            last = "" if end is None else max(end - 1, start)
            ranged = {"Range": f"bytes={start}-{last}"}
        for headers in (ranged, {}):
            with self._response("GET", name, headers) as response:
                if response.status_code != 200 and _is_compressed(response):
                    continue  # its ranges count compressed bytes, so ask for the whole file
                first, size = _extent(response)
                if response.status_code == 416:
                    yield Answer(size, "", start, iter(()))
                    return
                if (
                    size is None
                    and not _is_compressed(response)
                    and "Transfer-Encoding" not in response.headers
                ):
                    # The body ends when the connection does, so a cut would not show.
                    found = self._stat(name)
                    if found and found.version:
                        size = found.size
                if first > start:
                    raise _Refused("answers with another range than was asked for")
                chunks = response.iter_raw()
                if _is_compressed(response):
                    chunks = _decompressed(chunks)
                yield Answer(size, _version(response), first, chunks)
                return
        raise Interrupted("answers with a range where none was asked for")

    @contextmanager
    def _response(self, method: str, url: str, headers: dict[str, str]) -> Iterator[httpx.Response]:
        host = self._host(url)
        host.pause.wait()
        try:
            with closing(self._follow(self._client.build_request(method, url, headers=headers))) as response:
                if response.status_code not in (200, 206, 416):
                    raise self._error_for(url, response, host)
                yield response
        except _Refused as reason:
            raise DeadUrlError(self._cannot(url, reason)) from None
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.LocalProtocolError, UnicodeError):
            raise DeadUrlError(self._cannot(url, "is not a URL that can be fetched")) from None
        except (httpx.HTTPError, ssl.SSLError, zlib.error) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                cause = self._cannot(url, "has a certificate that is not trusted")
                raise DeadUrlError(cause, "For a private one, set SSL_CERT_FILE.") from None
            raise Interrupted(f"gave no whole answer ({type(error).__name__}: {error})") from None

    def _follow(self, request: httpx.Request) -> httpx.Response:
        """Send a request and follow its redirects, checking each address on the way."""
        for _ in range(_MOST_REDIRECTS + 1):
            _refuse(str(request.url), _resolved(request.url.host))
            request.extensions = {**request.extensions, "trace": _check_peer}
            response = self._client.send(request, stream=True)
            if response.next_request is None:
                return response
            response.close()
            if response.next_request.url.path == f"{request.url.path}/":  # its index page is not the data
                raise _Refused("is a folder, and a web server cannot be searched; name the files")
            request = response.next_request
        raise _Refused("redirects too often")

    def _error_for(self, url: str, response: httpx.Response, host: _Host) -> Exception:
        status = response.status_code
        why = f"answers {status} {httpx.codes.get_reason_phrase(status)}".strip()
        if status in _ABSENT:
            return FileNotFoundError(errno.ENOENT, self._cannot(url, why), self.shown(url))
        if status == 501 or not (status in _WORTH_A_RETRY or status >= 500):
            fix = "If it is signed, it may have expired." if status in (401, 403) and "?" in url else ""
            return DeadUrlError(self._cannot(url, why), fix)
        if pause := addresses.retry_after(response.headers.get("Retry-After"), time.time()):
            if pause > _LONGEST_PAUSE:
                return NeedsUserError(
                    self._cannot(url, f"{why}, and asks for a wait of {show_duration(pause)}")
                )
            host.pause.extend(pause, f"{self.shown(locations.origin_of(url))} {why}")
            self._pausing.append(host)
        return Interrupted(why)


def _is_compressed(response: httpx.Response) -> bool:
    """Whether the server compressed the body for the transfer, as some do whatever is asked."""
    encodings = re.findall(r"[\w-]+", response.headers.get("Content-Encoding", "").lower())
    if _COMPRESSIONS.isdisjoint(encodings):  # people also put `UTF-8` there
        return False
    # Some servers set the header for a file that is stored compressed.
    return not response.url.path.lower().endswith((".gz", ".tgz", ".zst"))


def _decompressed(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Decompress a body. httpx's own decoder does not notice a stream that is cut short."""
    decoder = zlib.decompressobj(zlib.MAX_WBITS | 32)
    for chunk in chunks:
        while chunk:
            if decoder.eof:  # another gzip member follows
                decoder = zlib.decompressobj(zlib.MAX_WBITS | 32)
            yield decoder.decompress(chunk, _CHUNK)
            chunk = decoder.unused_data or decoder.unconsumed_tail
    yield decoder.flush()
    if not decoder.eof:
        raise Interrupted("ends in the middle of its compressed data")


class _Extent(NamedTuple):
    start: int  # of the body, in the file
    size: int | None  # of the whole file


def _extent(response: httpx.Response) -> _Extent:
    if response.status_code == 200:
        start, size = "0", response.headers.get("Content-Length", "")
    elif match := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "")):
        start, size = match.groups("0")
    elif response.status_code == 206:
        raise _Refused("answers with a range, and does not say which")
    else:
        return _Extent(0, None)
    is_size_known = size.isdecimal() and not _is_compressed(response)
    return _Extent(int(start), int(size) if is_size_known else None)


def _version(response: httpx.Response) -> str:
    said = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
    return said.removeprefix("W/").strip('"')[:200] or NO_VERSION


def _entry(url: str, response: httpx.Response) -> Entry:
    size = None if response.status_code == 416 else _extent(response).size
    return Entry(url, 0, "") if size is None else Entry(url, size, _version(response))


def _refuse(url: str, found: list[str]) -> None:
    if reason := addresses.refusal(url, found):
        raise _Refused(reason)


def _resolved(host: str) -> list[str]:
    with suppress(OSError):  # a proxy may know the name
        answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return [str(socket_address[0]) for *_, socket_address in answers]
    return []


def _check_peer(event: str, details: dict[str, Any]) -> None:
    """Check the address that was connected to, since a name can resolve to something else the second time."""
    if event == "connection.connect_tcp.complete":
        stream = details["return_value"]
        try:
            _refuse("http://peer", [stream.get_extra_info("server_addr")[0]])
        except _Refused:
            stream.close()
            raise
