"""A consumer's side of its handler process."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import psutil

from shardfleet.consumer.log_tail import LogTail, Pump
from shardfleet.handler.wire import Wire
from shardfleet.host.machine import MARKER, kill_marked
from shardfleet.model.errors import UsageError
from shardfleet.model.run import Run
from shardfleet.model.text import one_line
from shardfleet.model.units import show_duration

# Kills the handler's process group when its input closes, which happens however the consumer dies.
_WATCHDOG = ["/bin/sh", "-c", 'read _; kill -s KILL -- "-$1" 2>/dev/null', "shardfleet-watchdog"]


class HandlerExitError(Exception):
    pass


class LoadOutOfMemoryError(UsageError):
    pass


class HandlerProcess:
    def __init__(self, run: Run, owner: str, tail: LogTail, variables: Mapping[str, str | None]) -> None:
        self.code_hash = ""
        self._run = run
        self._owner = owner
        self._tail = tail
        self._closed = False
        merged = {**os.environ, **variables, MARKER: owner, "PYTHONUNBUFFERED": "1"}
        ours, theirs = socket.socketpair()
        log_in, log_out = os.pipe()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "shardfleet.handler",
                    str(theirs.fileno()),
                    one_line(run.name),
                ],
                stdin=subprocess.DEVNULL,
                stdout=log_out,
                stderr=log_out,
                pass_fds=[theirs.fileno()],
                env={name: value for name, value in merged.items() if value is not None},
                start_new_session=True,
            )
        os.close(log_out)
        self._watchdog = subprocess.Popen(
            [*_WATCHDOG, str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.pump = Pump(log_in, tail)
        self._wire = Wire(ours)
        self._readable = select.poll()
        self._readable.register(ours, select.POLLIN)

    def load(self, interrupted: Callable[[], bool], *, import_only: bool = False) -> bool:
        """False if it was interrupted."""
        run, position = self._run, self._tail.written
        settings = {
            "handler": run.handler,
            "command": run.command,
            "arguments": run.arguments,
            "checks": run.checks,
            "base_dir": run.base_dir,
            "needs_gpu": run.requires.needs_gpu,
            "import_only": import_only,
        }
        deadline = time.monotonic() + max(run.outage_patience, 3600)
        try:
            self.send("load", settings)
            while not (messages := self.receive(0.1)):
                if interrupted():
                    return False
                if time.monotonic() > deadline:
                    self.dump_stack()
                    raise HandlerExitError(
                        f"was still busy after {show_duration(max(run.outage_patience, 3600))}"
                    )
        except HandlerExitError as ending:
            if interrupted():
                return False
            raise UsageError(
                f"While loading, the handler process {ending}:\n{self._tail.since(position, 4000)}".rstrip(),
                "`shardfleet try` runs it in the foreground.",
            ) from None
        kind, *details = messages[0]
        if kind == "load_failed":
            cause, fix, out_of_memory = details
            raise (LoadOutOfMemoryError if out_of_memory else UsageError)(cause, fix)
        self.code_hash = details[0]
        return True

    @property
    def alive(self) -> bool:
        return not self._closed and self._process.poll() is None

    @property
    def was_terminated(self) -> bool:
        return self._process.returncode == -signal.SIGTERM

    def send(self, *message: object) -> None:
        with suppress(ConnectionError):  # `receive` reports the death
            self._wire.send(*message)

    def receive(self, timeout: float) -> list[list[Any]]:
        """Messages that arrive within `timeout`. Raises HandlerExitError once the process has ended."""
        try:
            if self._readable.poll(timeout * 1000):
                return self._wire.read()
            # Its own children may keep the socket open after it has died.
            if self.alive or self._readable.poll(0):
                return []
        except EOFError:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
        self.pump.drain()
        raise HandlerExitError(ending_of(self._process.returncode))

    def memory(self) -> int:
        """Resident bytes."""
        try:
            return int(psutil.Process(self._process.pid).memory_info().rss)
        except psutil.Error:
            return 0

    def dump_stack(self) -> None:
        """Have every thread's stack written to the log, even while the GIL is held."""
        before = self._tail.written
        self._process.send_signal(signal.SIGUSR1)
        for _ in range(20):
            seen = self._tail.written
            time.sleep(0.05)
            self.pump.drain()
            if before < seen == self._tail.written:
                return

    def close(self, patience: float = 0) -> None:
        """End it and everything that it started. With `patience`, an idle one may first exit by itself."""
        if self._closed:
            return
        self._closed = True
        children = []
        with suppress(psutil.Error):
            children = psutil.Process(self._process.pid).children(recursive=True)
        self._wire.socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._watchdog.communicate()
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        kill_marked(self._owner)
        with suppress(subprocess.TimeoutExpired):  # a process stuck in a driver cannot be hurried
            self._process.wait(10)
        self.pump.drain()


def ending_of(code: int | None) -> str:
    if code is None:
        return "closed its connection"
    if code >= 0:
        return f"exited with status {code}"
    name = next((number.name for number in signal.Signals if number == -code), f"signal {-code}")
    return f"was killed by {name}" + (
        " (often the kernel, when memory runs out)" if name == "SIGKILL" else ""
    )


def check_handler(run: Run) -> None:
    """Import the handler in a process of its own and check its params, without building it."""
    process = HandlerProcess(run, f"check-{os.urandom(6).hex()}", LogTail(lambda text: None), {})
    try:
        process.load(lambda: False, import_only=True)
    finally:
        process.close()
