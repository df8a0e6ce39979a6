"""Reconcile: list the store, correct the ledger, queue what is missing, and finalise a complete run."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from shardfleet.broker import message
from shardfleet.broker.outgoing import Outgoing
from shardfleet.ledger.run_ledger import BATCH, Finished, Mark
from shardfleet.model.errors import StoreError
from shardfleet.model.job import Job
from shardfleet.model.receipt import Counts, Origins, Receipt, add_counts
from shardfleet.model.status import ENDED, RunState
from shardfleet.outputs.checkpoints import Checkpoints
from shardfleet.outputs.fence import LockLostError
from shardfleet.outputs.records import Summary, key_of
from shardfleet.outputs.schema import SharedSchema
from shardfleet.producer.site import Site
from shardfleet.producer.tally import Tally, reason_for, state_of, stored_tally

log = logging.getLogger(__name__)
T = TypeVar("T")

QUIET_SECONDS = 2.5  # longer than a heartbeat, so that "nobody holds anything" is not old news


def reconcile(
    site: Site, token: str, *, brand_new: bool = False, on_confirmed: Callable[[int], None] = lambda _: None
) -> Tally:
    """Call it under `site.locked()`. It is safe at any moment, and after any crash."""
    published = 0
    for _ in range(5):
        one_pass = _Pass(site, token, on_confirmed)
        settled = one_pass.run(brand_new)
        published += one_pass.tally.published
        if settled:
            one_pass.tally.published = published
            return one_pass.tally
    raise StoreError(f"{site.records.store.location} keeps changing while it is listed.", "Try again.")


def batched(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, BATCH)):
        yield batch


class _Pass:
    def __init__(self, site: Site, token: str, on_confirmed: Callable[[int], None]) -> None:
        self.tally = Tally()
        self._site = site
        self._token = token
        self._records = records = site.records
        self._on_confirmed = on_confirmed
        records.confirm(site.run_id)
        if records.shards_version() is None:
            raise StoreError(f"{records.store.location} has no shard list yet.", "Run `shardfleet publish`.")
        self._run = records.require_run()
        self._naming = self._run.naming
        self._committed = records.committed(self._naming)
        self._stop = records.stop()
        self._released = records.released()
        self._missing_queues: list[str] = []
        self._reopened = False
        self._uncounted: set[str] = set()
        self._outdated: list[Receipt] = []

    def run(self, brand_new: bool) -> bool:
        """False if what it found calls for another pass."""
        site, records, started = self._site, self._records, time.monotonic()
        refunded = site.ledger.open(
            self._run.name, records.store.location, self._run.stale_after, brand_new=brand_new
        )
        records.clear_failures(map(key_of, refunded))
        site.ledger.forget(refunded)
        self._missing_queues = site.broker.missing(site.queues)
        if set(self._missing_queues) - {site.queues.dead}:
            site.ledger.distrust_queued()

        for confirmed in site.broker.publish(self._messages()):
            self.tally.published += len(confirmed)
            self._on_confirmed(len(confirmed))
            site.ledger.mark_queued([outgoing.shard for outgoing in confirmed])
        if not self.tally.total:
            raise StoreError(f"The shard list of {records.store.location} has gone.", "Publish again.")
        self._count_outputs()
        self.tally.allowed = self._run.allowed_failures(self.tally.total)
        if state_of(self.tally, self._stop) == RunState.COMPLETE_WITH_FAILURES:
            records.write_receipts(self._current(stored_tally(records).outputs))

        complete = self.tally.done == self.tally.total
        summary = self._finalise() if complete and not self._outdated else None
        if self._outdated or (complete and summary is None):
            self._remove_outdated()
            return False
        stop = records.stop()  # a pause or a cancellation may have come meanwhile
        records.confirm(site.run_id)
        self.tally.state = state = state_of(self.tally, stop)
        if state in ENDED:
            self._remove_queues()
            if state != RunState.COMPLETE:
                records.extend_timeline(site.ledger.timeline())
                present = {consumer.id for consumer in site.ledger.consumers()}
                self._committed.tidy(lambda writer: writer not in present)
        else:
            self._reopen()
        outcome = site.ledger.close(
            self._token,
            state=state,
            reason=reason_for(self.tally, stop),
            total=self.tally.total,
            held=self.tally.held,
            allowed=self.tally.allowed,
            counts=summary.counts if summary else None,
            rest=max(0.5, 2 * (time.monotonic() - started)),
        )
        if outcome == "lost":
            raise LockLostError
        return outcome == "closed"

    def _messages(self) -> Iterator[Outgoing]:
        self._committed.mend(self._records.shards)
        outputs = self._records.outputs()
        failures = self._records.failure_keys()
        self._records.confirm(self._site.run_id)  # an empty listing must not come from an unmounted disk
        queue, run_id = self._site.queues.work, self._site.run_id
        halted = self._stop is not None and self._stop.state != RunState.PAUSED
        if failures and self._run.max_failed is not None:
            halted |= stored_tally(self._records).is_over_the_limit
        for jobs in batched(self._records.shards()):
            self.tally.total += len(jobs)
            self._site.require_lock(self._token)
            marks = self._site.ledger.register(jobs)
            needed = [
                job
                for job, mark in zip(jobs, marks, strict=True)
                if self._needs_message(job, mark, outputs, failures)
            ]
            if self.tally.done < self.tally.total:
                self._records.mark_incomplete()
            if needed and not halted:
                self._reopen()
                for job in needed:
                    yield Outgoing(queue, message.encode(run_id, job.in_brief(self._run.recipe)), job.id)

    def _needs_message(self, job: Job, mark: str, outputs: set[str], failures: set[str]) -> bool:
        name = job.output_name(self._naming)
        believed_done = mark in (Mark.DONE, Mark.UNCOUNTED)
        # The listing is older than the mark, so look again before contradicting the ledger.
        if name in outputs or (believed_done and self._committed.has(name)):
            outputs.discard(name)
            self.tally.done += 1
            if mark != Mark.DONE:
                self._uncounted.add(name)
            return False
        if (failures or mark == Mark.FAILED) and self._has_failed(job, mark, failures):
            self.tally.failed += 1
            return False
        if believed_done or mark == Mark.FAILED:
            self._site.ledger.forget([job.id])
            mark = Mark.NONE
        if mark == Mark.NONE and self._released is not None and job.id not in self._released:
            self.tally.held += 1
            return False
        return mark == Mark.NONE

    def _has_failed(self, job: Job, mark: str, failures: set[str]) -> bool:
        key = key_of(job.id)
        if (key in failures) == (mark == Mark.FAILED):
            return key in failures
        failure = self._records.failure(key)
        if failure is not None:
            self._site.ledger.mark_failed(failure)
        return failure is not None

    def _reopen(self) -> None:
        """Let consumers start on the first messages while the rest are being published."""
        if not self._reopened:
            self._reopened = True
            self._site.require_lock(self._token)
            self._site.broker.declare(self._site.queues, self._missing_queues)
            self._site.ledger.set_state(RunState.PAUSED if self._stop else RunState.RUNNING)

    def _current(self, outputs: set[str]) -> Iterator[Receipt]:
        """Receipts, apart from those of outputs that a late writer put back after a `redo`."""
        generations = self._records.generations()
        for receipt in self._records.receipts(outputs, self._naming):
            made_in = receipt["generation"]
            if made_in is not None and made_in < generations.get(receipt["id"], 0):
                self._outdated.append(receipt)
            else:
                yield receipt

    def _count_outputs(self) -> None:
        generations = self._records.generations()
        for receipts in batched(self._current(self._uncounted)) if self._uncounted else ():
            self._site.ledger.finish(
                [Finished(r["id"], generations.get(r["id"], 0), r["counts"], r["seconds"]) for r in receipts]
            )

    def _remove_outdated(self) -> None:
        self._records.mark_incomplete()
        self._committed.delete([receipt["output"] for receipt in self._outdated])
        self._site.ledger.forget([receipt["id"] for receipt in self._outdated])

    def _finalise(self) -> Summary | None:
        """Write the receipts and then `_SUCCESS`. None if an output turns out to be outdated or gone."""
        records = self._records
        if summary := records.summary():
            return summary
        counts: Counts = {}
        shards, origins = 0, Origins()

        def summed() -> Iterator[Receipt]:
            nonlocal shards
            for receipt in self._current({job.output_name(self._naming) for job in records.shards()}):
                shards += 1
                origins.add(receipt)
                add_counts(counts, receipt["counts"])
                yield receipt

        records.write_receipts(summed())
        if shards < self.tally.total:
            return None
        Checkpoints(records.store).drop()
        SharedSchema(records).drop(marks_only=True)
        records.clear_failures(records.failure_keys())
        records.clear_stop()
        records.release_only(None)
        self._committed.tidy(lambda writer: True)
        live = self._site.ledger.status(failures=0, events=1)
        summary = Summary(
            shards=shards, counts=counts, origins=origins, slot_seconds=live.slot_seconds if live else {}
        )
        records.extend_timeline(self._site.ledger.timeline())
        records.mark_complete(summary)
        return summary

    def _remove_queues(self) -> None:
        broker, queues = self._site.broker, self._site.queues
        names = [*queues.delayed.values(), queues.work]
        # Dead letters stay for a week, for whoever wants to look at them.
        if not self.tally.failed and not broker.depth(queues.dead):
            names.append(queues.dead)
        for name in names:
            self._site.require_lock(self._token)
            broker.delete(name)


class Reconciler:
    """Reconciles when the run needs it. Monitors and consumers poll this; the lock lets one through."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._quiet: tuple[float, int] | None = None  # since when, and at how many done

    def poll(self) -> None:
        site = self._site
        outlook = site.ledger.outlook()
        messages_lost = self._messages_lost(outlook.quiet, outlook.done)
        if not outlook.reconcile and not messages_lost:
            return
        with site.try_lock() as token:
            if token is None:
                return
            outlook = site.ledger.outlook()  # someone else may have just done it
            if messages_lost and outlook.quiet:
                log.warning("Shards remain but the queues are empty; publishing them again.")
                site.ledger.distrust_queued()
            elif not outlook.reconcile:
                return
            self._quiet = None
            reconcile(site, token)

    def _messages_lost(self, quiet: bool, done: int) -> bool:
        site, now = self._site, time.monotonic()
        if not quiet or any(map(site.broker.depth, (site.queues.work, *site.queues.delayed.values()))):
            self._quiet = None
            return False
        if self._quiet is None or self._quiet[1] != done:
            self._quiet = (now, done)
        return now - self._quiet[0] >= QUIET_SECONDS
