"""An HTTP server on loopback, with ranges and ETags, and the faults that real ones have."""

import gzip
import re
import ssl
import threading
import time
import zlib
from collections import defaultdict, deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Request(NamedTuple):
    method: str
    name: str
    range: str | None
    at: float


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        name, is_get = unquote(url.path)[1:], self.command == "GET"
        server.requests.append(Request(self.command, name, self.headers["Range"], time.monotonic()))
        time.sleep(server.delay)
        fault = server.faults[name].popleft() if is_get and server.faults[name] else ""
        faults = {*server.habits, *fault.split()}
        if "any-query" not in faults and (url.query != server.signature or (server.signature and not is_get)):
            return self._answer(403)
        if "busy" in faults:
            return self._answer(429, {"Retry-After": "1"})
        if any(other.startswith(f"{name}/") for other in server.files):
            return self._answer(301, {"Location": f"{url.path}/"})
        if (body := server.files.get(name)) is None:
            return self._answer(404)
        status, headers = 200, {"ETag": f'"{zlib.crc32(body):x}"'}
        if "charset-as-encoding" in faults:
            headers["Content-Encoding"] = "UTF-8"
        if "gzip" in faults:
            body, headers["Content-Encoding"] = gzip.compress(body, mtime=0), "gzip"
            body = body[:-20] if "cut-gzip" in faults else body
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if wanted and "no-ranges" not in faults:
            start, size = int(wanted[1]), len(body)
            if start >= size:
                return self._answer(416, {"Content-Range": f"bytes */{size}"})
            status, body = 206, body[start : int(wanted[2] or size) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{size}"
        return self._answer(status, headers, body, faults)

    def _answer(self, status, headers=(), body=b"", faults=frozenset()):
        self.send_response_only(status)
        for header in dict(headers, **{} if "no-length" in faults else {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        is_cut = bool(faults & {"cut", "stall"})
        self.close_connection = is_cut or "no-length" in faults
        if self.command == "GET":
            with suppress(OSError):
                self.wfile.write(body[: len(body) // 2] if is_cut else body)
            if "stall" in faults:
                self.server.closing.wait()

    def log_message(self, *_):
        pass


class WebServer(ThreadingHTTPServer):
    """`faults[name]` gives those of its next GETs, a string of words for each. `habits` are those of all."""

    request_queue_size = 128

    def __init__(self, tls: ssl.SSLContext | None = None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.faults, self.habits, self.requests = {}, defaultdict(deque), set(), []
        self.delay = 0.0
        self.signature, self.closing = "", threading.Event()
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        pass  # a client that hangs up

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
