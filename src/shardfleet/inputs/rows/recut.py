"""Cutting a table that has changed, so that its shards keep their numbers of rows. No I/O.

Then rows that were appended leave every finished shard as it was, and make new ones.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.tables.base import Span

Fields = dict[str, Any]

NO_ROWS: Fields = {"span": [0, 0, 1, 0], "about": 0}


class RowRange(NamedTuple):
    start: int
    end: int


def ranges_for(counts: Sequence[int], total: int, per_shard: int) -> Iterator[RowRange]:
    """Yield a range for each of `counts`, as far as the rows go, and then ranges of `per_shard` for the rest."""
    start = 0
    for count in counts:
        end = min(start + count, total)
        yield RowRange(start, end)
        start = end
    for first in range(start, total, per_shard):
        yield RowRange(first, min(first + per_shard, total))


class Cut:
    """A table's spans, each with its number of rows. `kind` says how a reader can get to a row."""

    def __init__(self, spans: Sequence[Span], kind: Literal["by row", "by span", "from the start"]) -> None:
        self._spans = spans
        self._kind = kind
        self._edges = list(accumulate((span.rows or 0 for span in spans), initial=0))
        self.rows = self._edges[-1]

    def fields_for(self, wanted: RowRange) -> Fields:
        """The fields of a shard that reads just these rows."""
        start, end = wanted
        count = end - start
        if not count:
            return NO_ROWS
        if self._kind == "from the start":
            return {"windows": [[start, count]], "about": count}
        first = bisect_right(self._edges, start) - 1
        last = bisect_left(self._edges, end) - 1
        rows = self._edges[last + 1] - self._edges[first]
        span = Span(self._spans[first].start, self._spans[last].end, self._spans[first].line, rows)
        if rows == count:
            return {"span": list(span), "about": count}
        if self._kind == "by row":
            return {"span": list(Span(start, end, rows=count)), "about": count}
        return {"span": list(span), "windows": [[start - self._edges[first], count]], "about": count}


def window_of(fields: Mapping[str, Any], position: int) -> list[int] | None:
    """How many rows of its input at `position` a shard skips and then takes. None if it takes all."""
    window: list[int] | None = fields["windows"][position] if "windows" in fields else None
    return window


def stated_rows(fields: Mapping[str, Any], position: int) -> int | None:
    """How many rows a shard takes of its input at `position`, if its fields say."""
    window = window_of(fields, position)
    return window[1] if window else Span(*fields.get("span", ())).rows


def with_first_rows(shards: Iterable[ShardSpec]) -> Iterator[ShardSpec]:
    """Tell each shard how many rows of its file come before its own. A file's pieces must come in their order."""
    rows_before: dict[str, int] = {}
    for shard in shards:
        fields = {key: value for key, value in shard.fields.items() if key != "first"}
        if len(shard.inputs) == 1 and rows_before.get(shard.inputs[0].path):
            fields["first"] = rows_before[shard.inputs[0].path]
        for position, source in enumerate(shard.inputs):
            rows_before[source.path] = rows_before.get(source.path, 0) + (stated_rows(fields, position) or 0)
        yield shard._replace(fields=fields)


def as_one_shard(shards: Iterable[ShardSpec]) -> ShardSpec:
    """A shard of all the files that these read, for a trial."""
    shards = list(shards)
    sources = tuple(dict.fromkeys(source for shard in shards for source in shard.inputs))
    fields = {key: shard.fields[key] for shard in shards for key in ("tables", "hive") if key in shard.fields}
    return ShardSpec(
        shards[0].id, sources, fields | {"about": sum(shard.fields["about"] for shard in shards)}
    )
