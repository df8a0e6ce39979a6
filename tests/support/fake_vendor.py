"""What the stand-ins for GPU vendors share: a loopback server, faults, and instances that really run."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import psutil
from typing_extensions import Self


class Request(NamedTuple):
    method: str
    path: str
    query: dict[str, str]
    body: Any
    key: str
    user_agent: str
    at: float


class Answer(NamedTuple):
    status: int  # 0 drops the connection
    body: Any = None  # text is sent as it is
    headers: tuple[tuple[str, str], ...] = ()


# A fault gets the request, and a way to have it served normally.
Fault = Callable[[Request, Callable[[], Answer]], Answer]


def answer(status: int, body: Any = None, **headers: str) -> Fault:
    named = tuple((name.replace("_", "-"), value) for name, value in headers.items())
    return lambda request, serve: Answer(status, body, named)


def lost_reply(request: Request, serve: Callable[[], Answer]) -> Answer:
    serve()
    return Answer(0)


def error_after_serving(request: Request, serve: Callable[[], Answer]) -> Answer:
    serve()
    return Answer(502, "Bad gateway")


def broken_json(request: Request, serve: Callable[[], Answer]) -> Answer:
    return Answer(200, json.dumps(serve().body)[:-9])


@dataclass
class Instance:
    id: str
    label: str | None
    price: float
    host: str
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    status: str | None = None  # overrides what its process suggests
    process: subprocess.Popen | None = None
    restarts: int = 0
    created_at: float = field(default_factory=time.time)
    destroyed_at: float | None = None
    destroyed_itself: bool = False

    @property
    def phase(self) -> str:
        if self.process is None:
            return "booting"
        return "running" if self.process.poll() is None else "exited"

    def family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.phase == "running":
                top = psutil.Process(self.process.pid)
                return [top, *top.children(recursive=True)]
        return []

    def send(self, number: int) -> None:
        for member in self.family():
            with suppress(psutil.Error):
                member.send_signal(number)

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        if self.process:
            self.process.wait()


class FakeVendor:
    name: str
    list_route: tuple[str, str]
    create_route: tuple[str, str]
    destroy_route: tuple[str, str]

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.key = uuid.uuid4().hex
        self.price = 0.4
        self.page_size = 25
        self.boots = True
        self.instances: dict[str, Instance] = {}  # the destroyed ones too
        self.requests: list[Request] = []
        self.peak = 0
        self._faults: list[list[Any]] = []
        self._lock = threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _handler_for(self))
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        with self._lock:
            self.boots = False
            for instance in self.instances.values():
                instance.kill()

    @property
    def env(self) -> dict[str, str]:
        """The variables that point a controller here."""
        raise NotImplementedError

    @property
    def alive(self) -> list[Instance]:
        with self._lock:
            return [instance for instance in self.instances.values() if instance.destroyed_at is None]

    def bill(self) -> float:
        with self._lock:
            return sum(
                each.price * ((each.destroyed_at or time.time()) - each.created_at) / 3600
                for each in self.instances.values()
            )

    def calls(self, route: tuple[str, str]) -> list[Request]:
        return [request for request in list(self.requests) if _matches(route, request)]

    def logs(self) -> str:
        return "".join(path.read_text() for path in sorted(self.folder.glob("*.log")))

    def inject(self, route: tuple[str, str], fault: Fault, times: float = float("inf")) -> None:
        with self._lock:
            self._faults.append([route, fault, times])

    def heal(self) -> None:
        with self._lock:
            self._faults.clear()

    def add(self, label: str | None, host: str = "1", command: Any = (), env: Any = None) -> Instance:
        with self._lock:
            instance = Instance(self._new_id(), label, self.price, host, list(command), env or {})
            self.instances[instance.id] = instance
            self.peak = max(self.peak, len(self.alive))
            return instance

    def boot(self, instance: Instance) -> None:
        """As a container would: with the image's variables, the vendor's and the request's, and no others."""
        if not (self.boots and instance.command):
            return
        home = self.folder / instance.id
        home.mkdir(exist_ok=True)
        image = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}",
            "HOME": str(home),
            "TMPDIR": str(home),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        addresses = {name: value for name, value in self.env.items() if name.endswith("_URL")}
        with (self.folder / f"{instance.id}.log").open("ab") as log:
            instance.process = subprocess.Popen(
                instance.command,
                env=image | instance.env | addresses | self._inside(instance),
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def reboot(self, instance: Instance) -> None:
        instance.kill()
        instance.restarts += 1
        self.boot(instance)

    def remove(self, instance: Instance, by: Request | None = None) -> None:
        with self._lock:
            instance.destroyed_at = time.time()
            instance.destroyed_itself = by is not None and by.key == instance.key
            instance.kill()

    def living(self, instance_id: str) -> Instance | None:
        return next((instance for instance in self.alive if instance.id == instance_id), None)

    def respond(self, request: Request) -> Answer:
        with self._lock:
            self.requests.append(request)
            entry = next((each for each in self._faults if each[2] > 0 and _matches(each[0], request)), None)
            if entry:
                entry[2] -= 1

        def serve() -> Answer:
            with self._lock:
                return self._serve(request)

        return entry[1](request, serve) if entry else serve()

    def _new_id(self) -> str:
        raise NotImplementedError

    def _inside(self, instance: Instance) -> dict[str, str]:
        raise NotImplementedError

    def _serve(self, request: Request) -> Answer:
        raise NotImplementedError


def _matches(route: tuple[str, str], request: Request) -> bool:
    return request.method == route[0] and re.fullmatch(route[1], request.path) is not None


def _handler_for(vendor: FakeVendor) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def serve(self) -> None:
            url = urlsplit(self.path)
            content = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            reply = vendor.respond(
                Request(
                    self.command,
                    url.path,
                    dict(parse_qsl(url.query)),
                    json.loads(content) if content else None,
                    self.headers.get("Authorization", "").removeprefix("Bearer "),
                    self.headers.get("User-Agent", ""),
                    time.monotonic(),
                )
            )
            if reply.status == 0:
                return
            text = reply.body if isinstance(reply.body, str) else json.dumps(reply.body)
            body = b"" if reply.body is None else text.encode()
            with suppress(OSError):  # an instance that destroys itself is not there for the answer
                self.send_response(reply.status)
                for header in (*reply.headers, ("Content-Length", str(len(body)))):
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_PUT = do_POST = do_DELETE = serve

        def log_message(self, *_: object) -> None:
            pass

    return Handler
