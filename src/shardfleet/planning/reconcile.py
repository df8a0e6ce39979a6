"""Reconcile: list the store, correct the ledger, queue what is missing, and finalise a complete run."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TypeVar

from shardfleet.output.checkpoints import Checkpoints
from shardfleet.output.code_versions import CodeVersion, CodeVersions
from shardfleet.output.fence import LockLostError
from shardfleet.output.pipeline import conclude
from shardfleet.output.previous import PreviousOutputs
from shardfleet.output.receipts import with_adopted
from shardfleet.output.records import Summary, key_of
from shardfleet.output.row_records import RowRecords
from shardfleet.planning import changes
from shardfleet.planning.retire import retire
from shardfleet.planning.stores import RunStores
from shardfleet.planning.tally import Tally, reason_for, state_of, stored_tally
from shardfleet.queue import message
from shardfleet.queue.base import Outgoing
from shardfleet.queue.ledger.run_ledger import BATCH, Finished, Mark
from shardfleet.spec.errors import StoreError
from shardfleet.spec.iterables import batched
from shardfleet.spec.limits import breach_of, most_rows_in
from shardfleet.spec.receipt import Origins, Receipt, add_counts, is_outdated
from shardfleet.spec.shard_spec import FORMAT, ShardSpec
from shardfleet.spec.status import ENDED, RunState
from shardfleet.text.display import some_of

log = logging.getLogger(__name__)
T = TypeVar("T")


def reconcile(
    stores: RunStores,
    token: str,
    *,
    brand_new: bool = False,
    on_confirmed: Callable[[int], None] = lambda _: None,
) -> Tally:
    """Call it under `site.locked()`. It is safe at any moment, and after any crash."""
    published = 0
    for _ in range(5):
        one_pass = _Pass(stores, token, on_confirmed)
        settled = one_pass.run(brand_new)
        published += one_pass.tally.published
        if settled:
            one_pass.tally.published = published
            return one_pass.tally
    raise StoreError(f"{stores.records.store.location} keeps changing while it is listed.", "Try again.")


class _Pass:
    def __init__(self, stores: RunStores, token: str, on_confirmed: Callable[[int], None]) -> None:
        self.tally = Tally()
        self._stores = stores
        self._token = token
        self._records = records = stores.records
        self._on_confirmed = on_confirmed
        records.confirm(stores.run_id)
        if records.shards_version() is None:
            raise StoreError(f"{records.store.location} has no shard list yet.", "Run `shardfleet publish`.")
        self._run = records.require_run()
        self.tally.source_state = self._run.state_of_source
        self._naming = self._run.naming
        self._committed = records.committed(self._naming)
        self._stop = records.stop()
        self._released = records.released()
        self._missing_queues: list[str] = []
        self._reopened = False
        self._uncounted: set[str] = set()
        self._outdated: list[Receipt] = []
        self._altered: list[Receipt] = []
        self._foreign: set[str] = set()  # files that the user has not let stand
        self._has_changed = False  # the output, since it was listed
        self._rows_to_come = 0  # at most, in the shards that have no output
        self._allowed_rows: int | None = None  # failed ones, before the run stops

    def run(self, brand_new: bool) -> bool:
        """False if what it found calls for another pass."""
        stores = self._stores
        records = self._records
        started = time.monotonic()
        refunded = stores.ledger.open(
            self._run.name,
            records.store.location,
            self._run.stale_after,
            self._run.step,
            brand_new=brand_new,
            broker=stores.broker.product,
            ticket=self._run.ticket,
        )
        records.clear_failures(map(key_of, refunded))
        stores.ledger.forget(refunded)
        self._missing_queues = stores.broker.missing(stores.queues)
        if set(self._missing_queues) - {stores.queues.dead}:
            stores.ledger.distrust_queued()

        for confirmed in stores.broker.publish(self._messages()):
            self.tally.published += len(confirmed)
            self._on_confirmed(len(confirmed))
            stores.ledger.mark_queued([outgoing.shard for outgoing in confirmed])
        if not self.tally.total:
            raise StoreError(f"The shard list of {records.store.location} has gone.", "Publish again.")
        self._count_outputs()
        self.tally.allowed = self._run.allowed_failures(self.tally.total)
        summary = None
        if not self._outdated:
            summary = self._conclude()
        if self._outdated or self._has_changed:
            self._remove_outdated()
            return False
        stop = records.stop()  # a pause or a cancellation may have come meanwhile
        records.confirm(stores.run_id)
        self.tally.state = state = state_of(self.tally, stop)
        if state in ENDED:
            self._remove_queues()
            if state != RunState.COMPLETE:
                records.extend_timeline(stores.ledger.timeline())
                present = {consumer.id for consumer in stores.ledger.consumers()}
                self._committed.tidy(lambda writer: writer not in present)
        else:
            self._reopen()
        outcome = stores.ledger.close(
            self._token,
            state=state,
            reason=reason_for(self.tally, stop),
            total=self.tally.total,
            held=self.tally.held + self.tally.awaited,
            is_open=self.tally.source_state == RunState.RUNNING,
            allowed=self.tally.allowed,
            allowed_rows=self._allowed_rows,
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
        self._records.confirm(self._stores.run_id)  # an empty listing must not come from an unmounted disk
        queue, run_id = self._stores.queues.work, self._stores.run_id
        halted = self._stop is not None and self._stop.state != RunState.PAUSED
        if failures and self._run.max_failed is not None:
            halted |= stored_tally(self._records).is_over_the_limit
        for shards in batched(self._records.shards(), BATCH):
            self.tally.total += len(shards)
            if self._run.survey:
                self.tally.is_trial |= any(shard.head is not None for shard in shards)
            self._stores.require_lock(self._token)
            marks = self._stores.ledger.register(shards)
            needed = [
                shard
                for shard, mark in zip(shards, marks, strict=True)
                if self._needs_message(shard, mark, outputs, failures)
            ]
            if self.tally.done < self.tally.total:
                self._records.mark_incomplete()
            if needed and not halted:
                self._reopen()
                for shard in needed:
                    yield Outgoing(queue, message.encode(run_id, shard.in_brief(self._run.recipe)), shard.id)

    def _needs_message(self, shard: ShardSpec, mark: str, outputs: set[str], failures: set[str]) -> bool:
        name = shard.output_name(self._naming)
        believed_done = mark in (Mark.DONE, Mark.UNCOUNTED)
        # The listing is older than the mark, so look again before contradicting the ledger.
        if name in outputs or (believed_done and self._committed.has(name)):
            outputs.discard(name)
            self.tally.done += 1
            if mark != Mark.DONE:
                self._uncounted.add(name)
            return False
        will_never_come = shard.is_awaited and self.tally.source_state in ENDED
        if self._run.survey and not will_never_come:
            self._rows_to_come += most_rows_in(shard)
        if shard.is_awaited:
            self.tally.awaited += 1
            return False
        if (failures or mark == Mark.FAILED) and self._has_failed(shard, mark, failures):
            self.tally.failed += 1
            return False
        if believed_done or mark == Mark.FAILED:
            self._stores.ledger.forget([shard.id])
            mark = Mark.NONE
        if mark == Mark.NONE and self._released is not None and shard.id not in self._released:
            self.tally.held += 1
            return False
        return mark == Mark.NONE

    def _has_failed(self, shard: ShardSpec, mark: str, failures: set[str]) -> bool:
        key = key_of(shard.id)
        if (key in failures) == (mark == Mark.FAILED):
            return key in failures
        failure = self._records.failure(key)
        if failure is not None:
            self._stores.ledger.mark_failed(failure)
        return failure is not None

    def _reopen(self) -> None:
        """Let consumers start on the first messages while the rest are being published."""
        if not self._reopened:
            self._reopened = True
            self._stores.require_lock(self._token)
            self._stores.broker.declare(self._stores.queues, self._missing_queues)
            self._stores.ledger.set_state(RunState.PAUSED if self._stop else RunState.RUNNING)

    def _current(self, outputs: set[str]) -> Iterator[Receipt]:
        """Receipts, apart from those of outputs that a late writer put back after a `redo`."""
        generations = self._records.generations()
        for receipt, is_altered in with_adopted(self._records, outputs, self._naming):
            if is_altered:
                self._altered.append(receipt)
            if receipt["consumer"] is None and not self._is_adopted(receipt["id"]):
                self._foreign.add(receipt["output"])
            if is_outdated(receipt, generations):
                self._outdated.append(receipt)
            else:
                yield receipt

    def _is_adopted(self, shard_id: str) -> bool:
        """Formats 1 and 2 took any file with an output's name."""
        return self._run.format < FORMAT or shard_id in self._adopted

    @cached_property
    def _adopted(self) -> set[str]:
        inputs = self._records.published_inputs()
        return set(inputs.adopted if inputs else ())

    def _count_outputs(self) -> None:
        if not self._uncounted:
            return
        generations = self._records.generations()
        for receipts in batched(self._current(self._uncounted), BATCH):
            self._stores.ledger.finish(
                [Finished(r["id"], generations.get(r["id"], 0), r["counts"], r["seconds"]) for r in receipts]
            )

    def _remove_outdated(self) -> None:
        self._records.mark_incomplete()
        self._committed.delete([receipt["output"] for receipt in self._outdated])
        self._stores.ledger.forget([receipt["id"] for receipt in self._outdated])

    def _conclude(self) -> Summary | None:
        """Judge a run that is about to end, by its receipts. Gives the summary of a complete one."""
        records = self._records
        state = state_of(self.tally, self._stop)
        summary = records.summary() if state == RunState.COMPLETE else None
        if summary:
            return summary
        has_too_many = self._has_too_many_failed_rows()
        if state not in (RunState.COMPLETE, RunState.COMPLETE_WITH_FAILURES, RunState.PARTIAL):
            if has_too_many and state in (RunState.RUNNING, RunState.PAUSED):
                self._judge(self._current(self._outputs()))
            return None
        if self._run.survey and self._naming.suffix == ".parquet":
            self._widen_parts()
            if self._outdated or self._has_changed:
                return None
        if state == RunState.PARTIAL:
            self._judge(self._current(self._outputs()))
            return None
        summary = self._write_receipts()
        self._has_changed = summary.shards < self.tally.done
        if self._has_changed or not self._judge(records.final_receipts()) or state != RunState.COMPLETE:
            return None
        return self._finalise(summary)

    def _outputs(self) -> set[str]:
        if self.tally.done == self.tally.total:
            return {shard.output_name(self._naming) for shard in self._records.shards()}
        return stored_tally(self._records).outputs

    def _has_too_many_failed_rows(self) -> bool:
        """By the ledger's totals, so that a run which is past its share stops early."""
        limits = self._run.limits
        if limits is None or isinstance(limits.max_failed_rows, int):
            return False
        rows, failed = self._stores.ledger.row_counts()
        self._allowed_rows = limits.failed_rows_allowed(rows + self._rows_to_come)
        return failed > (self._allowed_rows or 0)

    def _judge(self, receipts: Iterable[Receipt]) -> bool:
        """Whether the finished shards are within the run's limits. If not, it has failed."""
        limits = self._run.limits
        breach = breach_of(receipts, limits, self._rows_to_come) if limits else None
        reason = breach.reason if breach else None
        if self._code and self._code.clashes:
            reason = (
                f"The outputs mix two versions of {some_of(self._code.clashes)}, which changed in mid-run."
            )
        if self._foreign:
            reason = f"shardfleet did not make these outputs: {some_of(sorted(self._foreign))}."
        if self._altered:
            names = some_of(sorted({receipt["output"] for receipt in self._altered}))
            reason = f"These outputs have been damaged or edited since they were made: {names}."
        if reason and not self._outdated:
            self._records.set_stop(RunState.FAILED, reason)
        return reason is None

    @cached_property
    def _code(self) -> CodeVersion | None:
        versions = CodeVersions(self._records)
        choice = versions.choice()
        return versions.read(choice.current) if choice else None

    def _widen_parts(self) -> None:
        receipts = [receipt for receipt in self._current(self._outputs()) if receipt["consumer"]]
        if self._outdated or self._altered or len({receipt.get("types") for receipt in receipts}) <= 1:
            return
        from shardfleet.output.one_schema import widen_parts  # pyarrow is slow to import

        misfits, self._altered = widen_parts(self._records, receipts)
        if misfits:
            log.warning("Making %s again: its types clash with an earlier part's.", some_of(misfits))
            retire(self._records, changes.select(self._records, misfits), is_reusable=False)
            self._has_changed = True

    def _write_receipts(self) -> Summary:
        summary = Summary(shards=0, counts={})
        origins = summary.origins = Origins()

        def summed() -> Iterator[Receipt]:
            for receipt in self._current(self._outputs()):
                summary.shards += 1
                origins.add(receipt)
                add_counts(summary.counts, receipt["counts"])
                yield receipt

        self._records.write_receipts(summed())
        return summary

    def _finalise(self, summary: Summary) -> Summary:
        """Clear up, and write `_SUCCESS` last."""
        records = self._records
        Checkpoints(records.store).drop_all()
        PreviousOutputs(records).drop_all()
        if self._run.survey:
            RowRecords(records).keep_only({receipt.get("rows", "") for receipt in records.final_receipts()})
        if self._code:
            CodeVersions(records).merge_notes(self._code)
        records.clear_failures(records.failure_keys())
        records.clear_stop()
        records.release_only(None)
        self._committed.tidy(lambda writer: True)
        live = self._stores.ledger.status(failures=0, events=1)
        if live:
            summary.slot_seconds = live.slot_seconds
            summary.seats = live.seats
        records.extend_timeline(self._stores.ledger.timeline())
        records.mark_complete(summary)
        if pipeline := records.pipeline():
            conclude(pipeline)
        return summary

    def _remove_queues(self) -> None:
        broker, queues = self._stores.broker, self._stores.queues
        names = [*queues.delayed.values(), queues.work]
        # Dead letters stay for a week, for whoever wants to look at them.
        if not self.tally.failed and not broker.depth(queues.dead):
            names.append(queues.dead)
        for name in names:
            self._stores.require_lock(self._token)
            broker.delete(name)
