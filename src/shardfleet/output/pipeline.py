"""A pipeline's own folder. It holds a folder for each step, their names, the host record, and `_SUCCESS`."""

from collections.abc import Sequence

from pydantic import BaseModel

from shardfleet.output.parts import parts_of, reads_just
from shardfleet.output.records import Records, Target, records_of
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import PRIVATE, SUCCESS
from shardfleet.spec.steps import require_step, require_tables
from shardfleet.storage import open_store

_STEPS = f"{PRIVATE}/steps.json"


class PipelineRecord(BaseModel):
    name: str
    steps: list[str]  # each after the one that it reads
    former_steps: list[str] = []  # whose folders are still there
    stale_after: float = 30


def pipeline_record(records: Records) -> PipelineRecord | None:
    record = records.load(_STEPS, PipelineRecord)
    if record:
        require_tables({name: {} for name in record.steps})  # they become paths
    return record


def step_records(records: Records, name: str) -> Records:
    return Records(open_store(f"{records.store.location}/{name}"), is_step=True)


def served_records(records: Records) -> list[Records]:
    """Those of a pipeline's steps, or else the run's own."""
    record = pipeline_record(records)
    return [step_records(records, name) for name in record.steps] if record else [records]


def steps_of(target: Target) -> dict[str, Target]:
    """A pipeline's steps by name, whether it is given by its keys or by its output. Empty for any other run."""
    if isinstance(target, Run):
        return dict(target.step_runs)
    records = records_of(target)
    record = pipeline_record(records)
    return {name: f"{records.store.location}/{name}" for name in record.steps} if record else {}


def published_steps(target: Target) -> dict[str, Target]:
    """Like `steps_of`, without those that have no record yet. If none has, it raises as `require_run` does."""
    steps = steps_of(target)
    published = {name: step for name, step in steps.items() if records_of(step).run()}
    if steps and not published:
        records_of(target).require_run()
    return published


def narrowed(output: str, step: str) -> str:
    """The output of one step."""
    steps = steps_of(output)
    if not steps:
        raise UsageError(f"{output} is not the output of a run with [steps].", "Leave out --step.")
    require_step(step, steps)
    return str(steps[step])


def former_steps(records: Records, steps: Sequence[str]) -> list[str]:
    """The steps that have a folder here and are not among `steps`."""
    record = pipeline_record(records)
    known = [*record.former_steps, *record.steps] if record else []
    return [name for name in known if name not in steps and step_records(records, name).run()]


def record_steps(run: Run) -> None:
    """Name the pipeline's steps in its folder, before any of them is published."""
    records = records_of(run)
    steps = list(run.step_runs)
    stale_after = max(step.stale_after for step in run.served_runs)
    record = PipelineRecord(
        name=run.name, steps=steps, former_steps=former_steps(records, steps), stale_after=stale_after
    )
    if record != pipeline_record(records):
        records.store.prepare()
        records.mark_incomplete()
        records.store.write(_STEPS, record.model_dump_json(indent=2).encode())


def has_success(records: Records) -> bool:
    return records.store.stat(SUCCESS) is not None


def conclude(records: Records) -> None:
    """Write the pipeline's `_SUCCESS` if every step is complete, and is made from its source as that is now."""
    if pipeline_record(records) is None or has_success(records):
        return
    steps = served_records(records)
    if not (all(map(has_success, steps)) and all(map(agrees_with_its_source, steps))):
        return
    records.store.write(SUCCESS, b"")
    if not all(map(has_success, steps)):  # one has been reopened meanwhile
        records.mark_incomplete()


def agrees_with_its_source(records: Records) -> bool:
    place = records.require_run().step
    if place is None or place.reads is None:
        return True
    return reads_just(records.shards(), parts_of(records.beside(place.reads)))
