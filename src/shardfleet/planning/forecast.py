"""A plan as the user sees it: what would be kept, made, remade and removed, why, and at what price."""

from collections.abc import Iterator

from shardfleet.planning import recipe
from shardfleet.planning.finished import Measurements
from shardfleet.planning.plan import Plan
from shardfleet.planning.staleness import Staleness
from shardfleet.planning.tasks import StaleOutputs
from shardfleet.spec.forecast import Forecast, PlannedRows, PlannedShards
from shardfleet.text.display import one_line, some_of
from shardfleet.text.units import plural
from shardfleet.usercode.project import NOTEBOOK_FILE

_MOST_NAMED = 20


def forecast_of(plan: Plan) -> Forecast:
    """It reads any unfinished table whose rows are not stated, to count them."""
    tasks = plan.tasks
    remade = len(set(tasks.remade) - set(tasks.restored) - _held_back(plan))
    remade = max(remade, min(tasks.replaced, tasks.to_make.shards))
    shards = PlannedShards(
        keep=tasks.kept + len(tasks.restored),
        make=tasks.to_make.shards - remade,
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
    )
    _add_price(forecast, _measurements(plan), tasks.to_make.shards)
    return forecast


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
    rows.reused += sum(int(entry["receipt"]["counts"]["rows_in"]) for entry in salvage.to_put_back)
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


def _rounded(amount: float) -> int | float:
    amount = round(amount, 3)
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
        case Staleness.TRIAL:
            yield f"A trial took only the first rows of {names}."
        case Staleness.FAILED_ROWS:
            yield f"Failed rows are tried again in {outputs}."


def _shown(name: str) -> str:
    return "the handler, or something that it uses, in the notebook" if name == NOTEBOOK_FILE else name
