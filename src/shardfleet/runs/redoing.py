"""`redo`: choosing outputs to delete. One whose input is gone could not be remade, and goes only when asked for."""

import logging
import os
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from shardfleet.consumer.edges.handler_process import check_handler
from shardfleet.host.machine import host_name
from shardfleet.inputs.discovery import discover, sources_of
from shardfleet.inputs.lookup import Lookup
from shardfleet.inputs.sources import Sources
from shardfleet.model import locations
from shardfleet.model.choices import Choices
from shardfleet.model.errors import UsageError
from shardfleet.model.job import Job
from shardfleet.model.layout import Layout
from shardfleet.model.run import Run
from shardfleet.model.status import RunStatus
from shardfleet.model.text import some_of
from shardfleet.model.units import plural
from shardfleet.outputs.receipts import examined
from shardfleet.outputs.records import Records
from shardfleet.producer import revise
from shardfleet.producer.plan import Plan
from shardfleet.producer.recipe import require_same_recipe
from shardfleet.producer.reconcile import batched
from shardfleet.producer.site import Site
from shardfleet.runs.failures import receipts_with_failed_rows
from shardfleet.runs.publishing import apply_plan, revise_run
from shardfleet.runs.sites import Target, records_of
from shardfleet.storage.readers import Readers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    ids: Sequence[str] = ()
    consumer: str | None = None
    code_hash: str | None = None
    failed_rows: bool = False
    all: bool = False
    changed: bool = False
    old_code: bool = False
    orphans: bool = False


class Redone(NamedTuple):
    requeued: int
    deleted: int
    status: RunStatus


def redo(target: Target, wanted: Selection) -> Redone:
    if not any(vars(wanted).values()):
        raise UsageError(
            "Nothing was chosen to redo.",
            "Give shard ids, --all, --changed, --old-code, --orphans, --failed-rows, --consumer or --code-hash.",
        )
    records = records_of(target)
    record = records.require_run()
    run = target if isinstance(target, Run) else None
    for flag in (name for name in ("changed", "orphans", "old_code") if getattr(wanted, name)):
        if run is None:
            need = "import the handler" if flag == "old_code" else "list the inputs"
            raise UsageError(
                f"--{flag.replace('_', '-')} has to {need}.", "Give the run file in place of the output."
            )
        require_same_recipe(run, record)
    chosen = _remakeable(records, run, wanted)
    deleted = 0

    def discard(site: Site) -> int:
        nonlocal deleted
        redone = set(chosen)
        if run and wanted.orphans:
            with Plan(run, records) as plan:
                deleted, redone = (
                    revise.delete_orphans(records, plan.orphans),
                    redone.difference(plan.orphans),
                )
        if not (run and wanted.changed):
            return len(_discard(records, redone, wanted))
        with Plan(run, records, Choices(redo_changed=True)) as plan:
            plan.require_publishable()
            changed = {*plan.changed_done, *(job.id for job in revise.shards_of(records, plan.altered))}
            others = _discard(records, redone - changed, wanted)
            apply_plan(site, plan)
            return len(others) + len(changed)

    requeued, status = revise_run(target, discard)
    return Redone(requeued, deleted, status)


def _discard(records: Records, shard_ids: Set[str], wanted: Selection) -> list[Job]:
    named = [job for job in revise.select(records, wanted.ids, None, None) if job.id in shard_ids]
    others = revise.select(records, [*shard_ids - {job.id for job in named}], None, None)
    return revise.discard_outputs(records, named, by_name=True) + revise.discard_outputs(records, others)


def _remakeable(records: Records, run: Run | None, wanted: Selection) -> list[str]:
    named = revise.select(records, wanted.ids, None, None)
    more = [receipt["id"] for receipt in receipts_with_failed_rows(records)] if wanted.failed_rows else []
    if run and wanted.old_code:
        more += _made_by_other_code(records, run)
    jobs = (
        list(records.shards())
        if wanted.all
        else revise.select(records, more, wanted.consumer, wanted.code_hash)
    )
    jobs = list({job.id: job for job in (*named, *jobs)}.values())
    lost = _without_inputs(records, run, jobs, must_know=wanted.all)
    if asked_for := [job.id for job in named if job.id in lost]:
        raise UsageError(
            f"The input of {some_of(asked_for)} is gone, so the output could not be remade. Nothing was deleted.",
            "Restore the input. Or, to delete every output whose inputs are gone:\n  shardfleet redo RUN --orphans",
        )
    if lost and not wanted.orphans:
        log.warning(
            "Keeping %s that could not be remade, since an input is gone: %s.",
            plural(len(lost), "output"), some_of(sorted(lost)),
        )  # fmt: skip
    return [job.id for job in jobs if job.id not in lost]


def _made_by_other_code(records: Records, run: Run) -> list[str]:
    if (today := check_handler(run)) is None:
        raise UsageError("Today's code could not be told from older code.", "Repeat the command.")
    receipts = (receipt for receipt, _ in examined(records, records.outputs()))
    known = {job.id for job in records.shards()}
    return [one["id"] for one in receipts if one["code_hash"] not in (None, today) and one["id"] in known]


def _without_inputs(records: Records, run: Run | None, jobs: Sequence[Job], *, must_know: bool) -> set[str]:
    """Of those that have an output to lose."""
    naming, outputs = records.require_run().naming, records.outputs() if jobs else ()
    jobs = [job for job in jobs if job.output_name(naming) in outputs]
    published = records.published_inputs()
    # Without the run file, a manifest's rows are known only as the last publish found them.
    lost = set(published.orphans if published and not run else ()) & {job.id for job in jobs}
    if jobs and run and run.manifest:
        with suppress(UsageError):  # such as a row whose file is gone, which is found below
            lost = {job.id for job in jobs} - {job.id for job in discover(run, records.shards)}
    if not any(job.inputs for job in jobs):
        return lost
    root = None if run else _root_from_here(records)
    if not run and not root:
        cause = (
            "The inputs cannot be found from the output alone, so it is not known whether they still exist."
        )
        if must_know:
            raise UsageError(cause, "Give the run file in place of the output.")
        log.warning("%s", cause)
        return lost
    sources = sources_of(run) if run else Sources(Layout(root or "", is_open=True), Readers())
    layout, lookup = sources.layout, Lookup(sources.readers)
    lost |= {job.id for job in jobs if not all(layout.allows(one.path) for one in job.inputs)}
    for batch in batched(job for job in jobs if job.id not in lost):
        needs = [(job.id, layout.location(one.path)) for job in batch for one in job.inputs]
        found = lookup.many([location for _, location in needs])
        lost |= {shard for shard, location in needs if location not in found}
    return lost


def _root_from_here(records: Records) -> str | None:
    """Where the last publish found the inputs, or where they are if they have been moved along with the output."""
    if (published := records.published_inputs()) is None:
        return None
    root, store = published.root, records.store
    if locations.is_remote(root) or not root:  # the secrets that another URL may need are not stored
        return root if locations.is_s3(root) else None
    if not store.remote and not locations.is_remote(published.output):
        moved = locations.resolve(os.path.relpath(root, published.output), store.location)
        if os.path.isdir(moved):
            return moved
    return root if os.path.isdir(root) or published.host == host_name() else None
