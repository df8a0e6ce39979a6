"""Calling a row handler with each batch: on the thread that built it, on several threads, or as asyncio tasks."""

import asyncio
import inspect
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakSet

import async_timeout
import pyarrow as pa

from shardfleet.quota.handler_quota import HandlerQuota
from shardfleet.rows import pace
from shardfleet.rows.call_cost import cost_of_call
from shardfleet.rows.faults import RowFault, fault_from
from shardfleet.rows.flow import Flow
from shardfleet.rows.items import Batch, Items, copies_of, item_at
from shardfleet.rows.results import Results, copy_of_result, results_of, seconds_waited_for_cards, weight_of
from shardfleet.rows.stages import start_thread
from shardfleet.spec.backoff import delay, jittered
from shardfleet.spec.errors import CallError, RetryLater
from shardfleet.spec.receipt import Counts
from shardfleet.spec.run import Run
from shardfleet.tables.casts import concatenated
from shardfleet.tables.from_python import to_array
from shardfleet.tables.media import with_files_read
from shardfleet.tables.tar_writing import is_named_like_media
from shardfleet.usercode.torch_threads import TorchModes

_MOST_NOTICES = 20
# A call that the quota has stopped stays in its slot, until its shard has saved its rows and ended.
_LOOK_AGAIN = 0.1


def backoff(tries: int) -> float:
    """Return the seconds to wait before calling again with a batch that has failed `tries` times."""
    return jittered(delay(tries, first=0.25, most=30))


def _record_batch(parts: Sequence[Items]) -> pa.RecordBatch:
    """Join items into one Arrow batch. Raises MisfitError if they have no type in common, which halves the batch."""
    if all(type(part.values) is list for part in parts):
        return _batch_of_rows(_items_of(parts))
    batches = [_batch_of_rows(part.values) if type(part.values) is list else part.values for part in parts]
    if all(batch.schema == batches[0].schema for batch in batches):
        return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
    tables = [dict(zip(batch.schema.names, batch.columns, strict=True)) for batch in batches]
    columns = {}
    for name in dict.fromkeys(chain.from_iterable(tables)):
        pieces = [table.get(name, pa.nulls(len(batch))) for table, batch in zip(tables, batches, strict=True)]
        columns[name] = concatenated(pieces)
    return pa.record_batch(columns)


def _batch_of_rows(rows: Sequence[dict[str, Any]]) -> pa.RecordBatch:
    names = dict.fromkeys(chain.from_iterable(rows))
    if not names:
        return pa.RecordBatch.from_struct_array(pa.array(rows))
    return pa.record_batch({name: to_array([row.get(name) for row in rows]) for name in names})


def _items_of(parts: Sequence[Items]) -> list[Any]:
    if len(parts) == 1:
        return copies_of(parts[0].values)
    return [item for part in parts for item in copies_of(part.values)]


class Caller:
    def __init__(
        self,
        flow: Flow,
        target: Callable[[Any], Any],
        run: Run,
        after_call: Callable[[], None],
        quota: HandlerQuota,
    ) -> None:
        self._quota = quota
        self._media = run.rows.media
        self._writes_tars = run.suffix == ".tar"
        self._flow = flow
        self._target = target
        self._after_call = after_call
        self._each = run.each
        self._slots = run.concurrency
        self._timeout = None if run.llm else run.rows.timeout  # which times each request itself
        self._as_arrow = run.rows.batch_as == "arrow"
        self._modes = TorchModes(self._slots)
        self._reported: set[str] = set()
        needs_care_for_each_row = run.is_paid or quota.limits.names or self._timeout
        returns_files = self._media or self._writes_tars
        self._may_group_rows = (
            run.each == "row" and self._slots == 1 and not (needs_care_for_each_row or returns_files)
        )

    def _argument_for(self, batch: Batch) -> Any:
        if self._as_arrow:
            return _record_batch(batch.parts)
        values = _items_of(batch.parts)
        return values if self._each == "batch" else values[0]

    def _returned(self, batch: Batch, returned: Any, began: float, *, is_a_group: bool = False) -> Results:
        ended = time.monotonic()
        if inspect.iscoroutine(returned):
            returned.close()
            raise CallError(
                "recipe", "The handler returned a coroutine.", "Make it, and any wrapper, `async def`."
            )
        self._after_call()
        waited = seconds_waited_for_cards()
        if self._each == "row" and not is_a_group:
            returned = [copy_of_result(returned)]
        results = results_of(returned, batch.items, self._each)
        ended += seconds_waited_for_cards() - waited  # a call only queues its kernels
        if self._media or self._writes_tars:
            self._read_files(results)
        faults = self._faults_among(results, batch) if results.exceptions else {}
        self._flow.succeeded(batch, results, faults, weight_of(results.columns), began, ended)
        return results

    def _read_files(self, results: Results) -> None:
        """Now, since the next call may write to the same path."""
        for name, column in results.columns.items():
            if name in self._media or (self._writes_tars and is_named_like_media(name)):
                results.columns[name] = with_files_read(column)

    def _faults_among(self, results: Results, batch: Batch) -> dict[int, RowFault]:
        """Return a fault for each exception that the handler returned in place of a result, by position."""
        errors = {position: error for position, error in results.exceptions.items() if error is not None}
        if not errors:
            return {}
        waits = [error.seconds or 1 for error in errors.values() if isinstance(error, RetryLater)]
        if waits:
            self._quota.gate.pause(max(waits))
        items = _items_of(batch.parts)
        detail = self._flow.options.fault_detail
        return {
            position: fault_from(error, "call", items[position], detail) for position, error in errors.items()
        }

    def _raised(self, batch: Batch, error: BaseException) -> None:
        if isinstance(error, CallError):
            fault = RowFault(str(error), error.kind)
        else:
            first_item = item_at(batch.parts[0].values, 0)
            fault = fault_from(error, "call", first_item, self._flow.options.fault_detail)
        if batch.items > 1 and fault.stage:
            self._report_halving(batch, fault, error)
        self._flow.failed(batch, fault)

    def _report_halving(self, batch: Batch, fault: RowFault, error: BaseException) -> None:
        """Say that a batch is tried in halves, once for each kind of error."""
        kind = f"{fault.cause} {type(error)}"
        if kind in self._reported or len(self._reported) >= _MOST_NOTICES:
            return
        self._reported.add(kind)
        why = "did not fit on the card" if fault.cause == "oom" else "raised"
        print(f"A batch of {batch.items} {why}, and is tried in halves: {fault.summary}", file=sys.stderr)

    def _timeout_error(self) -> TimeoutError:
        return TimeoutError(f"The call took longer than `timeout` in [rows] ({self._timeout:g}s).")

    def call_until_stopped(self) -> None:
        """Call on one thread for each slot. This thread is the first, since it built the model and has its settings."""
        self._flow.groups_quick_rows = self._may_group_rows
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
                self._call_in_its_turn(batch)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                while error is self._quota.error and not self._is_unwanted(batch):
                    time.sleep(_LOOK_AGAIN)
                self._raised(batch, error)

    def _call_in_its_turn(self, batch: Batch) -> None:
        is_a_group = self._each == "row" and batch.items > 1
        call = partial(self._call_with_each_row if is_a_group else self._call, batch)
        self._quota.call(call, partial(self._cost_of, batch), batch.items, partial(self._is_unwanted, batch))

    def _call(self, batch: Batch) -> Results:
        began = time.monotonic()
        given = self._argument_for(batch)
        call = self._call_with_timeout if self._timeout else self._target
        return self._returned(batch, call(given), began)

    def _call_with_each_row(self, group: Batch) -> Results:
        """Stop at a row that raises, or if the rows turn out to be slow. The rest go back to the queue."""
        began = time.monotonic()
        deadline = began + 10 * pace.GROUP_SECONDS
        returned = []
        target, clock = self._target, time.monotonic  # looking them up would show, with such quick rows
        for row in _items_of(group.parts):
            try:
                returned.append(copy_of_result(target(row)))
            except (Exception, SystemExit) as error:
                returned.append(error)
                break
            if clock() > deadline:
                break
        called, rest = group.cut(len(returned))
        results = self._returned(called, returned, began, is_a_group=True)
        if rest.items:
            self._flow.put_back(rest)
        return results

    def _cost_of(self, batch: Batch, results: Results) -> Counts:
        return cost_of_call(self._quota.limits.names, batch, results)

    def _is_unwanted(self, batch: Batch) -> bool:
        return batch.shard_rows.dropped or not self._flow.serving

    def _call_with_timeout(self, given: Any) -> Any:
        """Call on a new thread. A thread cannot be stopped, so one that is late is abandoned."""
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
        """Keep one task running for each slot, for a handler that is `async def`."""
        flow = self._flow
        loop = asyncio.get_running_loop()
        news = asyncio.Event()
        tasks: dict[asyncio.Task[None], Batch] = {}
        cancelled: WeakSet[asyncio.Task[None]] = WeakSet()

        def fill_slots() -> None:
            while len(tasks) < self._slots:
                batch = flow.next_batch(wait=False)
                if batch is None:
                    return
                task = loop.create_task(self._await(batch))
                tasks[task] = batch
                task.add_done_callback(on_done)

        def on_done(task: asyncio.Task[None]) -> None:
            batch = tasks.pop(task)
            if task.cancelled():
                flow.failed(batch, None)
            fill_slots()

        def wake() -> None:
            if not news.is_set():
                loop.call_soon_threadsafe(news.set)

        flow.on_batch = wake
        drops_seen = flow.drops
        try:
            while flow.serving:
                fill_slots()
                if flow.drops != drops_seen:
                    drops_seen = flow.drops
                    for task, batch in list(tasks.items()):
                        if batch.shard_rows.dropped and task not in cancelled:
                            cancelled.add(task)  # only once, since it may go on to wait for its bill
                            task.cancel()
                await news.wait()
                news.clear()
        finally:
            flow.on_batch = lambda: None
            for task in tasks:
                task.cancel()

    async def _await(self, batch: Batch) -> None:
        try:
            if batch.tries:
                await asyncio.sleep(backoff(batch.tries))
            call = partial(self._await_call, batch)
            await self._quota.awaited(call, partial(self._cost_of, batch), batch.items)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and self._is_unwanted(batch):
                raise
            while error is self._quota.error and not self._is_unwanted(batch):
                await asyncio.sleep(_LOOK_AGAIN)
            self._raised(batch, error)

    async def _await_call(self, batch: Batch) -> Results:
        began = time.monotonic()
        deadline = None
        try:
            async with async_timeout.timeout(self._timeout) as deadline:
                returned = await self._target(self._argument_for(batch))
        except (Exception, asyncio.CancelledError):
            timed_out = deadline is not None and deadline.expired
            if timed_out:
                raise self._timeout_error() from None
            raise
        return self._returned(batch, returned, began)
