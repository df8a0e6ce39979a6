"""Changes to a run's records. Each is made under the run's lock, and a reconcile follows."""

import os
import secrets
from collections.abc import Collection, Sequence
from itertools import islice

from shardfleet.model.errors import UsageError
from shardfleet.model.job import PRIVATE, Job, Naming
from shardfleet.model.status import RunState
from shardfleet.model.text import one_line, suggestion
from shardfleet.outputs.checkpoints import Checkpoints
from shardfleet.outputs.records import Records, RunRecord, key_of, shard_line
from shardfleet.outputs.schema import SharedSchema
from shardfleet.producer.plan import Plan
from shardfleet.producer.recipe import require_same_recipe
from shardfleet.producer.site import Site


def new_run_id() -> str:
    return secrets.token_hex(8)


def _record_for(plan: Plan, run_id: str) -> RunRecord:
    run = plan.run
    return RunRecord(
        format=2 if run.by_rows or run.naming != Naming(run.suffix) else 1,
        run_id=run_id,
        name=run.name,
        stale_after=run.stale_after,
        max_failed=run.max_failed,
        recipe=run.recipe,
        survey=plan.cutter.survey if plan.cutter else None,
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
        records.committed().delete(records.made_here())
    records.create_run(_record_for(plan, run_id))
    record = records.require_run()
    require_same_recipe(plan.run, record)
    return record


def replace_run(site: Site, plan: Plan, run_id: str) -> None:
    """Delete the run's work, and give its folder to the plan's recipe.

    `run.json` changes last, so a kill on the way leaves the old run, with fewer outputs.
    """
    records = site.records
    records.mark_incomplete()
    site.ledger.set_state(RunState.CANCELLED, "Its output was given to a new run.")
    records.raise_generations(job.id for job in records.shards())
    records.committed().stop_commits()
    records.committed().delete(records.made_here())
    records.forget_work()
    for queue in site.queues.arguments:
        site.broker.delete(queue)
    records.update_run(_record_for(plan, run_id))


def apply(site: Site, plan: Plan) -> None:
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
    if plan.choices.redo_changed and plan.changed_done:
        discard_outputs(records, select(records, plan.changed_done, None, None))
        plan.leave_out_vanished_pieces()
    if plan.added or plan.changed_open or plan.dropped:
        records.mark_incomplete()
    _outdate(records, plan.changed_open + plan.dropped)
    if (inputs := plan.inputs()) != records.published_inputs():
        records.write_inputs(inputs)
    if plan.differs:
        records.write_shards(plan.lines())
    if plan.resigned:  # work under way is as good as ever, so only the messages are replaced
        records.clear_failures(records.failure_keys() & set(map(key_of, plan.resigned)))
        _unqueue(site)


def _unqueue(site: Site) -> None:
    site.ledger.distrust_queued()
    for queue in (*site.queues.delayed.values(), site.queues.work):
        site.broker.purge(queue)


def delete_orphans(records: Records, shard_ids: Collection[str]) -> None:
    """Their outputs first: a kill then leaves shards that the next publish drops, and no file that nothing lists."""
    if shard_ids:
        discard_outputs(records, select(records, list(shard_ids), None, None))
        gone = set(shard_ids)
        records.write_shards(shard_line(job) for job in records.shards() if job.id not in gone)
    if (inputs := records.published_inputs()) and inputs.orphans:
        records.write_inputs(inputs.model_copy(update={"orphans": []}))


def _outdate(records: Records, shard_ids: Collection[str]) -> None:
    if shard_ids:
        records.raise_generations(shard_ids)
        records.clear_failures(records.failure_keys() & set(map(key_of, shard_ids)))
        Checkpoints(records.store).drop(shard_ids)


def limit_to(site: Site, count: int | None) -> None:
    """Let only the first `count` shards with no output be queued; None lets all."""
    records = site.records
    if count is None:
        records.release_only(None)
        return
    _unqueue(site)  # an earlier publish may have queued more
    naming, outputs, failures = records.require_run().naming, records.outputs(), records.failure_keys()
    unsettled = (
        job.id
        for job in records.shards()
        if job.output_name(naming) not in outputs and key_of(job.id) not in failures
    )
    records.release_only(islice(unsettled, count))


def unblock(site: Site) -> None:
    """After a broken recipe is mended, nothing that it failed counts against any shard."""
    stop = site.records.stop()
    if stop is not None and stop.state == RunState.BLOCKED:
        site.records.clear_failures(site.records.failure_keys())
        site.ledger.clear_histories()
        site.records.clear_stop()


def retry(site: Site) -> int:
    """Give failed shards a fresh set of attempts. Returns how many there were."""
    keys = site.records.failure_keys()
    site.records.clear_failures(keys)
    site.broker.purge(site.queues.dead)
    site.ledger.note_retry(len(keys))
    unblock(site)
    return len(keys)


def select(
    records: Records, shard_ids: Sequence[str], consumer: str | None, code_hash: str | None
) -> list[Job]:
    """Shards by id or output name, by the consumer or host that made them, or by the start of a code hash."""
    naming = records.require_run().naming
    named = set(shard_ids)
    if consumer or code_hash:
        named |= {
            receipt["id"]
            for receipt in records.receipts(records.outputs(), naming)
            if (
                not consumer
                or consumer in (receipt["consumer"], (receipt["consumer"] or "").rpartition("-")[0])
            )
            and (not code_hash or (receipt["code_hash"] or "").startswith(code_hash))
        }
    jobs = [job for job in records.shards() if job.id in named]
    # An output name counts only where no shard has it as its id.
    by_output = named - {job.id for job in jobs}
    jobs += [job for job in records.shards() if job.output_name(naming) in by_output] if by_output else []
    for unknown in sorted(by_output - {job.output_name(naming) for job in jobs}):
        raise UsageError(
            f"The run has no shard `{one_line(unknown)}`.",
            suggestion(unknown, (job.id for job in islice(records.shards(), 10_000)))
            or "Ids are listed in _shardfleet/shards.jsonl.",
        )
    return jobs


def discard_outputs(records: Records, jobs: Sequence[Job]) -> None:
    """The generation rises before the delete, so that a late writer's old bytes are known for what they are."""
    if jobs:
        naming = records.require_run().naming
        records.mark_incomplete()
        _outdate(records, {job.id for job in jobs})
        records.committed().delete([job.output_name(naming) for job in jobs])
        if SharedSchema(records).latest()[1] and not records.has_outputs():
            # No file has the old column types any more, so new code may choose others.
            _outdate(records, {job.id for job in records.shards()})
            SharedSchema(records).drop()
        if (released := records.released()) is not None:
            records.release_only(released | {job.id for job in jobs})
