"""The calls of a row handler: on the thread that built it, on several, or as tasks."""

import asyncio
import inspect
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import chain
from typing import Any

import async_timeout
import pyarrow as pa

from shardfleet.rows.faults import RowFault, fault_from
from shardfleet.rows.flow import Flow
from shardfleet.rows.items import Batch, Items, copies_of, item_at
from shardfleet.rows.results import results_of, seconds_waited_for_cards, weight_of
from shardfleet.rows.stages import start_thread
from shardfleet.spec.backoff import delay, jittered
from shardfleet.spec.errors import CallError
from shardfleet.spec.run import Run
from shardfleet.tables.casts import concatenated
from shardfleet.tables.from_python import to_array
from shardfleet.usercode.torch_threads import TorchModes

_MOST_NOTICES = 20


def backoff(tries: int) -> float:
    """Return the seconds to wait before calling again with a batch that has failed `tries` times."""
    return jittered(delay(tries, first=0.25, most=30))


def _record_batch(parts: Sequence[Items]) -> pa.RecordBatch:
    """Raises MisfitError if the rows have no type in common. The batch is then halved, like any that raises."""
    if all(type(part.values) is list for part in parts):
        return _batch_of_rows(_items_of(parts))
    batches = [_batch_of_rows(part.values) if type(part.values) is list else part.values for part in parts]
    if all(batch.schema == batches[0].schema for batch in batches):
        return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
    tables = [dict(zip(batch.schema.names, batch.columns, strict=True)) for batch in batches]
    columns = {
        name: concatenated(
            [table.get(name, pa.nulls(len(batch))) for table, batch in zip(tables, batches, strict=True)]
        )
        for name in dict.fromkeys(chain.from_iterable(tables))
    }
    return pa.record_batch(columns)


def _batch_of_rows(rows: Sequence[dict[str, Any]]) -> pa.RecordBatch:
    names = dict.fromkeys(chain.from_iterable(rows))
    if not names:
        return pa.RecordBatch.from_struct_array(pa.array(rows))
    return pa.record_batch({name: to_array([row.get(name) for row in rows]) for name in names})


def _items_of(parts: Sequence[Items]) -> list[Any]:
    return (
        copies_of(parts[0].values)
        if len(parts) == 1
        else [item for part in parts for item in copies_of(part.values)]
    )


class Caller:
    def __init__(
        self, flow: Flow, target: Callable[[Any], Any], run: Run, after_call: Callable[[], None]
    ) -> None:
        self._flow, self._target, self._each, self._slots = flow, target, run.each, run.concurrency
        self._timeout, self._as_arrow = run.rows.timeout, run.rows.batch_as == "arrow"
        self._after_call, self._modes = after_call, TorchModes(self._slots)
        self._reported: set[str] = set()

    def _argument_for(self, batch: Batch) -> Any:
        if self._as_arrow:
            return _record_batch(batch.parts)
        values = _items_of(batch.parts)
        return values if self._each == "batch" else values[0]

    def _returned(self, batch: Batch, returned: Any, began: float) -> None:
        ended = time.monotonic()
        if inspect.iscoroutine(returned):
            returned.close()
            raise CallError(
                "recipe", "The handler returned a coroutine.", "Make it, and any wrapper, `async def`."
            )
        self._after_call()
        waited = seconds_waited_for_cards()
        results = results_of(returned, batch.items, self._each)
        ended += seconds_waited_for_cards() - waited  # a call only queues its kernels
        items = (
            _items_of(batch.parts) if any(error is not None for error in results.exceptions.values()) else []
        )
        faults = {
            position: fault_from(error, "call", items[position], self._flow.options.fault_detail)
            for position, error in results.exceptions.items()
            if error is not None
        }
        self._flow.succeeded(batch, results, faults, weight_of(results.columns), began, ended)

    def _raised(self, batch: Batch, error: BaseException) -> None:
        if isinstance(error, CallError):
            fault = RowFault(str(error), error.kind)
        else:
            fault = fault_from(
                error, "call", item_at(batch.parts[0].values, 0), self._flow.options.fault_detail
            )
        kind = f"{fault.cause} {type(error)}"
        if (
            batch.items > 1
            and fault.stage
            and kind not in self._reported
            and len(self._reported) < _MOST_NOTICES
        ):
            self._reported.add(kind)
            why = "did not fit on the card" if fault.cause == "oom" else "raised"
            print(
                f"A batch of {batch.items} {why}, and is tried in halves: {fault.summary}",
                file=sys.stderr,
            )
        self._flow.failed(batch, fault)

    def _timeout_error(self) -> TimeoutError:
        return TimeoutError(f"The call took longer than `timeout` in [rows] ({self._timeout:g}s).")

    def call_until_stopped(self) -> None:
        """The first slot is this thread, which built the model and has whatever that set for it."""
        for _ in range(self._slots - 1):
            start_thread("call", self._call_batches_in_torch_modes)
        self._call_batches()

    def _call_batches_in_torch_modes(self) -> None:
        with self._modes.applied():
            self._call_batches()

    def _call_batches(self) -> None:
        while batch := self._flow.next_batch(wait=True):
            try:
                if batch.tries:
                    time.sleep(backoff(batch.tries))
                began, given = time.monotonic(), self._argument_for(batch)
                self._returned(
                    batch, self._call_with_timeout(given) if self._timeout else self._target(given), began
                )
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                self._raised(batch, error)

    def _call_with_timeout(self, given: Any) -> Any:
        """A thread cannot be stopped, so one that is late is left to itself."""
        outcome: Future[Any] = Future()

        def call() -> None:
            try:
                with self._modes.applied():
                    returned = self._target(given)
                outcome.set_result(returned)
            except BaseException as error:
                outcome.set_exception(error)

        start_thread("timed call", call).join(self._timeout)
        if not outcome.done():
            raise self._timeout_error()
        return outcome.result()

    async def await_until_stopped(self) -> None:
        loop, news, flow = asyncio.get_running_loop(), asyncio.Event(), self._flow
        tasks: dict[asyncio.Task[None], Batch] = {}

        def fill(ended: asyncio.Task[None] | None = None) -> None:
            if ended is not None and (batch := tasks.pop(ended)) and ended.cancelled():
                flow.failed(batch, None)
            while len(tasks) < self._slots and (taken := flow.next_batch(wait=False)):
                tasks[task := loop.create_task(self._await(taken))] = taken
                task.add_done_callback(fill)

        def tell() -> None:
            if not news.is_set():
                loop.call_soon_threadsafe(news.set)

        flow.on_batch, drops = tell, flow.drops
        try:
            while flow.serving:
                fill()
                if drops != (drops := flow.drops):
                    for task in [task for task, batch in tasks.items() if batch.shard_rows.dropped]:
                        task.cancel()
                await news.wait()
                news.clear()
        finally:
            flow.on_batch = lambda: None
            for task in tasks:
                task.cancel()

    async def _await(self, batch: Batch) -> None:
        deadline = None
        try:
            if batch.tries:
                await asyncio.sleep(backoff(batch.tries))
            began = time.monotonic()
            async with async_timeout.timeout(self._timeout) as deadline:
                returned = await self._target(self._argument_for(batch))
            self._returned(batch, returned, began)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and (
                batch.shard_rows.dropped or not self._flow.serving
            ):
                raise
            self._raised(batch, self._timeout_error() if deadline and deadline.expired else error)  # type: ignore[truthy-function]
