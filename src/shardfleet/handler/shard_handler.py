"""A handler of whole shards, whose calls go through the quota."""

import shutil
import time
from functools import partial
from typing import TYPE_CHECKING

from shardfleet.handler.strays import remove
from shardfleet.quota.handler_quota import HandlerQuota
from shardfleet.spec.errors import CallError, RetryLater
from shardfleet.spec.quota_keys import CALLS
from shardfleet.spec.receipt import Counts
from shardfleet.spec.shard import Shard
from shardfleet.text.display import one_line
from shardfleet.usercode.handler import Handler, ImportedHandler

if TYPE_CHECKING:
    from shardfleet.usercode.sidecar import SidecarProcess


class ShardHandler(Handler):
    def __init__(self, found: ImportedHandler, sidecar: "SidecarProcess | None", quota: HandlerQuota) -> None:
        self._quota = quota
        with quota.building():
            super().__init__(found, sidecar)

    def __call__(self, shard: Shard) -> None:
        if self.is_async:
            self.complete(self.awaited(shard))
            return
        try:
            self._quota.call(
                partial(self._call_once, shard, dict(shard._counts)),
                self._require_counted,
                1,
                lambda: shard._listener.cancelled,
                _WaitReport(shard, self._quota.slots),
            )
        finally:
            self._quota.settle()

    async def awaited(self, shard: Shard) -> None:
        import asyncio

        try:
            await self._quota.awaited(
                partial(self._await_once, shard, dict(shard._counts)),
                self._require_counted,
                1,
                _WaitReport(shard, self._quota.slots),
            )
        finally:
            if self._quota.is_in_use:
                await asyncio.to_thread(self._quota.settle)

    def _call_once(self, shard: Shard, before: Counts) -> Counts:
        try:
            super().__call__(shard)
        except RetryLater:
            _undo(shard, before)
            raise
        return self._added(shard, before)

    async def _await_once(self, shard: Shard, before: Counts) -> Counts:
        try:
            await super().awaited(shard)
        except RetryLater:
            _undo(shard, before)
            raise
        return self._added(shard, before)

    def _added(self, shard: Shard, before: Counts) -> Counts:
        totals = shard._totals(final=False) if self._quota.limits.names else {}
        return {name: amount - before.get(name, 0) for name, amount in totals.items()}

    def _require_counted(self, counts: Counts) -> Counts:
        for name in self._quota.limits.names:
            if name != CALLS and name not in counts:
                raise CallError(
                    "recipe",
                    f"[quota] has `{one_line(name)}`, and the handler did not count that.",
                    f"Correct the name, or call shard.count({one_line(name)}=...) for every shard.",
                )
        return counts


def _undo(shard: Shard, counts_before: Counts) -> None:
    """So that the next call finds the shard as this one did."""
    shard._counts = dict(counts_before)
    if shard.output.is_dir():
        for entry in shard.output.iterdir():
            remove(str(entry))
    else:
        shard.output.unlink(missing_ok=True)
    if shard._scratch_used:
        shutil.rmtree(shard.scratch, ignore_errors=True)
        shard._scratch_used = False


class _WaitReport:
    """The consumer takes all of a call's time for the handler's, so it is told how much was a wait."""

    def __init__(self, shard: Shard, slots: int) -> None:
        self._shard = shard
        self._slots = slots
        self._since = 0.0

    def __call__(self, change: int) -> None:
        if change > 0:
            self._since = time.monotonic()
            return
        seconds = (time.monotonic() - self._since) / self._slots
        self._shard._listener.spent(lambda: {"quota": seconds, "handler": -seconds}, at_once=True)
