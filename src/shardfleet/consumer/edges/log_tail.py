"""The last output of a consumer and its handler."""

import codecs
import os
import select
import threading
from collections.abc import Callable

from shardfleet.model.text import printable, without_passwords

KEPT = 16 * 1024


class LogTail:
    def __init__(self, echo: Callable[[str], None]) -> None:
        self.written = 0  # characters ever added; a position for `since`
        self._text = ""
        self._echo = echo
        self._lock = threading.Lock()

    def add(self, text: str) -> None:
        with self._lock:
            self._text = (self._text + text)[-KEPT:]
            self.written += len(text)
        self._echo(text)

    def since(self, position: int, most: int = KEPT) -> str:
        with self._lock:
            wanted = min(self.written - position, most)
            return without_passwords(printable(self._text[-wanted:])) if wanted > 0 else ""


class Pump:
    """Copies a pipe into a tail as it fills, so that the writer never blocks."""

    def __init__(self, descriptor: int, tail: LogTail) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor: int | None = descriptor
        self._tail = tail
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lock = threading.Lock()
        threading.Thread(target=self._follow, args=[descriptor], name="log", daemon=True).start()

    def _follow(self, descriptor: int) -> None:
        readable = select.poll()
        readable.register(descriptor, select.POLLIN)
        while readable.poll() and self.drain():
            pass
        with self._lock:
            self._descriptor = None
            os.close(descriptor)

    def drain(self) -> bool:
        """Take in what has been written so far. False once every writer has gone."""
        with self._lock:
            if self._descriptor is None:
                return False
            try:
                data = os.read(self._descriptor, 1024 * 1024)
            except BlockingIOError:
                return True
            self._tail.add(self._decoder.decode(data))
            return bool(data)
