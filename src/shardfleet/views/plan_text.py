"""A plan in words: for `plan`, for the question on a terminal, and for the error elsewhere."""

from collections.abc import Iterator

from shardfleet.spec.forecast import Forecast, PlannedRows
from shardfleet.spec.row_keys import ALWAYS_COUNTED
from shardfleet.text.display import one_line
from shardfleet.text.units import plural, show_amount, show_duration


def plan_rows(forecast: Forecast) -> Iterator[tuple[str, str]]:
    """As names and texts, for a table of two columns."""
    if forecast.steps:
        yield from _rows_of_steps(forecast)
        return
    for position, reason in enumerate(forecast.reasons):
        yield "" if position else "why", reason
    counts = forecast.shards.model_dump()
    yield "shards", ", ".join(f"{action} {count:,}" for action, count in counts.items() if count) or "none"
    if forecast.rows:
        yield "rows", _rows_line(forecast, forecast.rows)
    yield "price", _price(forecast)


def _rows_of_steps(forecast: Forecast) -> Iterator[tuple[str, str]]:
    for name, step in forecast.steps.items():
        yield name, _news(step)
        if step.reasons:
            yield from (("", f"  {key:<7} {text}") for key, text in plan_rows(step))
    slowest = max(forecast.steps, key=lambda name: forecast.steps[name].seconds or 0)
    yield "price", _price(forecast) + (f"; the bottleneck is {slowest}" if forecast.seconds else "")


def _rows_line(forecast: Forecast, rows: PlannedRows) -> str:
    if not forecast.awaited:
        return f"{rows.to_run:,} go to the model, {rows.reused:,} are reused"
    if forecast.seconds is None:
        return "as many as the step before makes"
    return (
        f"about {rows.to_run:,} go to the model, if all that the step before makes anew comes out different"
    )


def _price(forecast: Forecast) -> str:
    shards = forecast.shards.make + forecast.shards.remake
    is_unknown = forecast.awaited and forecast.seconds is None
    calls = forecast.rows.to_run if forecast.rows else shards
    if not (calls or is_unknown or any(step.seconds for step in forecast.steps.values())):
        return "nothing: the model is not called"
    if forecast.seconds is None:
        return "not measured yet" + ("; `run --head 20` measures it" if forecast.rows else "")
    parts = [f"about {show_duration(forecast.seconds)} of one consumer's time"]
    for name, amount in (forecast.counts or {}).items():
        if amount and not (forecast.rows and name in ALWAYS_COUNTED):
            parts.append(f"{show_amount(amount)} {one_line(name)}")
    return ", ".join(parts)


def plan_lines(forecast: Forecast) -> list[str]:
    width = max([7, *map(len, forecast.steps)])
    return [f"  {name:<{width}} {text}" for name, text in plan_rows(forecast)]


def plan_heading(forecast: Forecast) -> str:
    return f"{one_line(forecast.name)}: {_news(forecast)}"


def _news(forecast: Forecast) -> str:
    shards = forecast.shards
    if forecast.asks:
        return "finished work is out of date, so a run would ask first"
    if shards.make or shards.remake or shards.remove:
        return f"{plural(shards.make + shards.remake, 'shard')} to do"
    return "nothing to do"
