"""Changes to a run's records. Each is made under the run's lock, and a reconcile follows."""

import secrets
from collections.abc import Collection, Sequence
from itertools import islice

from shardfleet.model.errors import UsageError
from shardfleet.model.job import Job
from shardfleet.model.status import RunState
from shardfleet.model.text import one_line, suggestion
from shardfleet.outputs.checkpoints import Checkpoints
from shardfleet.outputs.records import Records, RunRecord, key_of
from shardfleet.outputs.schema import SharedSchema
from shardfleet.producer.plan import Plan
from shardfleet.producer.recipe import require_same_recipe
from shardfleet.producer.site import Site


def new_run_id() -> str:
    return secrets.token_hex(8)


def start_run(plan: Plan, run_id: str) -> RunRecord:
    """Create `run.json`. If another publish got there first, its id stands."""
    run, records = plan.run, plan.records
    records.store.prepare()
    records.create_run(
        RunRecord(
            format=2 if run.by_rows or run.naming.folder else 1,
            run_id=run_id,
            name=run.name,
            stale_after=run.stale_after,
            recipe=run.recipe,
            survey=plan.cutter.survey if plan.cutter else None,
        )
    )
    record = records.require_run()
    require_same_recipe(run, record)
    return record


def apply(plan: Plan) -> None:
    """Store the plan's shard list. Messages that describe older inputs stop being wanted."""
    records, run = plan.records, plan.run
    record = records.require_run()
    if (record.name, record.stale_after) != (run.name, run.stale_after):
        records.update_run(record.model_copy(update={"name": run.name, "stale_after": run.stale_after}))
    if plan.added or plan.changed_open or plan.dropped:
        records.mark_incomplete()
    _outdate(records, plan.changed_open + plan.dropped)
    if plan.differs:
        records.write_shards(plan.lines())


def _outdate(records: Records, shard_ids: Collection[str]) -> None:
    if shard_ids:
        records.raise_generations(shard_ids)
        records.clear_failures(records.failure_keys() & set(map(key_of, shard_ids)))
        Checkpoints(records.store).drop(shard_ids)


def limit_to(records: Records, count: int | None) -> None:
    """Let only the first `count` shards with no output be queued; None lets all."""
    if count is None:
        records.release_only(None)
        return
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
        records.store.delete(job.output_name(naming) for job in jobs)
        if SharedSchema(records).latest()[1] and records.outputs().isdisjoint(
            job.output_name(naming) for job in records.shards()
        ):
            # No file has the old column types any more, so new code may choose others.
            _outdate(records, {job.id for job in records.shards()})
            SharedSchema(records).drop()
        if (released := records.released()) is not None:
            records.release_only(released | {job.id for job in jobs})
