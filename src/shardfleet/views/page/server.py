"""Serving the page: read-only, behind a token, and only under a name of this machine."""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from urllib.parse import parse_qs, urlencode

from shardfleet.output.records import Target
from shardfleet.servers.addresses import as_ip
from shardfleet.spec.errors import ShardfleetError, UsageError
from shardfleet.views.http import NO_TOKEN, HttpServer, Request, Response
from shardfleet.views.overview import OverviewReader, RestingCache
from shardfleet.views.page import documents
from shardfleet.views.status import all_statuses

_FRESH = 0.25  # seconds for which one look serves every viewer
_WATCHED = 5.0
_HEADERS = {
    "Content-Security-Policy": f"{documents.POLICY}; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_drawing = threading.local()


def is_own_name(host: str, bound_to: str, machine: str) -> bool:
    """Whether a Host header names this machine, and not a name that another site has pointed here."""
    name = host.lower()
    if ":" in name and not name.endswith("]"):
        name = name.rpartition(":")[0]  # the port may differ, as through `ssh -L`
    ip = as_ip(name.strip("[]"))
    bound = as_ip(bound_to.strip("[]"))
    if name in ("localhost", bound_to.lower()) or (ip and ip.is_loopback):
        return True
    is_public = bound_to != "localhost" and not (bound and bound.is_loopback)
    return is_public and (ip is not None or name in (machine.lower(), machine.lower().partition(".")[0]))


def is_not_the_pages(_: logging.LogRecord) -> bool:
    """Filter out what is logged while the page is drawn, since it would repeat at every refresh."""
    return not getattr(_drawing, "now", False)


class LivePage:
    """The live page of `target`, which may be changed. With no target it lists every run on the servers."""

    def __init__(
        self, spell: Callable[[str], str], target: Target | None = None, token: str | None = None
    ) -> None:
        self.target = target
        self._spell = spell
        self._token = token or secrets.token_urlsafe(18)
        self._lock = threading.Lock()
        self._readers: dict[str, OverviewReader] = {}
        self._drawn: dict[str, RestingCache[tuple[float, bytes]]] = {}
        self._seen_at = -_WATCHED

    @contextmanager
    def served(self, bind: str = "127.0.0.1", port: int = 0) -> Iterator[str]:
        """Serve the page for the length of a `with` block, and yield its address."""
        with HttpServer(bind, port, "the page") as server, server.answering(partial(self._answer, bind)):
            ip = as_ip(server.socket.getsockname()[0])
            url = server.url
            if ip and ip.is_unspecified:
                url = f"http://{socket.gethostname()}:{server.server_address[1]}"
            yield f"{url}/?token={self._token}"

    def let_viewer_see_the_end(self, patience: float = 1.5) -> None:
        """If someone is watching, wait until their browser has fetched the final state."""
        ended = time.monotonic()
        while ended - _WATCHED < self._seen_at < ended and time.monotonic() - ended < patience:
            time.sleep(0.05)

    def _answer(self, bind: str, request: Request) -> Response:
        asked = parse_qs(request.query)
        if not is_own_name(request.host, bind, socket.gethostname()):
            return Response(
                HTTPStatus.FORBIDDEN, b"Ask for this page by the address that shardfleet printed.\n"
            )
        if not request.has_token(self._token):
            return NO_TOKEN
        if request.path != "/":
            return Response(HTTPStatus.NOT_FOUND, b"There is only one page.\n")
        run_id = asked.get("run", [""])[0]
        step = asked.get("step", [""])[0]
        _drawing.now = True
        with self._lock:
            drawn = self._drawn.setdefault(f"{run_id}/{step}", RestingCache())
            at, body = drawn.get(
                time.monotonic() // _FRESH, lambda: (time.monotonic(), self._draw(run_id, step))
            )
        self._seen_at = at
        age = {"Age": str(int(time.monotonic() - at))}
        return Response(HTTPStatus.OK, body, "text/html; charset=utf-8", _HEADERS | age)

    def _draw(self, run_id: str, step: str) -> bytes:
        try:
            if self.target is None and not run_id:
                return documents.runs_page(
                    all_statuses(), lambda one: "/?" + urlencode({"token": self._token, "run": one.run_id})
                )
            name = str(self.target or run_id)
            if name not in self._readers:
                self._readers[name] = OverviewReader(self.target or _output_of(run_id))
            view = self._readers[name].look()
            if step in view.steps:
                return documents.run_page(view.steps[step], partial(self._spell_for, step), live=True)
            asked = {"token": self._token} | ({"run": run_id} if run_id else {})
            return documents.run_page(
                view, self._spell, live=True, link=lambda one: "/?" + urlencode(asked | {"step": one})
            )
        except ShardfleetError as error:
            return documents.error_page(error)

    def _spell_for(self, step: str, text: str) -> str:
        return self._spell(text.replace(" RUN", f" RUN --step {step}"))


def _output_of(run_id: str) -> str:
    for status in all_statuses():
        if status.run_id == run_id:
            return status.output
    raise UsageError("The servers no longer have this run.", "Name its output: shardfleet ui RUN")
