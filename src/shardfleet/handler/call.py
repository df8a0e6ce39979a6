"""One call of the handler: its Shard, its reports, and its result."""

import os
import shutil
import socket
import time
from collections.abc import Callable, Container, Mapping
from pathlib import Path

from shardfleet.handler import wire
from shardfleet.handler.link import Link
from shardfleet.handler.output import OutputGuard
from shardfleet.handler.strays import StrayFiles
from shardfleet.spec.errors import CallError
from shardfleet.spec.shard import Shard, ShardListener
from shardfleet.usercode.command import CommandError
from shardfleet.usercode.handler import Handler
from shardfleet.usercode.printing import PRINTING_FOR
from shardfleet.usercode.setup import HandlerSetup
from shardfleet.usercode.tracebacks import cause_of, users_traceback

REPORT_INTERVAL = 0.1


class RunningCall(ShardListener):
    """`with call as shard: ...` around the user's code, whether that is awaited or not."""

    def __init__(
        self,
        link: Link,
        handler: Handler,
        setup: HandlerSetup,
        request: wire.CallRequest,
        cancelled: Container[int],
        strays: StrayFiles,
        ends_batch: bool,
    ) -> None:
        self.succeeded = False
        self._link = link
        self._handler = handler
        self._setup = setup
        self._request = request
        self._cancelled = cancelled
        self._strays = strays
        self._ends_batch = ends_batch
        self._open = True  # a thread that the handler left running must not speak for a shard that has ended
        self._started = time.monotonic()
        self._progress_due = self._spent_due = 0.0
        self._counts_due = self._started + REPORT_INTERVAL

    def __enter__(self) -> Shard:
        request = self._request
        if self._setup.concurrency > 1:
            PRINTING_FOR.set(request.call)
        self._shard = Shard(
            id=request.id,
            inputs=request.inputs,
            output=request.output,
            scratch=request.scratch,
            fields=request.fields,
            listener=self,
            attempt=request.attempt,
            oom_count=request.oom_count,
            checkpoint=request.checkpoint,
            counts=request.counts,
            spec=request.shard,
        )
        self._output = OutputGuard(request.output, is_folder=self._setup.writes == "folder")
        self._strays.begin(request.call)
        return self._shard

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if self._shard._in_forked_child:  # it has left the handler, and the result is not its to give
            code = error.code if isinstance(error, SystemExit) else error
            os._exit(code if isinstance(code, int) else int(code is not None))
        result = self._result() if error is None else self._failure(error)
        self._open = False
        self.succeeded = isinstance(result, wire.Done)
        is_swept_later = self.succeeded and not self._ends_batch
        self._strays.end(self._request.call, self._request.output if is_swept_later else None)
        if self._setup.concurrency > 1:
            PRINTING_FOR.set(None)
        os.fchdir(self._handler.folder)
        if self._shard._scratch_used:
            shutil.rmtree(self._request.scratch, ignore_errors=True)
        self._link.send(result)
        return True

    def _result(self) -> wire.Report:
        seconds = round(time.monotonic() - self._started, 6)
        try:
            counts = self._shard._totals()
            self._output.finish(counts, self._setup.checks)
            sealed = self._output.seal()
            # Once to a batch, since listing the folder would cost more than such short shards do.
            strays = self._strays.sweep(self._request.output) if self._ends_batch else 0
            if strays:
                self._shard._report["strays"] = strays
        except Exception as error:
            return self._failure(error)
        return wire.Done(self._request.call, seconds, counts, "", self._shard._report or None, sealed)

    def _failure(self, error: BaseException) -> wire.Report:
        self._output.abandon()
        # Looked at here and now, since a disk may be back by the time that the consumer looks.
        cause = cause_of(error) if os.path.isdir(os.path.dirname(self._request.output)) else "storage"
        trouble = self._handler.sidecar.trouble() if self._handler.sidecar else None
        if trouble:
            return wire.Raised(self._request.call, "sidecar", trouble)
        plain = isinstance(error, CallError | CommandError)
        return wire.Raised(self._request.call, cause, str(error) if plain else users_traceback(error))

    def counted(self, counts: Mapping[str, float]) -> None:
        now = time.monotonic()
        if self._open and now >= self._counts_due:
            self._counts_due = now + REPORT_INTERVAL
            self._link.send(wire.Counted(self._request.call, dict(counts)))

    def progressed(self, done: float, total: float | None) -> None:
        now = time.monotonic()
        if self._open and now >= self._progress_due:
            self._progress_due = now + REPORT_INTERVAL
            fraction = min(max(done / total, 0), 1) if total else None
            self._link.send(wire.Progressed(self._request.call, fraction))

    @property
    def cancelled(self) -> bool:
        return self._request.call in self._cancelled

    def make_way(self) -> None:
        self._link.send(wire.MadeWay(self._request.call))

    def spent(self, drain: Callable[[], dict[str, float]], *, at_once: bool = False) -> None:
        now = time.monotonic()
        if now >= self._spent_due or at_once:
            self._spent_due = now + 2 * REPORT_INTERVAL
            self._link.send(wire.Spent(drain()))

    def keep_checkpoint(self, path: Path, counts: Mapping[str, float]) -> None:
        if self._open:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as reply:
                reply.bind("")
                self._link.send(
                    wire.SaveCheckpoint(self._request.call, str(path), dict(counts), reply.getsockname())
                )
                reply.recv(1)
