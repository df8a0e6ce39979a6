"""A plan in words: for `plan`, for the question on a terminal, and for the error elsewhere."""

from collections.abc import Iterator

from shardfleet.spec.forecast import Forecast
from shardfleet.spec.row_keys import ALWAYS_COUNTED
from shardfleet.text.display import one_line
from shardfleet.text.units import plural, show_amount, show_duration


def plan_rows(forecast: Forecast) -> Iterator[tuple[str, str]]:
    """As names and texts, for a table of two columns."""
    for position, reason in enumerate(forecast.reasons):
        yield "" if position else "why", reason
    counts = forecast.shards.model_dump()
    yield "shards", ", ".join(f"{action} {count:,}" for action, count in counts.items() if count) or "none"
    if forecast.rows:
        yield "rows", f"{forecast.rows.to_run:,} go to the model, {forecast.rows.reused:,} are reused"
    yield "price", _price(forecast)


def _price(forecast: Forecast) -> str:
    shards = forecast.shards.make + forecast.shards.remake
    if not (forecast.rows.to_run if forecast.rows else shards):
        return "nothing: the model is not called"
    if forecast.seconds is None:
        return "not measured yet" + ("; `run --head 20` measures it" if forecast.rows else "")
    parts = [f"about {show_duration(forecast.seconds)} of one consumer's time"]
    for name, amount in (forecast.counts or {}).items():
        if amount and not (forecast.rows and name in ALWAYS_COUNTED):
            parts.append(f"{show_amount(amount)} {one_line(name)}")
    return ", ".join(parts)


def plan_lines(forecast: Forecast) -> list[str]:
    return [f"  {name:<7} {text}" for name, text in plan_rows(forecast)]


def plan_heading(forecast: Forecast) -> str:
    shards = forecast.shards
    if forecast.asks:
        news = "finished work is out of date, so a run would ask first"
    elif shards.make or shards.remake or shards.remove:
        news = f"{plural(shards.make + shards.remake, 'shard')} to do"
    else:
        news = "nothing to do"
    return f"{one_line(forecast.name)}: {news}"
