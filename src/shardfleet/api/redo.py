"""`redo`: choosing outputs to delete. One whose input is gone could not be remade, and goes only when asked for."""

import logging
import os
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from shardfleet.api.publish import apply_plan, revise_run
from shardfleet.consumer.handler_check import check_handler
from shardfleet.host.machine import host_name
from shardfleet.inputs.discovery import discover, sources_of
from shardfleet.inputs.lookup import Lookup
from shardfleet.output.receipts import examined
from shardfleet.output.records import Records, Target, records_of
from shardfleet.planning import changes
from shardfleet.planning.choices import Choices
from shardfleet.planning.plan import Plan
from shardfleet.planning.recipe import require_same_recipe
from shardfleet.planning.stores import RunStores
from shardfleet.spec.errors import UsageError
from shardfleet.spec.iterables import batched
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.spec.status import RunStatus
from shardfleet.storage.layout import InputLayout
from shardfleet.storage.readers import Readers
from shardfleet.storage.sources import Sources
from shardfleet.text import locations
from shardfleet.text.display import some_of
from shardfleet.text.units import plural
from shardfleet.views.failures import receipts_with_failed_rows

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

    def discard(stores: RunStores) -> int:
        nonlocal deleted
        redone = set(chosen)
        if run and wanted.orphans:
            with Plan(run, records) as plan:
                deleted, redone = (
                    changes.delete_orphans(records, plan.orphans),
                    redone.difference(plan.orphans),
                )
        if not (run and wanted.changed):
            return len(_discard(records, redone, wanted))
        with Plan(run, records, Choices(redo_changed=True)) as plan:
            plan.require_publishable()
            changed = {*plan.changed_done, *(shard.id for shard in changes.shards_of(records, plan.altered))}
            others = _discard(records, redone - changed, wanted)
            apply_plan(stores, plan)
            return len(others) + len(changed)

    requeued, status = revise_run(target, discard)
    return Redone(requeued, deleted, status)


def _discard(records: Records, shard_ids: Set[str], wanted: Selection) -> list[ShardSpec]:
    named = [shard for shard in changes.select(records, wanted.ids, None, None) if shard.id in shard_ids]
    others = changes.select(records, [*shard_ids - {shard.id for shard in named}], None, None)
    return changes.discard_outputs(records, named, by_name=True) + changes.discard_outputs(records, others)


def _remakeable(records: Records, run: Run | None, wanted: Selection) -> list[str]:
    named = changes.select(records, wanted.ids, None, None)
    more = [receipt["id"] for receipt in receipts_with_failed_rows(records)] if wanted.failed_rows else []
    if run and wanted.old_code:
        more += _made_by_other_code(records, run)
    shards = (
        list(records.shards())
        if wanted.all
        else changes.select(records, more, wanted.consumer, wanted.code_hash)
    )
    shards = list({shard.id: shard for shard in (*named, *shards)}.values())
    lost = _without_inputs(records, run, shards, must_know=wanted.all)
    if asked_for := [shard.id for shard in named if shard.id in lost]:
        raise UsageError(
            f"The input of {some_of(asked_for)} is gone, so the output could not be remade. Nothing was deleted.",
            "Restore the input. Or, to delete every output whose inputs are gone:\n  shardfleet redo RUN --orphans",
        )
    if lost and not wanted.orphans:
        log.warning(
            "Keeping %s that could not be remade, since an input is gone: %s.",
            plural(len(lost), "output"), some_of(sorted(lost)),
        )  # fmt: skip
    return [shard.id for shard in shards if shard.id not in lost]


def _made_by_other_code(records: Records, run: Run) -> list[str]:
    if (today := check_handler(run)) is None:
        raise UsageError("Today's code could not be told from older code.", "Repeat the command.")
    receipts = (receipt for receipt, _ in examined(records, records.outputs()))
    known = {shard.id for shard in records.shards()}
    return [one["id"] for one in receipts if one["code_hash"] not in (None, today) and one["id"] in known]


def _without_inputs(
    records: Records, run: Run | None, shards: Sequence[ShardSpec], *, must_know: bool
) -> set[str]:
    """Of those that have an output to lose."""
    naming, outputs = records.require_run().naming, records.outputs() if shards else ()
    shards = [spec for spec in shards if spec.output_name(naming) in outputs]
    published = records.published_inputs()
    # Without the run file, a manifest's rows are known only as the last publish found them.
    lost = set(published.orphans if published and not run else ()) & {spec.id for spec in shards}
    if shards and run and run.manifest:
        with suppress(UsageError):  # such as a row whose file is gone, which is found below
            lost = {spec.id for spec in shards} - {spec.id for spec in discover(run, records.shards)}
    if not any(spec.inputs for spec in shards):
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
    sources = sources_of(run) if run else Sources(InputLayout(root or "", is_open=True), Readers())
    layout, lookup = sources.layout, Lookup(sources.readers)
    lost |= {spec.id for spec in shards if not all(layout.allows(one.path) for one in spec.inputs)}
    for batch in batched(spec for spec in shards if spec.id not in lost):
        needs = [(spec.id, layout.location(one.path)) for spec in batch for one in spec.inputs]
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
