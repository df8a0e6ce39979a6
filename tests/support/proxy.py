"""A loopback TCP proxy that breaks the link to a test's server on demand."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from typing_extensions import Self

from shardfleet.host.ports import LOOPBACK


class Proxy:
    """`with Proxy(server_url) as proxy:` gives `proxy.url`, the same server by way of the proxy."""

    def __init__(self, url: str) -> None:
        target = urlsplit(url)
        assert target.hostname == LOOPBACK and target.port, "the proxy only fronts a loopback server"
        self._target = (LOOPBACK, target.port)
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port: int = self._listener.getsockname()[1]
        self.url = url.replace(f"{LOOPBACK}:{target.port}", f"{LOOPBACK}:{self.port}")
        self.connections = 0  # accepted so far, whether or not they were let through
        self._sockets: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._is_cut = False
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def cut(self) -> None:
        """Drop every connection, and each new one until `restore`."""
        with self._lock:
            self._is_cut = True
            for link in self._sockets:
                _hang_up(link)
        self._flowing.set()

    def blackhole(self) -> None:
        """Keep connections open and pass nothing, not even a close, until `restore`."""
        self._flowing.clear()
        self._is_cut = False

    def restore(self) -> None:
        """Let traffic through again. Bytes that a black hole held back arrive late, as TCP would have it."""
        self._is_cut = False
        self._flowing.set()

    def close(self) -> None:
        self.cut()
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        self._flowing.wait()
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            with self._lock:
                if self._is_cut:
                    return
                self._sockets |= {client, server}
            replies = threading.Thread(target=self._pump, args=(server, client), daemon=True)
            replies.start()
            self._pump(client, server)
            replies.join()
            with self._lock:
                self._sockets -= {client, server}

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                self._flowing.wait()
                sink.sendall(data)
        self._flowing.wait()
        _hang_up(sink)


def _hang_up(link: socket.socket) -> None:
    with suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
