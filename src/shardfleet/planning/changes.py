"""Changes to a run's records. Each is made under the run's lock, and a reconcile follows."""

import logging
import os
from collections.abc import Collection, Sequence
from itertools import islice

from shardfleet.output.checkpoints import Checkpoints
from shardfleet.output.receipts import examined, ownership_of, set_aside
from shardfleet.output.records import Records, RunRecord, key_of, shard_line
from shardfleet.planning.plan import Plan
from shardfleet.planning.recipe import require_same_recipe, stored_recipe
from shardfleet.planning.stores import RunStores
from shardfleet.spec.errors import UsageError
from shardfleet.spec.limits import LimitBreach, breach_of, most_rows_in
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import FORMAT, PRIVATE, ShardSpec
from shardfleet.spec.status import RunState
from shardfleet.text.display import one_line, some_of, suggestion
from shardfleet.text.units import plural

log = logging.getLogger(__name__)


def _record_for(plan: Plan, run_id: str) -> RunRecord:
    run = plan.run
    return RunRecord(
        format=FORMAT,
        run_id=run_id,
        name=run.name,
        stale_after=run.stale_after,
        max_failed=run.max_failed,
        limits=run.limits,
        recipe=stored_recipe(run),
        survey=plan.sharder.survey if plan.sharder else None,
        home=plan.records.store.location,
    )


def prepare(plan: Plan) -> None:
    store = plan.records.store
    store.prepare()
    if plan.case_twins and not store.remote and os.path.isdir(f"{store.location}/{PRIVATE.upper()}"):
        first, second = map(one_line, plan.case_twins)
        raise UsageError(
            f"{one_line(store.location)} ignores letter case, so `{first}` and `{second}` would be one file.",
            "Change one of the ids, or choose an output on another disk.",
        )


def start_run(plan: Plan, run_id: str) -> RunRecord:
    """Create `run.json`. If another publish got there first, its id stands."""
    records = plan.records
    if plan.afresh and records.run() is None:  # its records were deleted by hand
        records.committed().delete(ownership_of(records, records.outputs()).ours)
    records.create_run(_record_for(plan, run_id))
    record = records.require_run()
    require_same_recipe(plan.run, record)
    return record


def replace_run(stores: RunStores, plan: Plan, run_id: str) -> None:
    """Delete the run's work, and give its folder to the plan's recipe.

    `run.json` changes last, so a kill on the way leaves the old run, with fewer outputs.
    """
    records = stores.records
    records.mark_incomplete()
    if plan.choices.redo_changed:
        _set_aside(records, plan.altered)
    records.committed().delete(ownership_of(records, records.outputs()).ours)
    stores.ledger.set_state(RunState.CANCELLED, "Its output was given to a new run.")
    records.raise_generations(shard.id for shard in records.shards())
    records.committed().stop_commits()
    records.committed().delete(ownership_of(records, records.outputs()).ours)  # those of late writers
    records.forget_work()
    for queue in stores.queues.arguments:
        stores.broker.delete(queue)
    records.update_run(_record_for(plan, run_id))


def apply(stores: RunStores, plan: Plan) -> None:
    """Store the plan's shard list. Messages that describe older inputs stop being wanted."""
    records, run = plan.records, plan.run
    record = records.require_run()
    labels = {
        "name": run.name,
        "stale_after": run.stale_after,
        "max_failed": run.max_failed,
        "home": records.store.location,
    }
    if (updated := record.model_copy(update=labels)) != record:
        records.update_run(updated)
    set_limits(records, run)
    altered = [] if plan.afresh else shards_of(records, plan.altered)
    if plan.choices.redo_changed:
        changed = {shard.id: shard for shard in (*altered, *select(records, plan.changed_done, None, None))}
        discard_outputs(records, list(changed.values()), by_name=True)
        plan.leave_out_vanished_pieces()
    elif altered:  # with its receipts outdated, the file is adopted
        records.mark_incomplete()
        _outdate(records, [shard.id for shard in altered])
    if plan.added or plan.changed_open or plan.dropped:
        records.mark_incomplete()
    _outdate(records, plan.changed_open + plan.dropped)
    if (inputs := plan.inputs()) != records.published_inputs():
        records.write_inputs(inputs)
    if plan.differs:
        records.write_shards(plan.lines())
    if plan.resigned:  # work under way is as good as ever, so only the messages are replaced
        records.clear_failures(records.failure_keys() & set(map(key_of, plan.resigned)))
        _unqueue(stores)


def set_limits(records: Records, run: Run) -> None:
    """Hold the finished shards to this run file's limits from now on."""
    record = records.require_run()
    if record.limits == run.limits:
        return
    if breach_in_complete_run(records, run):
        records.mark_incomplete()
    forget_breach(records)
    records.update_run(record.model_copy(update={"limits": run.limits, "recipe": stored_recipe(run)}))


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


def _unqueue(stores: RunStores) -> None:
    stores.ledger.distrust_queued()
    for queue in (*stores.queues.delayed.values(), stores.queues.work):
        stores.broker.purge(queue)


def delete_orphans(records: Records, shard_ids: Collection[str]) -> int:
    """Their outputs first: a kill then leaves shards that the next publish drops, and no file that nothing lists."""
    deleted = discard_outputs(records, select(records, list(shard_ids), None, None))
    if shard_ids:
        records.mark_incomplete()
        gone = set(shard_ids)
        records.write_shards(shard_line(shard) for shard in records.shards() if shard.id not in gone)
    if (inputs := records.published_inputs()) and inputs.orphans:
        records.write_inputs(inputs.model_copy(update={"orphans": []}))
    return len(deleted)


def _outdate(records: Records, shard_ids: Collection[str]) -> None:
    if shard_ids:
        records.raise_generations(shard_ids)
        records.clear_failures(records.failure_keys() & set(map(key_of, shard_ids)))
        Checkpoints(records.store).drop(shard_ids)


def limit_to(stores: RunStores, count: int | None) -> None:
    """Let only the first `count` shards with no output be queued; None lets all."""
    records = stores.records
    if count is None:
        records.release_only(None)
        return
    _unqueue(stores)  # an earlier publish may have queued more
    naming, outputs, failures = records.require_run().naming, records.outputs(), records.failure_keys()
    unsettled = (
        shard.id
        for shard in records.shards()
        if shard.output_name(naming) not in outputs and key_of(shard.id) not in failures
    )
    records.release_only(islice(unsettled, count))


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
    over_the_limits = discard_outputs(stores.records, _over_the_limits(stores.records))
    keys = stores.records.failure_keys()
    stores.records.clear_failures(keys)
    stores.broker.purge(stores.queues.dead)
    stores.ledger.note_retry(len(keys))
    unblock(stores)
    return len(keys) + len(over_the_limits)


def _over_the_limits(records: Records) -> list[ShardSpec]:
    """The finished shards that have made the run fail, if their inputs are still there."""
    limits, inputs = records.require_run().limits, records.published_inputs()
    if limits is None or records.summary() is not None:
        return []
    naming, outputs = records.require_run().naming, records.outputs()
    rows_to_come = sum(
        most_rows_in(shard) for shard in records.shards() if shard.output_name(naming) not in outputs
    )
    breach = breach_of((receipt for receipt, _ in examined(records, outputs)), limits, rows_to_come)
    shard_ids = set(breach.shards if breach else ()) - set(inputs.orphans if inputs else ())
    return [shard for shard in records.shards() if shard.id in shard_ids] if shard_ids else []


def select(
    records: Records, shard_ids: Sequence[str], consumer: str | None, code_hash: str | None
) -> list[ShardSpec]:
    """Shards by id or output name, by the consumer or host that made them, or by the start of a code hash."""
    naming = records.require_run().naming
    named = set(shard_ids)
    if consumer or code_hash:
        named |= {
            receipt["id"]
            for receipt, _ in examined(records, records.outputs())
            if (
                not consumer
                or consumer in (receipt["consumer"], (receipt["consumer"] or "").rpartition("-")[0])
            )
            and (not code_hash or (receipt["code_hash"] or "").startswith(code_hash))
        }
    shards = [shard for shard in records.shards() if shard.id in named]
    # An output name counts only where no shard has it as its id.
    by_output = named - {shard.id for shard in shards}
    shards += (
        [shard for shard in records.shards() if shard.output_name(naming) in by_output] if by_output else []
    )
    for unknown in sorted(by_output - {shard.output_name(naming) for shard in shards}):
        raise UsageError(
            f"The run has no shard `{one_line(unknown)}`.",
            suggestion(unknown, (shard.id for shard in islice(records.shards(), 10_000)))
            or "Ids are listed in _shardfleet/shards.jsonl.",
        )
    return shards


def shards_of(records: Records, outputs: Collection[str]) -> list[ShardSpec]:
    naming, names = records.require_run().naming, set(outputs)
    return [shard for shard in records.shards() if shard.output_name(naming) in names] if names else []


def discard_outputs(
    records: Records, shards: Sequence[ShardSpec], *, by_name: bool = False
) -> list[ShardSpec]:
    """Returns the shards that are to be made again. A file that is not what shardfleet made stays where it is.

    If the user has asked for these very shards `by_name`, one that was altered is set aside, and a foreign one refused.
    The generation rises before the delete, so that a late writer's old bytes are known for what they are.
    """
    if not shards:
        return []
    naming = records.require_run().naming
    found = ownership_of(records, records.outputs() & {shard.output_name(naming) for shard in shards})
    if found.foreign and by_name:
        raise UsageError(
            f"shardfleet did not make {some_of(sorted(found.foreign))} in {one_line(records.store.location)}, "
            "and deletes only what it made.",
            "Move that away, or delete it yourself. It is then made again.",
        )
    spared = set() if by_name else found.foreign | found.altered
    if spared:
        log.warning(
            "Keeping %s that shardfleet did not make, or that changed afterwards: %s.",
            plural(len(spared), "file"), some_of(sorted(spared)),
        )  # fmt: skip
    shards = [shard for shard in shards if shard.output_name(naming) not in spared]
    if shards:
        records.mark_incomplete()
        _set_aside(records, found.altered - spared)
        _outdate(records, {shard.id for shard in shards})
        records.committed().delete([shard.output_name(naming) for shard in shards])
        if (released := records.released()) is not None:
            records.release_only(released | {shard.id for shard in shards})
    return shards


def _set_aside(records: Records, outputs: Collection[str]) -> None:
    for name, place in set_aside(records, sorted(outputs)).items():
        log.warning("%s had changed since it was made, and is now at %s.", one_line(name), one_line(place))
