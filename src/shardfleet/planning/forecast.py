"""A plan as the user sees it: what would be kept, made, remade and removed, why, and at what price."""

import math
from collections import Counter
from collections.abc import Iterator

from shardfleet.output.spend import SpendFiles
from shardfleet.planning import recipe
from shardfleet.planning.finished import Measurements
from shardfleet.planning.plan import Plan
from shardfleet.planning.plans import Plans
from shardfleet.planning.staleness import Staleness
from shardfleet.planning.tasks import StaleOutputs
from shardfleet.spec.forecast import Forecast, PlannedRows, PlannedShards
from shardfleet.spec.quota_keys import CALLS
from shardfleet.spec.receipt import Counts, add_counts
from shardfleet.spec.run import Run
from shardfleet.text.display import one_line, some_of
from shardfleet.text.units import plural
from shardfleet.usercode.project import NOTEBOOK_FILE

_MOST_NAMED = 20


def forecast_of_all(plans: Plans) -> Forecast:
    """Of a pipeline, with one for each step. Or else of the one run."""
    if not plans.run.steps:
        return forecast_of(plans.first)
    steps: dict[str, Forecast] = {}
    for name, plan in zip(plans.run.step_runs, plans, strict=True):
        source = plans.run.step_runs[name].place.reads
        steps[name] = forecast_of(plan, steps.get(source or ""))
    return _summed(plans.run, steps)


def _summed(run: Run, steps: dict[str, Forecast]) -> Forecast:
    shards: Counter[str] = Counter()
    rows: Counter[str] = Counter()
    counts: Counts = {}
    for step in steps.values():
        shards.update(step.shards.model_dump())
        rows.update(step.rows.model_dump() if step.rows else {})
        add_counts(counts, step.counts or {})
    with_work = [step for step in steps.values() if step.shards.make or step.shards.remake]
    is_measured = all(step.seconds is not None for step in with_work)
    return Forecast(
        name=run.name,
        output=run.output_location,
        shards=PlannedShards(**shards),
        rows=PlannedRows(**rows) if rows else None,
        reasons=[f"{name}: {reason}" for name, step in steps.items() for reason in step.reasons],
        asks=any(step.asks for step in steps.values()),
        seconds=round(sum(step.seconds or 0 for step in with_work), 3) if is_measured else None,
        counts={name: _rounded(amount) for name, amount in counts.items()} if is_measured else None,
        awaited=sum(step.awaited for step in steps.values()),
        steps=steps,
    )


def forecast_of(plan: Plan, source: Forecast | None = None) -> Forecast:
    """It reads any unfinished table whose rows are not stated, to count them. `source` is that of `plan.source`."""
    tasks = plan.tasks
    awaited = len(tasks.awaited)
    if source and plan.choices.head is not None:
        awaited = min(awaited, source.shards.make + source.shards.remake)
    to_make = tasks.to_make.shards + awaited
    remade = len(set(tasks.remade) - set(tasks.restored) - _held_back(plan))
    remade = min(max(remade, tasks.replaced), to_make)
    shards = PlannedShards(
        keep=tasks.kept + len(tasks.restored),
        make=to_make - remade,
        remake=remade,
        remove=len(tasks.removed) + max(tasks.replaced - remade, 0),
    )
    forecast = Forecast(
        name=plan.run.name,
        output=plan.records.store.location,
        shards=shards,
        rows=_rows(plan),
        reasons=list(_reasons(plan, shards)),
        asks=bool(tasks.unanswered),
        awaited=awaited,
    )
    if forecast.rows and awaited:
        _add_awaited_rows(forecast.rows, plan, source, awaited)
    _add_price(forecast, _measurements(plan), to_make)
    if plan.run.llm and forecast.rows and forecast.counts is not None:
        from shardfleet.planning.prompt_price import price_of_rows  # its imports are optional

        spent = SpendFiles(plan.records).totals()
        price = price_of_rows(plan.run, spent, plan.tasks.to_make.of_rows, forecast.rows.to_run)
        forecast.counts |= {name: _rounded(amount) for name, amount in price.items()}
    _allow_for_rates(forecast, plan.run, to_make)
    return forecast


def _add_awaited_rows(rows: PlannedRows, plan: Plan, source: Forecast | None, shards: int) -> None:
    """Estimate them by what each of the source's rows has made so far. Those that it makes anew count as changed."""
    if plan.source and source and source.rows:
        measured = _measurements(plan.source)
        made_by_a_row = measured.counts.get("rows_out", 0) / measured.rows if measured.rows else 1
        changed = source.rows.to_run * made_by_a_row
        to_come = changed + max(source.rows.reused - plan.source.tasks.kept_rows, 0) * made_by_a_row
    else:
        measured = _measurements(plan)
        changed = to_come = shards * measured.rows / max(measured.shards, 1)
    to_run = math.ceil(max(changed, to_come - plan.salvage.rows_on_offer))
    rows.to_run += to_run
    rows.reused += max(round(to_come) - to_run, 0)


def _held_back(plan: Plan) -> set[str]:
    """The shards whose outputs go, and that lie beyond a trial's rows."""
    if plan.choices.head is None:
        return set()
    return set(plan.tasks.remade) - plan.tasks.released - set(plan.tasks.restored)


def _rows(plan: Plan) -> PlannedRows | None:
    if plan.sharder is None:
        return None
    salvage = plan.salvage
    rows = PlannedRows(reused=plan.tasks.kept_rows, to_run=0)
    rows.reused += salvage.rows_put_back
    for shard in plan.tasks.to_make.of_rows:
        count = salvage.rows_in[shard.id] if shard.id in salvage.rows_in else plan.sharder.count(shard)
        rows.reused += salvage.rows_reused(shard)
        rows.to_run += count - salvage.rows_reused(shard)
    return rows


def _measurements(plan: Plan) -> Measurements:
    if plan.finished.measured.shards:
        return plan.finished.measured
    measured = Measurements()
    for entry in plan.salvage.previous.values():
        measured.add(entry["receipt"])
    return measured


def _add_price(forecast: Forecast, measured: Measurements, shards: int) -> None:
    so_far = measured.rows if forecast.rows else measured.shards
    if so_far:
        share = (forecast.rows.to_run if forecast.rows else shards) / so_far
        forecast.counts = {name: _rounded(total * share) for name, total in measured.counts.items()}
        forecast.seconds = round(measured.seconds * share, 3)


def _allow_for_rates(forecast: Forecast, run: Run, shards: int) -> None:
    """A trial may have been too short to be held back by `[quota]`."""
    if forecast.seconds is None:
        return
    items = run.rows.batch_size if run.each == "batch" else 1
    counts = {CALLS: forecast.rows.to_run / items if forecast.rows else shards} | (forecast.counts or {})
    for name, amount, seconds in run.quota_limits.rates:
        forecast.seconds = max(forecast.seconds, round(counts.get(name, 0) / amount * seconds, 3))


def _rounded(amount: float) -> int | float:
    amount = round(float(amount), 3) if abs(amount) >= 1 else float(f"{amount:.3g}")
    return round(amount) if amount >= 100 or amount.is_integer() else amount


def _reasons(plan: Plan, shards: PlannedShards) -> Iterator[str]:
    tasks = plan.tasks
    for cause in Staleness:
        if cause in tasks.findings:
            yield from _reasons_for(cause, tasks.findings[cause], plan)
    if tasks.added and plan.record:
        yield f"There are new inputs, for {plural(tasks.added, 'new shard')}."
    unfinished = shards.make - (tasks.added if plan.record else 0)
    if unfinished > 0 and not tasks.replaced:
        yield f"No output exists yet for {plural(unfinished, 'shard')}."
    if held := _held_back(plan):
        yield f"Beyond the trial's rows, {plural(len(held), 'output')} will wait for a whole run to be made again."
    if tasks.restored:
        yield f"An earlier output is right again for {plural(len(tasks.restored), 'shard')}, and is put back."
    if tasks.dropped:
        yield f"The inputs of {plural(len(tasks.dropped), 'unfinished shard')} are gone: {some_of(tasks.dropped)}."
    if tasks.failed:
        yield f"Only --retry-failed tries {plural(len(tasks.failed), 'failed shard')} again."
    if libraries := plan.code.changed_libraries():
        yield f"Libraries have changed, which remakes nothing: {some_of(libraries)}."


def _reasons_for(cause: Staleness, finding: StaleOutputs, plan: Plan) -> Iterator[str]:
    outputs = plural(finding.outputs, "output")
    names = some_of(sorted(finding.names), _MOST_NAMED)
    differences = [plan.code.differences(key) for key in sorted(plan.tasks.stale_versions)]
    match cause:
        case Staleness.FOREIGN:
            yield f"shardfleet did not make {plural(finding.outputs, 'file')} with an output's name: {names}."
        case Staleness.DAMAGED:
            yield f"The size or the content of {outputs} is not what its receipt says: {names}."
        case Staleness.GONE:
            yield f"Inputs of {outputs} are gone: {names}."
        case Staleness.RECIPE:
            lines = [line for found in differences for line in found.recipe.values()]
            if plan.replaced:
                lines += recipe.differences(plan.replaced.recipe, plan.run).values()
            yield from (f"The recipe has changed. {one_line(line)}" for line in dict.fromkeys(lines))
        case Staleness.CODE:
            code = [_shown(name) for found in differences for name in found.code]
            yield f"The code has changed: {some_of(list(dict.fromkeys(code)), _MOST_NAMED)}."
        case Staleness.INPUT:
            named = " That includes files that rows name." if plan.inputs.named_files_changed else ""
            yield f"The input of {outputs} has changed: {names}.{named}"
        case Staleness.SOURCE:
            yield f"The step before makes the input of {outputs} again. What comes out the same costs nothing."
        case Staleness.TRIAL:
            yield f"A trial took only the first rows of {names}."
        case Staleness.FAILED_ROWS:
            yield f"Failed rows are tried again in {outputs}."


def _shown(name: str) -> str:
    return "the handler, or something that it uses, in the notebook" if name == NOTEBOOK_FILE else name
