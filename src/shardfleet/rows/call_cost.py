"""What one call of a row handler has cost, in the counts that `[quota]` limits."""

from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any

from shardfleet.rows.items import Batch
from shardfleet.rows.results import Results
from shardfleet.spec.quota_keys import CALLS
from shardfleet.spec.receipt import Counts


def cost_of_call(names: Iterable[str], batch: Batch, results: Results) -> Counts:
    """Columns are summed as `rows.count` sums them: lists by their lengths."""
    cost: Counts = {CALLS: 1, "rows_in": batch.items, "rows_out": batch.items - len(results.exceptions)}
    for name in names:
        if name not in cost:
            values = _listed(results.columns[name]) if name in results.columns else _kept(batch, name)
            cost[name] = sum(map(_amount, values))
    return cost


def _listed(column: Any) -> list[Any]:
    return column if type(column) is list else list(column.to_pylist())


def _kept(batch: Batch, name: str) -> Iterator[Any]:
    for part in batch.parts:
        row_slice = part.row_slice
        first = row_slice.at + row_slice.row_of(part.number)
        yield from _listed(row_slice.chunk.kept.get(name, [])[first : first + len(part.values)])


def _amount(value: Any) -> float:
    if isinstance(value, Real):
        return float(value) if value == value else 0  # NaN is not itself
    is_a_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if is_a_list else 0
