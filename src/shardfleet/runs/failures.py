"""Every failed shard and row of a run, read from its output alone."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardfleet.model.receipt import Receipt
from shardfleet.outputs.receipts import examined
from shardfleet.outputs.records import Records

_EXAMPLES = 10
_MOST_GROUPS = 1000


class Failed(NamedTuple):
    shard: str
    row: str | None
    error: str


@dataclass
class Group:
    """Failures whose errors differ only in names and numbers."""

    kind: str
    rows: int = 0
    shards: int = 0
    examples: list[Failed] = field(default_factory=list)


def receipts_with_failed_rows(records: Records) -> Iterator[Receipt]:
    record = records.require_run()
    outputs = records.outputs() if record.survey else set()
    return (receipt for receipt, _ in examined(records, outputs) if receipt.get("failed_rows"))


def failures_of(records: Records) -> Iterator[Failed]:
    naming, keys = records.require_run().naming, records.failure_keys()
    shards = {failure.shard: failure for failure in map(records.failure, keys) if failure}
    for job in records.shards() if shards else ():
        if job.id in shards and not records.committed(naming).has(job.output_name(naming)):
            yield Failed(job.id, None, shards[job.id].summary)
    for receipt in receipts_with_failed_rows(records):
        yield from (Failed(receipt["id"], row, error) for row, error in receipt["failed_rows"])


def grouped_by_error(failures: Iterable[Failed]) -> list[Group]:
    """The commonest first."""
    groups: dict[str, Group] = {}
    for failed in failures:
        kind = re.sub(r"""\S*/\S*|'[^']*'|"[^"]*"|(?<!answers )\b\d\w*""", "", failed.error)
        kind = kind if kind in groups or len(groups) < _MOST_GROUPS else ""
        group = groups.setdefault(kind, Group(kind))
        group.rows += failed.row is not None
        group.shards += failed.row is None
        if len(group.examples) < _EXAMPLES:
            group.examples.append(failed)
    return sorted(groups.values(), key=lambda group: (-group.shards, -group.rows))
