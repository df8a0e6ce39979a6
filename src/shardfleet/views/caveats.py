"""Counting what a summary must own up to: outputs that a fresh run would not make, and things left out."""

from shardfleet.output.code_versions import CodeVersions
from shardfleet.output.receipts import with_adopted
from shardfleet.output.records import Records
from shardfleet.planning.code_check import CodeCheck
from shardfleet.planning.plan import Plan
from shardfleet.planning.plans import Plans
from shardfleet.spec.receipt import Origins
from shardfleet.spec.status import MOST_NAMED, Caveats, RunStatus

_MOST_RECEIPTS_READ = 20_000  # of an unfinished run; in a bucket each is a request


def stored_caveats(records: Records, origins: Origins | None) -> Caveats:
    origins = origins or Origins()
    inputs = records.published_inputs()
    orphans = inputs.orphans if inputs else []
    choice = CodeVersions(records).choice()
    return Caveats(
        orphans=len(orphans),
        orphan_ids=orphans[:MOST_NAMED],
        code_versions=len(origins.by_code),
        old_code=sum(origins.by_code.get(key, 0) for key in choice.kept) if choice else None,
        adopted=origins.adopted,
        strays=origins.strays,
        skipped_lines=origins.skipped_lines,
        kept_changed=len(records.kept_changed()),
    )


def with_caveats(status: RunStatus, plans: Plans) -> RunStatus:
    """Add what the plans show, and what the code does as it is now, since it may have been edited meanwhile."""
    for one, plan in zip(status.steps.values() or [status], plans, strict=True):
        _add_caveats(one, plan)
    return status


def _add_caveats(status: RunStatus, plan: Plan) -> None:
    origins = _origins(plan, status)
    status.caveats = caveats = stored_caveats(plan.records, origins)
    caveats.dropped = len(plan.tasks.dropped)
    caveats.rows_reused = plan.salvage.rows_put_back + sum(one.rows for one in plan.salvage.maps.values())
    caveats.second_names = plan.warnings.second_names
    caveats.skipped_lines += plan.warnings.skipped_lines
    code = CodeCheck(plan.run, plan.records, plan.records.run())
    caveats.old_code = sum(count for key, count in origins.by_code.items() if code.differences(key))


def _origins(plan: Plan, status: RunStatus) -> Origins:
    records = plan.records
    summary = records.summary()
    if summary and summary.origins:
        return summary.origins
    origins = Origins()
    if summary:
        for receipt in records.final_receipts():
            origins.add(receipt)
    elif 0 < status.shards.done <= _MOST_RECEIPTS_READ:
        for receipt, _ in with_adopted(records, records.outputs(), plan.naming):
            origins.add(receipt)
    return origins
