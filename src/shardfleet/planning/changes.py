"""Changes to a run's records that need no plan. Each is made under the run's lock, and a reconcile follows."""

import logging
from collections.abc import Collection, Sequence
from itertools import islice

from shardfleet.output.receipts import examined
from shardfleet.output.records import Records, key_of
from shardfleet.planning.retire import retire, reuse_own_rows
from shardfleet.planning.stores import RunStores
from shardfleet.spec.errors import UsageError
from shardfleet.spec.limits import LimitBreach, breach_of, most_rows_in
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.spec.status import RunState
from shardfleet.text.display import one_line, suggestion

log = logging.getLogger(__name__)


def set_limits(records: Records, run: Run) -> None:
    """Hold the finished shards to this run file's limits from now on."""
    record = records.require_run()
    if record.limits == run.limits:
        return
    if breach_in_complete_run(records, run):
        records.mark_incomplete()
    forget_breach(records)
    records.update_run(record.model_copy(update={"limits": run.limits}))


def breach_in_complete_run(records: Records, run: Run) -> LimitBreach | None:
    """To a run that was complete under other limits."""
    if records.require_run().limits == run.limits or records.summary() is None:
        return None
    return breach_of(records.final_receipts(), run.limits)


def forget_breach(records: Records) -> None:
    """The next reconcile judges the finished shards afresh."""
    stop = records.stop()
    if stop is not None and stop.state == RunState.FAILED:
        records.clear_stop()


def unqueue(stores: RunStores) -> None:
    stores.ledger.distrust_queued()
    for queue in (*stores.queues.delayed.values(), stores.queues.work):
        stores.broker.purge(queue)


def limit_to(stores: RunStores, count: int) -> None:
    """Let only the first `count` shards with no output be queued."""
    records = stores.records
    naming = records.require_run().naming
    outputs = records.outputs()
    failures = records.failure_keys()
    unsettled = (
        shard.id
        for shard in records.shards()
        if shard.output_name(naming) not in outputs
        and key_of(shard.id) not in failures
        and not shard.is_awaited
    )
    awaited = [shard.id for shard in records.shards() if shard.is_awaited]  # their source has its own limit
    release_only(stores, [*islice(unsettled, count), *awaited])


def release_only(stores: RunStores, shard_ids: Collection[str]) -> None:
    unqueue(stores)  # an earlier publish may have queued more
    stores.records.release_only(sorted(shard_ids))


def unblock(stores: RunStores) -> None:
    """After a broken recipe is mended, nothing that it failed counts against any shard."""
    forget_breach(stores.records)
    stop = stores.records.stop()
    if stop is not None and stop.state == RunState.BLOCKED:
        stores.records.clear_failures(stores.records.failure_keys())
        stores.ledger.clear_histories()
        stores.records.clear_stop()


def retry(stores: RunStores) -> int:
    """Give failed shards a fresh set of attempts. Returns how many there were."""
    over_the_limits = _retire_over_the_limits(stores.records)
    keys = stores.records.failure_keys()
    stores.records.clear_failures(keys)
    stores.broker.purge(stores.queues.dead)
    stores.ledger.note_retry(len(keys))
    unblock(stores)
    return len(keys) + len(over_the_limits)


def _retire_over_the_limits(records: Records) -> list[ShardSpec]:
    """The finished shards that have made the run fail, if their inputs are still there.

    One that only lacks its failed rows keeps the others.
    """
    limits, inputs = records.require_run().limits, records.published_inputs()
    if limits is None or records.summary() is not None:
        return []
    naming, outputs = records.require_run().naming, records.outputs()
    rows_to_come = sum(
        most_rows_in(shard) for shard in records.shards() if shard.output_name(naming) not in outputs
    )
    breach = breach_of((receipt for receipt, _ in examined(records, outputs)), limits, rows_to_come)
    shard_ids = set(breach.shards if breach else ()) - set(inputs.orphans if inputs else ())
    if breach is None or not shard_ids:
        return []
    shards = [shard for shard in records.shards() if shard.id in shard_ids]
    unsound = set(breach.failed_checks)
    retired = retire(records, [shard for shard in shards if shard.id in unsound], is_reusable=False)
    mended = retire(records, [shard for shard in shards if shard.id not in unsound], is_reusable=True)
    reuse_own_rows(records, {shard.id for shard in mended})
    return retired + mended


def select(records: Records, shard_ids: Sequence[str]) -> list[ShardSpec]:
    """Shards by id or by output name."""
    if not shard_ids:
        return []
    naming = records.require_run().naming
    named = set(shard_ids)
    shards = [shard for shard in records.shards() if shard.id in named]
    # An output name counts only where no shard has it as its id.
    by_output = named - {shard.id for shard in shards}
    if by_output:
        shards += [shard for shard in records.shards() if shard.output_name(naming) in by_output]
    for unknown in sorted(by_output - {shard.output_name(naming) for shard in shards}):
        raise UsageError(
            f"The run has no shard `{one_line(unknown)}`.",
            suggestion(unknown, (shard.id for shard in islice(records.shards(), 10_000)))
            or "Ids are listed in _shardfleet/shards.jsonl.",
        )
    return shards
