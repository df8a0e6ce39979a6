"""The last stage: commit finished outputs in groups, tell the ledger, and only then ack."""

import hashlib
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from shardfleet.consumer.context import Context, Work
from shardfleet.consumer.courier import Courier
from shardfleet.consumer.seat import Seat
from shardfleet.ledger.run_ledger import BATCH, Finished
from shardfleet.model.errors import LedgerError, StoreError
from shardfleet.model.failure import Failure
from shardfleet.model.receipt import Receipt
from shardfleet.storage.base import Staged

_CHUNK = 1024 * 1024


class Committer:
    def __init__(self, context: Context, courier: Courier, seat: Seat) -> None:
        self.largest_output = 0
        self._context = context
        self._courier = courier
        self._seat = seat
        self._changed = threading.Condition()
        self._queued: list[Work] = []
        self._committing: list[Work] = []
        self._unreported: list[tuple[Work, Finished]] = []  # committed while Redis was away
        context.spawn("commit", self._work)

    def add(self, works: Sequence[Work]) -> None:
        if works:
            with self._changed:
                self._queued += works
                self._changed.notify_all()

    def wait(self, backlog: int, timeout: float) -> bool:
        """Wait until no more than `backlog` outputs are on their way."""
        with self._changed:
            return self._changed.wait_for(
                lambda: len(self._queued) + len(self._committing) + len(self._unreported) <= backlog, timeout
            )

    def _work(self) -> None:
        context = self._context
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queued, 0.25 if self._unreported else None)
                self._committing, self._queued = self._queued[:BATCH], self._queued[BATCH:]
            started = time.monotonic()
            if self._committing:
                self._unreported += context.persist(self._commit)
            self._report()
            for work in self._committing:
                with suppress(OSError):
                    os.unlink(work.output)
            context.spent["commit"] += time.monotonic() - started
            with self._changed:
                self._committing = []
                self._changed.notify_all()

    def _commit(self) -> list[tuple[Work, Finished]]:
        context = self._context
        context.records.confirm(context.spec.run_id)
        staged = {work: self._stage(work) for work in self._committing}
        generations = context.records.generations()
        wanted = {
            w: item for w, item in staged.items() if item and w.job.generation >= generations.get(w.job.id, 0)
        }
        won = dict(zip(wanted, context.store.commit(context.id, list(wanted.values())), strict=True))

        results = []
        for work, ours in won.items():
            job = work.job
            if ours:
                results.append(
                    (work, Finished(job.id, job.generation, work.counts, work.seconds, job.size, work.log))
                )
            elif context.store.stat(work.name):
                results.append((work, Finished(job.id, job.generation)))
            else:
                self._refuse_name(work)
        if checkpointed := [work.job.id for work in wanted if work.checkpointed]:
            context.checkpoints.drop(checkpointed)
        # The rest were redone meanwhile, or their files were taken away. Their next delivery sorts that out.
        settled = {work for work, _ in results}
        for work in staged.keys() - settled:
            context.let_go([work])
            self._courier.defer(work, 0)
        return results

    def _refuse_name(self, work: Work) -> None:
        context = self._context
        if not context.store.remote and os.path.lexists(path := f"{context.store.location}/{work.name}"):
            error = f"{path} is in the way, and is not a file. Remove it, then retry."
            context.records.write_failure(
                Failure(
                    shard=work.job.id,
                    attempts=work.attempt,
                    cause="storage",
                    error=error,
                    consumer=context.id,
                )
            )
            context.site.ledger.request_reconcile()

    def _stage(self, work: Work) -> Staged | None:
        size, hasher = 0, hashlib.sha256()
        try:
            descriptor = os.open(work.output, os.O_RDONLY)
            try:
                while chunk := os.read(descriptor, _CHUNK if size else 65536):
                    size += len(chunk)
                    hasher.update(chunk)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            self._context.records.confirm(self._context.spec.run_id)
            return None
        except OSError as error:
            raise StoreError(f"Cannot read {work.output}: {error.strerror}.") from None
        self.largest_output = max(self.largest_output, size)
        receipt = Receipt(
            id=work.job.id,
            output=work.name,
            bytes=size,
            sha256=hasher.hexdigest(),
            counts=work.counts,
            seconds=work.seconds,
            consumer=self._context.id,
            gpu=self._seat.gpu_label,
            code_hash=work.code_hash,
            attempt=work.attempt,
            generation=work.job.generation,
        )
        return Staged(work.output, receipt)

    def _report(self) -> None:
        context = self._context
        while batch := self._unreported[:BATCH]:
            works = [work for work, _ in batch]
            try:
                due = context.site.ledger.finish(
                    [item for _, item in batch], context.id, context.spec.instance
                )
            except LedgerError:
                return
            context.let_go(works)
            self._courier.ack(works)
            del self._unreported[: len(batch)]
            if due:
                context.reconcile_due.set()
