"""Every failed shard and row of a run, read from its output alone."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardfleet.output.pipeline import published_steps
from shardfleet.output.receipts import examined
from shardfleet.output.records import Records, Target, records_of
from shardfleet.spec.receipt import Receipt

_EXAMPLES = 10
_MOST_GROUPS = 1000
_NAME_OR_NUMBER = re.compile(r"""\S*/\S*|'[^']*'|"[^"]*"|(?<!answers )\b\d\w*""")  # but not an HTTP status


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


def failures_of(target: Target) -> Iterator[FailedItem]:
    """A pipeline's shards are named with their step, as in `embed/part-00000003`."""
    steps = published_steps(target)
    if not steps:
        yield from _failures_in(records_of(target))
    for name, step in steps.items():
        yield from (one._replace(shard=f"{name}/{one.shard}") for one in _failures_in(records_of(step)))


def _failures_in(records: Records) -> Iterator[FailedItem]:
    naming = records.require_run().naming
    stored = filter(None, map(records.failure, records.failure_keys()))
    failures = {failure.shard: failure for failure in stored}
    if failures:
        committed = records.committed(naming)
        for shard in records.shards():
            if shard.id in failures and not committed.has(shard.output_name(naming)):
                yield FailedItem(shard.id, None, failures[shard.id].summary)
    for receipt in receipts_with_failed_rows(records):
        for row, error in receipt["failed_rows"]:
            yield FailedItem(receipt["id"], row, error)


def grouped_by_error(failures: Iterable[FailedItem]) -> list[FailureGroup]:
    """The commonest first."""
    groups: dict[str, FailureGroup] = {}
    for failed in failures:
        kind = _NAME_OR_NUMBER.sub("", failed.error)
        if kind not in groups and len(groups) >= _MOST_GROUPS:
            kind = ""
        group = groups.setdefault(kind, FailureGroup(kind))
        if failed.row is None:
            group.shards += 1
        else:
            group.rows += 1
        if len(group.examples) < _EXAMPLES:
            group.examples.append(failed)
    return sorted(groups.values(), key=lambda group: (-group.shards, -group.rows))
