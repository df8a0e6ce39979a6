"""Counting what a summary must own up to: outputs that a fresh run would not make, and things left out."""

from collections.abc import Collection
from contextlib import suppress

from shardfleet.consumer.handler_check import check_handler
from shardfleet.output.receipts import with_adopted
from shardfleet.output.records import Records
from shardfleet.planning.plan import Plan
from shardfleet.spec.errors import ShardfleetError
from shardfleet.spec.receipt import Origins
from shardfleet.spec.run import Run
from shardfleet.spec.status import MOST_NAMED, Caveats, RunStatus
from shardfleet.usercode.imports import hash_without_importing

_MOST_RECEIPTS_READ = 20_000  # of an unfinished run; in a bucket each is a request


def stored_caveats(records: Records, origins: Origins | None) -> Caveats:
    inputs, origins = records.published_inputs(), origins or Origins()
    orphans = inputs.orphans if inputs else []
    return Caveats(
        orphans=len(orphans),
        orphan_ids=orphans[:MOST_NAMED],
        code_versions=len(origins.by_code),
        adopted=origins.adopted,
        strays=origins.strays,
        skipped_lines=origins.skipped_lines,
        kept_changed=len(records.kept_changed()),
    )


def with_caveats(status: RunStatus, plan: Plan, *, may_import: bool = True) -> RunStatus:
    """Add what the plan and today's code show. It may import the handler, in a process of its own."""
    origins = _origins(plan, status)
    status.caveats = caveats = stored_caveats(plan.records, origins)
    caveats.dropped = len(plan.dropped)
    caveats.second_names = plan.warnings.second_names
    caveats.skipped_lines += plan.warnings.skipped_lines
    if plan.record is None and len(origins.by_code) == 1:  # they have all just been made
        caveats.old_code = 0
    elif origins.by_code and (today := _code_hash(plan.run, origins.by_code, may_import)):
        caveats.old_code = sum(origins.by_code.values()) - origins.by_code.get(today, 0)
    return status


def _origins(plan: Plan, status: RunStatus) -> Origins:
    records, origins = plan.records, Origins()
    if (summary := records.summary()) and summary.origins:
        return summary.origins
    if summary or 0 < status.shards.done <= _MOST_RECEIPTS_READ:
        unfinished = () if summary else with_adopted(records, records.outputs(), plan.naming)
        for receipt in records.final_receipts() if summary else (found.receipt for found in unfinished):
            origins.add(receipt)
    return origins


def _code_hash(run: Run, likely: Collection[str], may_import: bool) -> str | None:
    with suppress(
        ShardfleetError, OSError
    ):  # a handler that does not load here takes nothing from a finished run
        if (found := hash_without_importing(run)) in likely:
            return found
        return check_handler(run) if may_import else None
    return None
