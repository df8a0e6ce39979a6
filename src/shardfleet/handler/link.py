"""The handler process's end of the wire, and what it prints for each of several calls."""

import io
import os
import socket
import sys
import threading
from typing import TextIO

from shardfleet.handler import wire
from shardfleet.usercode.printing import PRINTING_FOR


class Link:
    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)
        self._received = bytearray()
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._sending = threading.RLock()  # a signal's handler may print

    def send(self, message: wire.Report | wire.Used) -> None:
        with self._sending:
            self.socket.sendall(wire.encode(message))

    def receive(self) -> list[wire.Order]:
        """Wait for bytes, and return the messages that they complete. EOFError when no more will come."""
        data = self.socket.recv(wire.CHUNK)
        if not data:
            raise EOFError
        self._received += data
        return wire.decode(self._received)

    def attribute_prints(self) -> None:
        """Calls that run at once share one stdout, so the consumer is told whose text is whose."""
        sys.stdout = _Attributed(self, sys.stdout)
        sys.stderr = _Attributed(self, sys.stderr)


class _Attributed(io.TextIOWrapper):
    def __init__(self, link: Link, stream: TextIO) -> None:
        super().__init__(stream.buffer, stream.encoding, stream.errors, write_through=True)
        self._link = link

    def write(self, text: str) -> int:
        written = super().write(text)
        call = PRINTING_FOR.get()
        if call is not None:
            self._link.send(wire.Printed(call, text[-8192:]))
        return written
