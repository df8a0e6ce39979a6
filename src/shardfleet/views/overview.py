"""All that the page shows of a run. While the servers have it, a look costs the same for any number of shards."""

import heapq
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import MappingProxyType
from typing import Generic, NamedTuple, TypeVar

from shardfleet.output.pipeline import steps_of
from shardfleet.output.records import Target, records_of
from shardfleet.planning.identity import ledger_to_read
from shardfleet.queue.ledger.client import Ledger
from shardfleet.spec.errors import LedgerError, LedgerScriptError
from shardfleet.spec.failure import Failure, Fault
from shardfleet.spec.status import RunState, RunStatus
from shardfleet.spec.timeline import SLOWEST_KEPT, Timeline, joined
from shardfleet.views.failures import FailedItem, FailureGroup, grouped_by_error, receipts_with_failed_rows
from shardfleet.views.preview import Preview, preview
from shardfleet.views.status import looking_at

T = TypeVar("T")
_MOST_RECEIPTS = 50_000
_MOST_FAILED_ROWS = 100_000


class Overview(NamedTuple):
    at: float
    status: RunStatus
    timeline: Timeline
    groups: list[FailureGroup]
    faults: dict[tuple[str, str | None], Fault]  # by shard and row
    preview: Preview | None
    steps: "Mapping[str, Overview]" = MappingProxyType({})  # of a pipeline


class RestingCache(Generic[T]):
    """Caches one value by key. After computing it, it rests four times that long before it computes again."""

    def __init__(self) -> None:
        self._last: tuple[object, T] | None = None
        self._rest_until = 0.0

    def get(self, key: object, compute: Callable[[], T], *, urgent: bool = False) -> T:
        if self._last is not None:
            last_key, value = self._last
            is_resting = not urgent and time.monotonic() < self._rest_until
            if key == last_key or is_resting:
                return value
        started = time.monotonic()
        value = compute()
        self._last = (key, value)
        self._rest_until = time.monotonic() + 4 * (time.monotonic() - started)
        return value


class OverviewReader:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._records = records_of(target)
        self._steps: dict[str, OverviewReader] = {}
        self._stored: RestingCache[Timeline] = RestingCache()
        self._failures: RestingCache[list[Failure]] = RestingCache()
        self._failed_rows: RestingCache[list[tuple[FailedItem, Fault | None]]] = RestingCache()
        self._preview: RestingCache[Preview | None] = RestingCache()

    def look(self) -> Overview:
        with looking_at(self._target) as (status, server):
            if not status.steps:
                return self._overview(status, server)
            for name, step in steps_of(self._target).items():
                self._steps.setdefault(name, OverviewReader(step))
            steps = {name: self._steps[name]._overview(step, server) for name, step in status.steps.items()}
        return Overview(time.time(), status, Timeline(), [], {}, None, steps)

    def _overview(self, status: RunStatus, server: Ledger | None) -> Overview:
        at = time.time()
        live = Timeline()
        if status.state == RunState.UNPUBLISHED:
            return Overview(at, status, live, [], {}, None)
        with suppress(LedgerError, LedgerScriptError):
            if ledger := ledger_to_read(self._records, server):
                live = ledger.timeline()

        phase = (status.run_id, status.state)
        stored = self._stored.get(phase, lambda: self._stored_timeline(status), urgent=status.ended)
        # Past a hundred, the status holds another sample each time.
        failures = self._failures.get((phase, status.shards.failed), lambda: status.failures, urgent=True)
        failed_rows = self._failed_rows.get(
            (phase, status.counts.get("rows_failed")),
            lambda: list(islice(self._rows_left_out(status), _MOST_FAILED_ROWS)),
            urgent=status.ended,
        )
        doublings = status.shards.done.bit_length()
        first_rows = self._preview.get(
            (phase, doublings), lambda: self._first_rows(status), urgent=status.ended
        )
        failed: list[tuple[FailedItem, Fault | None]] = [
            (FailedItem(one.shard, None, one.summary), one) for one in failures
        ]
        failed += failed_rows
        faults = {(item.shard, item.row): fault for item, fault in failed if fault}
        groups = grouped_by_error(item for item, _ in failed)
        return Overview(at, status, joined(stored, live), groups, faults, first_rows)

    def _first_rows(self, status: RunStatus) -> Preview | None:
        if not status.shards.done:
            return None
        return preview(self._records, complete=status.state == RunState.COMPLETE)

    def _stored_timeline(self, status: RunStatus) -> Timeline:
        if timeline := self._records.timeline():
            return timeline
        is_readable = status.state == RunState.COMPLETE and status.shards.done <= _MOST_RECEIPTS
        receipts = self._records.final_receipts() if is_readable else ()
        timed = ((one["id"], one["seconds"]) for one in receipts if one["seconds"] is not None)
        return Timeline(slowest=heapq.nlargest(SLOWEST_KEPT, timed, key=lambda pair: pair[1]))

    def _rows_left_out(self, status: RunStatus) -> Iterator[tuple[FailedItem, Fault | None]]:
        if not status.counts.get("rows_failed") or status.shards.done > _MOST_RECEIPTS:
            return
        for receipt in receipts_with_failed_rows(self._records):
            traced, traceback = receipt.get("row_traceback", (None, ""))
            for row, error in receipt["failed_rows"]:
                yield (
                    FailedItem(receipt["id"], row, error),
                    Fault(cause="rows", error=traceback) if row == traced else None,
                )
