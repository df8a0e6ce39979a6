"""Every failed shard and row of a run, read from its output alone."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardfleet.output.receipts import examined
from shardfleet.output.records import Records
from shardfleet.spec.receipt import Receipt

_EXAMPLES = 10
_MOST_GROUPS = 1000


class FailedItem(NamedTuple):
    shard: str
    row: str | None
    error: str


@dataclass
class FailureGroup:
    """Failures whose errors differ only in names and numbers."""

    kind: str
    rows: int = 0
    shards: int = 0
    examples: list[FailedItem] = field(default_factory=list)


def receipts_with_failed_rows(records: Records) -> Iterator[Receipt]:
    record = records.require_run()
    outputs = records.outputs() if record.survey else set()
    return (receipt for receipt, _ in examined(records, outputs) if receipt.get("failed_rows"))


def failures_of(records: Records) -> Iterator[FailedItem]:
    naming, keys = records.require_run().naming, records.failure_keys()
    shards = {failure.shard: failure for failure in map(records.failure, keys) if failure}
    for shard in records.shards() if shards else ():
        if shard.id in shards and not records.committed(naming).has(shard.output_name(naming)):
            yield FailedItem(shard.id, None, shards[shard.id].summary)
    for receipt in receipts_with_failed_rows(records):
        yield from (FailedItem(receipt["id"], row, error) for row, error in receipt["failed_rows"])


def grouped_by_error(failures: Iterable[FailedItem]) -> list[FailureGroup]:
    """The commonest first."""
    groups: dict[str, FailureGroup] = {}
    for failed in failures:
        kind = re.sub(r"""\S*/\S*|'[^']*'|"[^"]*"|(?<!answers )\b\d\w*""", "", failed.error)
        kind = kind if kind in groups or len(groups) < _MOST_GROUPS else ""
        group = groups.setdefault(kind, FailureGroup(kind))
        group.rows += failed.row is not None
        group.shards += failed.row is None
        if len(group.examples) < _EXAMPLES:
            group.examples.append(failed)
    return sorted(groups.values(), key=lambda group: (-group.shards, -group.rows))
