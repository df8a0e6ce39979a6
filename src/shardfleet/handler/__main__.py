"""The handler process: load the user's code once, then run the shards that the consumer sends."""

import errno
import faulthandler
import os
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardfleet.handler import loading
from shardfleet.handler.calling import BadOutputError, require_output
from shardfleet.handler.command import CommandError
from shardfleet.handler.wire import Wire
from shardfleet.host.gpu.faults import cpu_fallback, gpu_fault
from shardfleet.model.errors import PermanentError, UsageError
from shardfleet.model.shard import Listener, Shard

REPORT_INTERVAL = 0.1


class _Reporter(Listener):
    """Passes reports on, a few times a second at most."""

    def __init__(self, wire: Wire) -> None:
        self.open = True  # a thread that the handler left running must not speak for the next shard
        self._wire = wire
        self._progress_due = 0.0
        self._counts_due = time.monotonic() + REPORT_INTERVAL
        self._saving = threading.Lock()

    def counted(self, counts: Mapping[str, float]) -> None:
        if self.open and (now := time.monotonic()) >= self._counts_due:
            self._counts_due = now + REPORT_INTERVAL
            self._wire.send("counts", counts)

    def progressed(self, done: float, total: float | None) -> None:
        if self.open and (now := time.monotonic()) >= self._progress_due:
            self._progress_due = now + REPORT_INTERVAL
            self._wire.send("progress", min(max(done / total, 0), 1) if total else None)

    def keep_checkpoint(self, path: Path, counts: Mapping[str, float]) -> None:
        with self._saving:
            if self.open:
                self._wire.send("checkpoint", str(path), counts)
                self._wire.next()


def _cause_of(error: BaseException) -> str:
    if isinstance(error, BadOutputError):
        return error.kind
    if isinstance(error, PermanentError):
        return "permanent"
    if fault := gpu_fault(error):
        return "oom" if fault == "oom" else "gpu_error"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "storage"
    return "exception"


def _handle(wire: Wire, handler: loading.Handler, task: dict[str, Any], checks: Any) -> bool:
    reporter = _Reporter(wire)
    shard = Shard(listener=reporter, **task)
    started = time.monotonic()
    try:
        handler(shard)
        seconds = time.monotonic() - started
        require_output(task["output"], shard._counts, checks)
        result: tuple[object, ...] = ("done", seconds, shard._counts)
    except BaseException as error:
        plain = isinstance(error, BadOutputError | CommandError)
        result = ("fault", _cause_of(error), str(error) if plain else loading.users_traceback(error))
    reporter.open = False
    if shard._scratch_used:
        shutil.rmtree(task["scratch"], ignore_errors=True)
    wire.send(*result)
    return result[0] == "done"


def _load(wire: Wire, settings: dict[str, Any]) -> loading.Handler | None:
    try:
        found = loading.find(
            settings["handler"], settings["command"], settings["arguments"], settings["base_dir"]
        )
        if settings["import_only"]:
            wire.send("loaded", found.code_hash)
            return None
        try:
            handler = loading.build(found.target, found.arguments)
        except (Exception, SystemExit) as error:
            raise loading.failed_to_load(settings["handler"], error) from error
        if settings["needs_gpu"] and (reason := cpu_fallback()):
            raise UsageError(
                f"The run requires a GPU, and the handler would run on the CPU: {reason}",
                "Install the GPU build of that library, or remove [requires].",
            )
    except UsageError as error:
        wire.send("load_failed", error.cause, error.fix, _cause_of(error.__cause__ or error) == "oom")
        return None
    wire.send("loaded", found.code_hash)
    return handler


def main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    del sys.argv[1:]  # some libraries parse it when they are imported
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    wire = Wire(connection)
    with suppress(EOFError, ConnectionError):
        _, settings = wire.next()
        os.chdir(settings["base_dir"])
        handler = _load(wire, settings)
        while handler is not None:
            _, token, deadline, tasks = wire.next()
            for left, task in zip(reversed(range(len(tasks))), tasks, strict=True):
                if not _handle(wire, handler, task, settings["checks"]):
                    break
                # The clock is read after the result is sent. A consumer that sees no result once the deadline
                # has passed therefore knows that the rest of the batch will not start.
                if left and time.monotonic() > deadline:
                    wire.send("stopped_early", token)
                    break


if __name__ == "__main__":
    main()
