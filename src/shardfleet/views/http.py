"""A small read-only HTTP server, for the metrics and the page."""

import errno
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qs

from shardfleet.servers.addresses import in_url
from shardfleet.spec.errors import UsageError
from shardfleet.text.display import one_line


class PortTakenError(UsageError):
    pass


class Request(NamedTuple):
    path: str
    query: str
    host: str
    authorization: str = ""

    def has_token(self, token: str) -> bool:
        given = (*parse_qs(self.query).get("token", ()), self.authorization.removeprefix("Bearer "))
        return any(secrets.compare_digest(one.encode(), token.encode()) for one in given)


class Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: Mapping[str, str] = {}


NO_TOKEN = Response(HTTPStatus.FORBIDDEN, b"Use the whole address that shardfleet printed, with its token.\n")


class HttpServer(socketserver.ThreadingTCPServer):
    """Takes its port at once, so that a bad one is reported before anything else starts."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64
    answer: Callable[[Request], Response]

    def __init__(self, address: str, port: int, what: str) -> None:
        address = address.removeprefix("[").removesuffix("]")
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        problem = f"Cannot serve {what} at {one_line(in_url(address))}:{port}"
        fix = "Give --bind an address of this machine, such as 127.0.0.1, and --port a port above 1023."
        if not address:  # an unset variable must not open every interface
            raise UsageError("--bind is empty.", fix)
        try:
            super().__init__((address, port), _HttpHandler)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise PortTakenError(
                    f"{problem}: the port is taken.", "Choose another with --port."
                ) from None
            raise UsageError(f"{problem}: {error.strerror}.", fix) from None
        except (TypeError, ValueError):
            raise UsageError(f"{problem}: that is not an address.", fix) from None
        self.url = f"http://{in_url(address)}:{self.server_address[1]}"

    @contextmanager
    def answering(self, answer: Callable[[Request], Response]) -> Iterator[None]:
        self.answer = answer
        threading.Thread(target=self.serve_forever, args=[0.1], name="http", daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()


class _HttpHandler(BaseHTTPRequestHandler):
    server: HttpServer
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client gave up
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        request = Request(path, query, self.headers.get("Host", ""), self.headers.get("Authorization", ""))
        answer = self.server.answer(request)
        self.send_response(answer.status)
        self.send_header("Content-Type", answer.content_type)
        self.send_header("Content-Length", str(len(answer.body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        for name, value in answer.headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass
