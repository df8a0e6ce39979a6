"""The plans of all the runs that a command is for: a pipeline's steps in their order, or else one run."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from typing_extensions import Self

from shardfleet.output.pipeline import pipeline_record
from shardfleet.output.receipts import own_receipts
from shardfleet.output.records import records_of
from shardfleet.output.row_records import RowRecords
from shardfleet.planning.choices import Choices
from shardfleet.planning.plan import Plan
from shardfleet.planning.staleness import Staleness
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.spec.steps import naming_the_step
from shardfleet.text.display import one_line


class Plans:
    def __init__(self, run: Run, choices: Choices) -> None:
        _require_own_folder(run)
        self.run = run
        self.choices = choices
        self._by_output: dict[str, Plan] = {}
        with ExitStack() as closing:
            for one in run.served_runs:
                source = self._by_output.get(one.source_location or "")
                with naming_the_step(one.step):
                    plan = Plan(one, records_of(one), choices_for(one, run, choices), source)
                self._by_output[one.output_location] = closing.enter_context(plan)
            closing.pop_all()

    def __iter__(self) -> Iterator[Plan]:
        return iter(self._by_output.values())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for plan in self:
            plan.close()

    @property
    def first(self) -> Plan:
        return next(iter(self))

    @property
    def unanswered(self) -> frozenset[Staleness]:
        return frozenset().union(*(plan.tasks.unanswered for plan in self))

    def agree(self, choices: Choices) -> None:
        """Take in a yes to all that is unanswered."""
        self.choices = choices
        for plan in self:
            plan.agree(replace(plan.choices, given=choices.given))


def _require_own_folder(run: Run) -> None:
    """A folder holds one run, or the steps of one pipeline."""
    records = records_of(run.outer_location)
    has_steps = bool(run.steps or run.step)
    if has_steps and records.run():
        holds = "a run with no steps"
    elif not has_steps and pipeline_record(records):
        holds = "the steps of a pipeline"
    else:
        return
    raise UsageError(f"{one_line(records.store.location)} holds {holds}.", "Choose another `output`.")


def choices_for(step: Run, run: Run, choices: Choices) -> Choices:
    """What the choices for a whole pipeline come to for one of its steps."""
    if not run.steps:
        return choices
    choices = replace(choices, with_its_source=True)
    if choices.head is None:
        return choices
    trial = _trial_in(step, run, choices.head)
    return replace(choices, head=trial.rows if step.by_rows else trial.parts)


class Trial(NamedTuple):
    """What a trial's first rows have become, by the time that they reach a step."""

    rows: int
    parts: int  # that hold them


def _trial_in(step: Run, run: Run, head: int) -> Trial:
    """By what the steps before have stored. One that takes whole shards does not say which rows come from which."""
    if step.step is None or step.step.reads is None:
        return Trial(head, 1)
    source = run.step_runs[step.step.reads]
    before = _trial_in(source, run, head)
    return _made_from(source, before.rows) if source.by_rows else before


def _made_from(step: Run, rows: int) -> Trial:
    """What a step's first `rows` input rows have made, as far as its parts are committed."""
    records = records_of(step)
    record = records.run()
    made = Trial(0, 0)
    for shard in sorted(records.shards(), key=lambda shard: shard.id) if record else ():
        assert record is not None
        receipt = next(own_receipts(records, {shard.output_name(record.naming)}), None) if rows > 0 else None
        if receipt is None:
            break
        row_record = RowRecords(records).read(receipt.get("rows"))
        outputs = row_record.outputs[:rows] if row_record else [int(receipt["counts"].get("rows_out", 0))]
        made = Trial(made.rows + sum(max(count, 0) for count in outputs), made.parts + 1)
        rows -= int(receipt["counts"].get("rows_in", 0))
    return made
