"""Running the calls that the consumer sends: on the main thread, on several, or as tasks."""

import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import FrameType
from typing import Any

from shardfleet.handler import wire
from shardfleet.handler.call import RunningCall
from shardfleet.handler.link import Link
from shardfleet.handler.strays import StrayFiles
from shardfleet.usercode.handler import Handler
from shardfleet.usercode.setup import HandlerSetup
from shardfleet.usercode.torch_threads import Mode, TorchModes
from shardfleet.usercode.watcher import Watcher

_MOST_OVERLAPPING = 4096  # the row pipeline sets its own, lower limit


class CallServer:
    """`serve` raises EOFError when the consumer has no more to send."""

    def __init__(self, link: Link, handler: Handler, setup: HandlerSetup, watcher: Watcher) -> None:
        self._watcher = watcher
        self._link = link
        self._handler = handler
        self._setup = setup
        self._cancelled: set[int] = set()
        self._strays = StrayFiles()
        # A row handler's calls are made on the pipeline's own threads.
        self._pool_modes: Mode = nullcontext if setup.rows else TorchModes(setup.concurrency).applied

    def serve(self) -> None:
        if self._setup.concurrency > 1:
            self._link.attribute_prints()
        if self._handler.is_async:
            self._handler.complete(self._serve_tasks())
        most = _MOST_OVERLAPPING if self._setup.rows else self._setup.concurrency
        with ThreadPoolExecutor(most, thread_name_prefix="shard") as pool:
            self._handler.while_calling(lambda: self._serve_threads(pool if most > 1 else None))

    def _serve_threads(self, pool: ThreadPoolExecutor | None) -> None:
        while True:
            for order in self._link.receive():
                if isinstance(order, wire.Cancel):
                    self._cancelled.add(order.call)
                elif isinstance(order, wire.Start) and pool:
                    pool.submit(self._run, order, self._pool_modes)
                elif isinstance(order, wire.Start):
                    self._run(order)

    def _calls(self, start: wire.Start) -> Iterator[RunningCall]:
        for position, request in enumerate(start.requests):
            # The clock is read after the last result is sent. A consumer that has seen no result once the
            # deadline has passed therefore knows that the rest will not start.
            if position and time.monotonic() > start.deadline:
                self._link.send(wire.Skipped(request.call))
                return
            is_last = request is start.requests[-1]
            call = RunningCall(
                self._link, self._handler, self._setup, request, self._cancelled, self._strays, is_last
            )
            yield call
            if not call.succeeded:
                return

    def _run(self, start: wire.Start, modes: Mode = nullcontext) -> None:
        for call in self._calls(start):
            with call as shard, self._watcher.calling(shard.inputs), modes():
                self._handler(shard)

    async def _await(self, start: wire.Start) -> None:
        for call in self._calls(start):
            with call as shard, self._watcher.calling(shard.inputs):
                await self._handler.awaited(shard)

    async def _serve_tasks(self) -> None:
        import asyncio  # slow to import, and most handlers have no use for it

        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        tasks: dict[asyncio.Task[None], wire.Start] = {}

        def tasks_of(call: int) -> list[asyncio.Task[None]]:
            return [task for task, start in tasks.items() if any(one.call == call for one in start.requests)]

        while True:
            loop.add_reader(self._link.socket, readable.set)
            await readable.wait()
            loop.remove_reader(self._link.socket)
            readable.clear()
            for order in self._link.receive():
                if isinstance(order, wire.Start):
                    task = loop.create_task(self._await(order))
                    tasks[task] = order
                    task.add_done_callback(tasks.pop)
                elif isinstance(order, wire.Cancel):
                    for task in tasks_of(order.call):
                        loop.call_soon(task.cancel)  # after its first step, or it would end with no report
                elif isinstance(order, wire.Trace):
                    for task in tasks_of(order.call):
                        print(f"{wire.TRACED}\n{_awaited_frames(task.get_coro())}", end="")


def _awaited_frames(coroutine: Any) -> str:
    frames: list[tuple[FrameType, int]] = []
    while True:
        coroutine = getattr(coroutine, "cr_await", None)
        frame = getattr(coroutine, "cr_frame", None)
        if frame is None:
            return "".join(traceback.StackSummary.extract(iter(frames)).format())
        frames.append((frame, frame.f_lineno))
