"""Downloads from URLs that are other people's data: no credentials, no cookies, and no link-local addresses."""

import posixpath
import random
import re
import socket
import ssl
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from http.cookiejar import CookieJar, DefaultCookiePolicy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakValueDictionary

from shardfleet.model import addresses, locations
from shardfleet.model.rows import Fetching
from shardfleet.model.units import show_duration, show_size

if TYPE_CHECKING:
    import httpx

_MOST_REDIRECTS = 10
_LONGEST_PAUSE = 300.0
_SLOWEST = 1024  # bytes a second, on average, once `timeout` has passed
_WORTH_A_RETRY = (408, 425, 429)


class FetchError(Exception):
    """`refused` is the row's own fault. The others may be an outage, if they happen to every row."""

    def __init__(self, kind: Literal["refused", "missing", "unreachable"], text: str) -> None:
        super().__init__(text)
        self.kind = kind


@dataclass
class _Host:
    slots: threading.Semaphore
    not_before: float = 0


def local_name(path: str) -> str:
    """Libraries choose a decoder by the suffix, so a copy ends as the original does."""
    return re.sub(r"[^\w.-]", "_", posixpath.basename(path))[-60:].lstrip(".") or "file"


class Web:
    def __init__(self, settings: Fetching) -> None:
        self._settings = settings
        self._hosts = WeakValueDictionary[str, _Host]()
        self._lock = threading.Lock()

    @cached_property
    def _client(self) -> "httpx.Client":
        import httpx

        return httpx.Client(
            timeout=self._settings.timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=self._settings.parallel),
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            headers={"User-Agent": "shardfleet", "Accept-Encoding": "identity"},
        )

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.close()

    def download(self, url: str, target: Path | None) -> None:
        """With no `target`, only ask whether it could be had."""
        held: list[_Host] = []  # so that a pause which a host asked for is remembered until our next try
        for tries in range(self._settings.retries + 1):
            try:
                return self._follow(url, target, held)
            except FetchError as error:
                if error.kind != "unreachable" or tries == self._settings.retries:
                    raise FetchError(
                        error.kind, f"Cannot fetch {locations.shown(url)}: it {error}."
                    ) from None
            time.sleep(min(0.25 * 2**tries, 30) * random.uniform(0.5, 1))
        return None

    def _follow(self, url: str, target: Path | None, held: list[_Host]) -> None:
        import httpx

        with self._lock:
            client = self._client
        try:
            request: httpx.Request | None = client.build_request("GET", url)
            for _ in range(_MOST_REDIRECTS + 1):
                if request is None:
                    return
                _refuse(str(request.url), _resolved(request.url.host))
                request.extensions = {**request.extensions, "trace": _check_peer}
                held.append(host := self._host(request.url.netloc.decode()))
                with host.slots:
                    while (pause := host.not_before - time.monotonic()) > 0:
                        time.sleep(pause)
                    response = client.send(request, stream=True)
                    try:
                        if not (request := response.next_request):
                            self._save(response, target, host)
                            return
                    finally:
                        response.close()
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.LocalProtocolError, UnicodeError):
            raise FetchError("refused", "is not a URL that can be fetched") from None
        except (httpx.HTTPError, ssl.SSLError) as error:
            raise FetchError(
                "unreachable", f"gave no whole answer ({type(error).__name__}: {error})"
            ) from None
        raise FetchError("refused", "redirects too often")

    def _host(self, name: str) -> _Host:
        with self._lock:
            return self._hosts.setdefault(name, _Host(threading.Semaphore(self._settings.per_host)))

    def _save(self, response: "httpx.Response", target: Path | None, host: _Host) -> None:
        status, settings = response.status_code, self._settings
        if status != 200:
            may_pass = status in _WORTH_A_RETRY or status >= 500
            if may_pass and (
                pause := addresses.retry_after(response.headers.get("Retry-After"), time.time())
            ):
                if pause > _LONGEST_PAUSE:
                    raise FetchError(
                        "missing", f"answers {status}, and asks for a wait of {show_duration(pause)}"
                    )
                host.not_before = max(host.not_before, time.monotonic() + pause)
            raise FetchError(
                "unreachable" if may_pass else "refused", f"answers {status} {response.reason_phrase}"
            )
        too_large = FetchError("refused", f"is over `max_size` in [fetch] ({show_size(settings.max_size)})")
        if int(response.headers.get("Content-Length", 0)) > settings.max_size:
            raise too_large
        if target is None:
            return
        size, deadline = 0, time.monotonic() + settings.timeout
        with target.open("wb") as file:
            for chunk in response.iter_bytes():
                if (size := size + file.write(chunk)) > settings.max_size:
                    raise too_large
                if time.monotonic() > deadline + size / _SLOWEST:
                    raise FetchError("unreachable", "comes too slowly")


def _refuse(url: str, found: list[str]) -> None:
    if reason := addresses.refusal(url, found):
        raise FetchError("refused", reason)


def _resolved(host: str) -> list[str]:
    with suppress(OSError):  # a proxy may know the name
        return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    return []


def _check_peer(event: str, details: dict[str, Any]) -> None:
    """A name can resolve to something else the second time, so look again before anything is sent."""
    if event == "connection.connect_tcp.complete":
        stream = details["return_value"]
        try:
            _refuse("http://peer", [stream.get_extra_info("server_addr")[0]])
        except FetchError:
            stream.close()
            raise
