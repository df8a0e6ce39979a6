"""The monitor's HTTP endpoints: /metrics and /healthz."""

import errno
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from shardfleet.model.errors import UsageError
from shardfleet.model.text import one_line
from shardfleet.monitor.metrics import CONTENT_TYPE, Reading, exposition
from shardfleet.servers.addresses import in_url


class PortTakenError(UsageError):
    pass


class MetricsServer(socketserver.ThreadingTCPServer):
    """Takes its port at once, so that a bad one is reported before anything else starts."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64
    read: Callable[[], Reading]
    healthy: Callable[[], bool]

    def __init__(self, address: str, port: int) -> None:
        address = address.removeprefix("[").removesuffix("]")
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        problem = f"Cannot serve metrics at {one_line(in_url(address))}:{port}"
        fix = "Give --bind an address of this machine, such as 127.0.0.1, and --port a port above 1023."
        if not address:  # an unset variable must not open every interface
            raise UsageError("--bind is empty.", fix)
        try:
            super().__init__((address, port), _Handler)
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
    def serving(self, read: Callable[[], Reading], healthy: Callable[[], bool]) -> Iterator[None]:
        self.read, self.healthy = read, healthy
        threading.Thread(target=self.serve_forever, args=[0.1], name="metrics", daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):  # the scraper gave up
            super().handle()

    def do_GET(self) -> None:
        path, healthy = self.path.partition("?")[0], self.server.healthy()
        if path == "/metrics":
            self._answer(HTTPStatus.OK, exposition(self.server.read(), monitor_healthy=healthy))
        elif path != "/healthz":
            self._answer(HTTPStatus.NOT_FOUND, b"There are /metrics and /healthz.\n")
        elif healthy:  # also while a server is down: restarting the monitor would not mend that
            self._answer(HTTPStatus.OK, b"ok\n")
        else:
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE, b"The monitor's passes have stopped.\n")

    do_HEAD = do_GET

    def _answer(self, status: HTTPStatus, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
