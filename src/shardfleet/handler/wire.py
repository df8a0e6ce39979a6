"""Messages between a consumer and its handler process: msgpack lists, whose first item is the kind."""

import socket
import threading
from typing import Any

import msgpack


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unpacker = msgpack.Unpacker(strict_map_key=False, max_buffer_size=2**30)
        self._packer = msgpack.Packer(unicode_errors="backslashreplace")
        self._sending = threading.Lock()

    def send(self, *message: object) -> None:
        with self._sending:
            self.socket.sendall(self._packer.pack(message))

    def read(self) -> list[list[Any]]:
        """Wait for bytes, and return the messages that they complete. EOFError once the other side has gone."""
        try:
            data = self.socket.recv(256 * 1024)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._unpacker.feed(data)
        return list(self._unpacker)

    def next(self) -> list[Any]:
        """For the handler's side, which is sent one message at a time."""
        while not (messages := self.read()):
            pass
        return messages[0]
