"""Grouping items into batches, and queueing those for the handler. `Flow` calls it with its lock held."""

from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter

from shardfleet.rows import pace
from shardfleet.rows.faults import RowFault, fails_any_row
from shardfleet.rows.items import Batch, ShardRows
from shardfleet.rows.options import FlowOptions


class Batcher:
    """`on_queued` is told how many batches were added, each time that some are."""

    def __init__(self, options: FlowOptions, on_queued: Callable[[int], None]) -> None:
        self._options = options
        self._on_queued = on_queued
        self.batches = deque[Batch]()
        self._queued_items = 0
        self._queued_bytes = 0
        self._size = pace.BatchSize(wanted=options.batch_size, now=options.batch_size)
        self.seconds_per_item: float | None = None
        self.items_ahead = pace.items_ahead(options.batch_size, options.slots, None, sorts=options.sorts)

    @property
    def batch_size(self) -> int:
        return self._size.wanted

    def regroup_rows(self) -> None:
        """For a handler that takes one row: make its batches as large as its pace allows."""
        if self.seconds_per_item is not None:
            self._size.wanted = self._size.now = pace.rows_in_a_group(self.seconds_per_item)

    def has_room(self) -> bool:
        if not self.batches:
            return True
        return self._queued_items < self.items_ahead and self._queued_bytes < pace.READY_BYTES

    def is_pool_full(self, shard_rows: ShardRows) -> bool:
        """Whether a shard has enough items for a batch, or for a round of sorting by size."""
        wanted = self.batch_size
        if self._options.sorts and shard_rows.pool_bytes < pace.READY_BYTES:
            wanted *= pace.SORTED_BATCHES
        return shard_rows.pool_items >= wanted

    def batch_pool(self, shard_rows: ShardRows, *, flush: bool) -> None:
        """Queue a shard's pool as batches. A last, short one stays in the pool unless `flush`."""
        size = self.batch_size
        if self._options.sorts:
            # The batch that is least likely to fit comes first.
            shard_rows.pool.sort(key=attrgetter("size"), reverse=True)
        batches = Batch(shard_rows, shard_rows.pool, shard_rows.pool_items, shard_rows.pool_bytes).split(size)
        rest = Batch(shard_rows, [], 0)
        if not flush and batches[-1].items != size:
            rest = batches.pop()
        shard_rows.pool = list(rest.parts)
        shard_rows.pool_items = rest.items
        shard_rows.pool_bytes = rest.weight
        self.queue(batches, first=shard_rows.is_probe)

    def queue(self, batches: Sequence[Batch], *, first: bool) -> None:
        if first:
            self.batches.extendleft(reversed(batches))
        else:
            self.batches.extend(batches)
        for batch in batches:
            self._queued_items += batch.items
            self._queued_bytes += batch.weight
        self._on_queued(len(batches))

    def pop(self) -> Batch:
        batch = self.batches.popleft()
        self._queued_items -= batch.items
        self._queued_bytes -= batch.weight
        return batch

    def shrink_to_fit(self, batch: Batch) -> Batch:
        """Return as much of a batch as the card now takes, and queue the rest."""
        if batch.items <= self._size.now:
            return batch
        first, *rest = batch.split(self._size.now)
        self.queue(rest, first=True)
        return first

    def note_success(self, batch: Batch, seconds: float) -> None:
        """Learn the handler's pace, and what fits on the card, from a call that took `seconds`."""
        options = self._options
        latest = seconds / batch.items
        average = self.seconds_per_item or latest
        self.seconds_per_item = average + (latest - average) / (4 * options.slots)
        self.items_ahead = pace.items_ahead(
            self.batch_size, options.slots, self.seconds_per_item, sorts=options.sorts
        )
        shard_rows = batch.shard_rows
        if shard_rows.batch_size is None or self._size.now < shard_rows.batch_size:
            shard_rows.batch_size = self._size.now
        self._size.fitted()

    def retry(self, batch: Batch, fault: RowFault) -> bool:
        """Queue a failed batch again, whole or in halves. Return False if its items have failed for good."""
        if fault.is_a_wait:
            self.queue([batch], first=True)
            return True
        may_pass_later = fault.cause == "exception" and not fault.missing_key
        if may_pass_later and batch.tries < self._options.retries:
            self.queue([batch._replace(tries=batch.tries + 1)], first=True)
            return True
        is_oom = fault.cause == "oom"
        if batch.items > 1 and not fails_any_row(fault):
            if is_oom:
                batch = batch._replace(fit_before=batch.fit_before or self._size.now)
                self._size.did_not_fit(batch.items)
            halves = batch._replace(tries=0).split((batch.items + 1) // 2)
            self.queue(halves, first=True)
            return True
        if is_oom and batch.fit_before:
            # This item is what did not fit, so the batch size was not too large.
            self._size.now = batch.fit_before
            batch.shard_rows.batch_size = None
        return False
