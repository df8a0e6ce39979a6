"""A loopback HTTP proxy in front of MinIO, which can misbehave the way that other stores and networks do."""

import http.client
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes

    @property
    def path(self) -> str:
        return unquote(urlsplit(self.target).path)

    @property
    def query(self) -> dict[str, list[str]]:
        return parse_qs(urlsplit(self.target).query, keep_blank_values=True)

    @property
    def is_conditional(self) -> bool:
        return "if-none-match" in self.headers


@dataclass
class Response:
    status: int
    headers: list[tuple[str, str]]
    body: bytes


def error(status: int, code: str) -> Response:
    body = f"<Error><Code>{code}</Code><Message>From the proxy</Message></Error>".encode()
    return Response(status, [("Content-Length", str(len(body)))], body)


class HttpProxy:
    """While open, AWS_ENDPOINT_URL points here. `rule` answers each request; None hangs up."""

    def __init__(self, upstream: str, monkeypatch: pytest.MonkeyPatch) -> None:
        self.requests: list[Request] = []
        self.rule: Callable[[Request], Response | None] = self.forward
        self._upstream, self._monkeypatch = upstream, monkeypatch
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def relay(self) -> None:
                headers = {name.lower(): value for name, value in self.headers.items()}
                headers.pop("expect", None)
                body = self.rfile.read(int(headers.get("content-length", 0)))
                request = Request(self.command, self.path, headers, body)
                proxy.requests.append(request)
                self.close_connection = True
                if response := proxy.rule(request):
                    self.send_response_only(response.status)
                    for name, value in [*response.headers, ("Connection", "close")]:
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(response.body)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket.listen(64)

    def forward(self, request: Request) -> Response:
        link = http.client.HTTPConnection(urlsplit(self._upstream).netloc, timeout=30)
        try:
            link.request(request.method, request.target, request.body, request.headers)
            reply = link.getresponse()
            body = reply.read()
            own = {"transfer-encoding", "connection"}
            return Response(
                reply.status, [pair for pair in reply.getheaders() if pair[0].lower() not in own], body
            )
        finally:
            link.close()

    def forward_without_condition(self, request: Request) -> Response:
        """The header is signed, so the request is signed again with the test's own keys."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.session import Session

        dropped = {"if-none-match", "authorization", "host", "x-amz-date"}
        kept = {name: value for name, value in request.headers.items() if name not in dropped}
        signed = AWSRequest(request.method, self._upstream + request.target, kept, request.body)
        S3SigV4Auth(Session().get_credentials(), "s3", "us-east-1").add_auth(signed)
        return self.forward(Request(request.method, request.target, dict(signed.headers), request.body))

    def __enter__(self) -> "HttpProxy":
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self._monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{self._server.server_port}")
        return self

    def __exit__(self, *_: object) -> None:
        self._monkeypatch.setenv("AWS_ENDPOINT_URL", self._upstream)
        self._server.shutdown()
        self._server.server_close()
