"""Carrying out a plan, under the run's lock. A reconcile follows.

The steps are in an order in which a kill loses nothing, and the same command then goes on.
"""

import logging
import os

from shardfleet.output.previous import PreviousOutputs
from shardfleet.output.receipts import outdated_outputs, ownership_of
from shardfleet.output.records import RunRecord, key_of
from shardfleet.output.spend import SpendFiles
from shardfleet.planning import changes, retire
from shardfleet.planning.plan import Plan
from shardfleet.planning.recipe import differences, stored_recipe
from shardfleet.planning.staleness import Staleness
from shardfleet.planning.stores import RunStores
from shardfleet.spec.errors import UsageError
from shardfleet.spec.shard_spec import FORMAT, PRIVATE
from shardfleet.spec.status import RunState
from shardfleet.text.display import one_line, some_of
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
        step=run.step,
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


def start_run(plan: Plan, run_id: str) -> None:
    """Create `run.json`. If another publish got there first, its record stands."""
    records = plan.records
    if plan.afresh and records.run() is None:  # its records were deleted by hand
        records.committed().delete(ownership_of(records, records.outputs()).ours)
    records.create_run(_record_for(plan, run_id))


def replace_run(stores: RunStores, plan: Plan, run_id: str) -> None:
    """Take away the run's work, and give its folder to the plan's recipe.

    `run.json` changes last, so a kill on the way leaves the old run, with fewer outputs.
    """
    records = stores.records
    records.mark_incomplete()
    found = ownership_of(records, records.outputs())
    if Staleness.DAMAGED in plan.answers.remake:
        retire.set_aside_altered(records, found.altered)
    if plan.choices.overwrite:
        PreviousOutputs(records).drop_all()
        SpendFiles(records).drop_all()
    else:
        plan.code.upgrade()
        retire.keep_as_previous(records, records.shards(), found.ours, is_reusable=True)
    records.committed().delete(found.ours)
    stores.ledger.set_state(RunState.CANCELLED, "Its output was given to a new run.")
    records.raise_generations(shard.id for shard in records.shards())
    records.committed().stop_commits()
    records.committed().delete(ownership_of(records, records.outputs()).ours)  # those of late writers
    records.forget_work()
    for queue in stores.queues.arguments:
        stores.broker.delete(queue)
    records.update_run(_record_for(plan, run_id))


def apply(stores: RunStores, plan: Plan) -> None:
    records, tasks = plan.records, plan.tasks
    if tasks.dropped:
        log.warning(
            "Dropping %s whose input has gone: %s.",
            plural(len(tasks.dropped), "shard"),
            some_of(tasks.dropped),
        )
    plan.code.upgrade()
    if tasks.added or tasks.outdated or tasks.dropped or tasks.disowned or tasks.restored:
        records.mark_incomplete()
    _take_away_outputs(plan)
    retire.outdate(records, {*tasks.outdated, *tasks.dropped, *tasks.disowned, *tasks.restored})
    needs_model = plan.salvage.needs_model(tasks.to_make.of_rows)
    plan.salvage.store_maps(needs_model=needs_model, but={*tasks.remade, *tasks.removed})
    _update_record(plan)
    plan.code.publish(tasks.kept_versions)
    inputs = plan.inputs_to_record()
    if inputs != records.published_inputs():
        records.write_inputs(inputs)
    if plan.changes_work or tasks.relisted or plan.is_an_upgrade:
        records.write_shards(plan.shards.lines())
    PreviousOutputs(records).put_back(plan.salvage.to_put_back, records.generations())
    if tasks.resigned:  # work under way is as good as ever, so only the messages are replaced
        records.clear_failures(records.failure_keys() & set(map(key_of, tasks.resigned)))
        changes.unqueue(stores)


def _take_away_outputs(plan: Plan) -> None:
    records = plan.records
    remade = set(plan.tasks.remade)
    removed = set(plan.tasks.removed)
    if remade:
        shards = [shard for shard in records.shards() if shard.id in remade]
        unlisted = remade - {shard.id for shard in shards}  # the run's records were deleted by hand
        shards += (shard for shard in plan.shards.shards() if shard.id in unlisted)
        retire.retire(records, shards, is_reusable=True, by_name=True)
    if removed:
        retire.retire(records, [shard for shard in records.shards() if shard.id in removed], is_reusable=True)
        records.mark_incomplete()
    if plan.finished.outdated:
        records.mark_incomplete()
        records.committed().delete(outdated_outputs(records, plan.finished.outdated))


def _update_record(plan: Plan) -> None:
    records, run = plan.records, plan.run
    changes.set_limits(records, run)
    record = records.require_run()
    updated = record.model_copy()
    updated.name = run.name
    updated.stale_after = run.stale_after
    updated.max_failed = run.max_failed
    updated.reuses_rows = run.by_rows and run.rows.reuse
    updated.home = records.store.location
    updated.step = run.step
    if differences(record.recipe, run):
        updated.recipe = stored_recipe(run)
    if record.format < FORMAT:
        updated.format = FORMAT
        updated.first_format = record.format
    if updated != record:
        records.update_run(updated)
