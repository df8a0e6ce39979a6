"""What a run's finished shards are held to. The limits may change between runs, and today's count. No I/O."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pydantic import BaseModel, field_serializer

from shardfleet.spec.checks import failed_check
from shardfleet.spec.key_table import allowed_by
from shardfleet.spec.receipt import Receipt
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.text.display import one_line
from shardfleet.text.units import plural

_ANY_NUMBER = 10**9
_ESTIMATE_SLACK = 10  # a file that was not cut may hold this many times the rows that its size suggests


class Limits(BaseModel):
    checks: dict[str, tuple[float, float]] = {}
    max_failed_rows: int | str = 0

    @field_serializer("checks", when_used="json")
    def _as_text(self, checks: dict[str, tuple[float, float]]) -> dict[str, list[str]]:
        """JSON has no infinity."""
        return {expression: [*map(repr, bounds)] for expression, bounds in checks.items()}

    def failed_rows_allowed(self, rows: float) -> int | None:
        """How many may fail in a run of so many rows. None where the limit is on each shard."""
        return allowed_by(self.max_failed_rows, rows) if isinstance(self.max_failed_rows, str) else None


class LimitBreach(NamedTuple):
    """Why a run whose shards have their outputs is no success."""

    reason: str
    shards: list[str]  # those to make again
    failed_checks: Sequence[str] = ()  # those among them of which no row is to be trusted


def most_rows_in(shard: ShardSpec) -> int:
    """The most rows that a shard may turn out to have."""
    if shard.is_awaited:
        return _ANY_NUMBER
    about: int = shard.fields.get("about", 0)
    *_, counted_rows = shard.fields.get("span", [None])
    if shard.head is not None:
        return shard.head
    return about * _ESTIMATE_SLACK if counted_rows is None else about


def _too_many_failed_rows(receipt: Receipt, limits: Limits) -> str | None:
    failed = receipt.get("failed_rows", [])
    most = limits.max_failed_rows
    if not (isinstance(most, int) and len(failed) > most):
        return None
    row, error = failed[0]
    return f"{plural(len(failed), 'row')} failed, and max_failed_rows is {most}. {one_line(row)}: {error.rstrip('.')}"


def breach_of(receipts: Iterable[Receipt], limits: Limits, rows_to_come: int = 0) -> LimitBreach | None:
    """How the finished shards break the limits, if they do. The other shards may add `rows_to_come` rows."""
    problems = {}
    failed_checks = []
    with_failed_rows = []
    rows = failed_rows = 0
    for receipt in receipts:
        if receipt["consumer"] is None:  # an adopted output has no counts
            continue
        if problem := failed_check(limits.checks, receipt["counts"]):
            failed_checks.append(receipt["id"])
        if problem := _too_many_failed_rows(receipt, limits) or problem:
            problems[receipt["id"]] = problem
        rows += int(receipt["counts"].get("rows_in", 0))
        if failed := receipt.get("failed_rows"):
            failed_rows += len(failed)
            with_failed_rows.append(receipt["id"])
    if problems:
        shard, problem = min(problems.items())
        count = plural(len(problems), "finished shard")
        return LimitBreach(
            f"Today's limits do not allow {count}. In {one_line(shard)}: {problem}.",
            sorted(problems),
            failed_checks,
        )
    allowed = limits.failed_rows_allowed(rows + rows_to_come)
    if allowed is None or failed_rows <= allowed:
        return None
    reason = (
        f"{plural(failed_rows, 'row')} of {rows:,} failed, and max_failed_rows is {limits.max_failed_rows} "
        f"of the run, which is {allowed:,}. `shardfleet failures` lists them."
    )
    return LimitBreach(reason, sorted(with_failed_rows))
