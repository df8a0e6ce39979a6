"""The last output of a consumer and its handler."""

import codecs
import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from shardfleet.consumer.io.redraws import Redraws
from shardfleet.text.redaction import fit_for_a_log

KEPT = 16 * 1024


class LogTail:
    def __init__(self, echo: Callable[[str], None]) -> None:
        self.written = 0  # characters ever added; a position for `since`
        self._text = ""
        self._echo = echo
        self._lock = threading.Lock()

    def add(self, text: str) -> None:
        text = fit_for_a_log(text)
        with self._lock:
            self._text = (self._text + text)[-KEPT:]
            self.written += len(text)
        self._echo(text)

    def since(self, position: int, most: int = KEPT) -> str:
        with self._lock:
            wanted = min(self.written - position, most)
            return self._text[-wanted:] if wanted > 0 else ""


class PipeReader:
    """Copies a pipe into a tail as it fills, so that the writer never blocks."""

    def __init__(self, descriptor: int, tail: LogTail) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor: int | None = descriptor
        self._tail = tail
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._redraws = Redraws(time.monotonic())
        self._lock = threading.Lock()
        threading.Thread(target=self._follow, args=[descriptor], name="log", daemon=True).start()

    def _follow(self, descriptor: int) -> None:
        readable = select.poll()
        readable.register(descriptor, select.POLLIN)
        while readable.poll() and self.drain(whole=False):
            pass
        with self._lock:
            self._descriptor = None
            os.close(descriptor)

    def drain(self, *, whole: bool = True) -> bool:
        """Take in what has been written, with `whole` even half a line. False once every writer has gone."""
        with self._lock:
            data = None
            with suppress(BlockingIOError):
                data = b"" if self._descriptor is None else os.read(self._descriptor, 1024 * 1024)
            text = self._redraws.take(self._decoder.decode(data), time.monotonic()) if data else ""
            if whole or data == b"":
                text += self._redraws.flush()
            if text:
                self._tail.add(text)
            return data != b""
