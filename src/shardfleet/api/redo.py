"""`redo`: choosing outputs to make again. One whose input is gone could not be remade, and goes only when asked for."""

import logging
import os
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardfleet.api import question
from shardfleet.api.publish import revise_run
from shardfleet.consumer.handler_check import check_handler
from shardfleet.host.machine import host_name
from shardfleet.inputs.discovery import discover, sources_of
from shardfleet.inputs.lookup import Lookup
from shardfleet.output.pipeline import published_steps
from shardfleet.output.receipts import examined
from shardfleet.output.records import Records, Target, records_of, shard_line
from shardfleet.planning import apply, changes
from shardfleet.planning.choices import Choices
from shardfleet.planning.code_check import CodeCheck
from shardfleet.planning.plan import Plan
from shardfleet.planning.recipe import differences, require_same_recipe
from shardfleet.planning.retire import retire, reuse_own_rows
from shardfleet.planning.staleness import Answers, Staleness
from shardfleet.planning.stores import RunStores
from shardfleet.spec.errors import UsageError
from shardfleet.spec.iterables import batched
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import FORMAT, ShardSpec
from shardfleet.spec.status import RunStatus
from shardfleet.spec.steps import ids_by_step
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
    selections = dict(_selections(target, wanted))
    chosen = {}
    for one, selection in selections.values():
        _require_run_file(_keys_of(one), records_of(one), selection)
        chosen[records_of(one).store.location] = _remakeable(records_of(one), _keys_of(one), selection)
    deleted = 0

    def change(stores: RunStores, one: Target) -> int:
        nonlocal deleted
        records, run = stores.records, _keys_of(one)
        _, selection = selections[records.store.location]
        shard_ids = chosen[records.store.location]
        if run and selection.orphans and not run.source_location:  # the later steps follow the first
            deleted = _delete_orphans(run, records)
        if run and (selection.changed or selection.old_code):
            return _redo_with_a_plan(stores, run, shard_ids, selection)
        requeued = len(_retire(records, shard_ids, selection))
        if run and selection.all:
            _publish_todays_code(run, records)
        return requeued

    requeued, status = revise_run(target, change)
    return Redone(requeued, deleted, status)


def _keys_of(target: Target) -> Run | None:
    return target if isinstance(target, Run) else None


def _selections(target: Target, wanted: Selection) -> Iterator[tuple[str, tuple[Target, Selection]]]:
    """By output, each step with what is wanted of it. Or else the one run."""
    steps = published_steps(target)
    ids = ids_by_step(wanted.ids, steps) if steps else {}
    for name, one in steps.items():
        yield records_of(one).store.location, (one, replace(wanted, ids=ids.get(name, ())))
    if not steps:
        yield records_of(target).store.location, (target, wanted)


def _require_run_file(run: Run | None, records: Records, wanted: Selection) -> None:
    record = records.require_run()
    flags = {"--changed": wanted.changed, "--orphans": wanted.orphans, "--old-code": wanted.old_code}
    for flag in filter(flags.get, flags):
        if run is None:
            need = "read the code" if flag == "--old-code" else "list the inputs"
            raise UsageError(f"{flag} has to {need}.", "Give the run file in place of the output.")
        require_same_recipe(run, record.recipe)


def _redo_with_a_plan(stores: RunStores, run: Run, chosen: Set[str], wanted: Selection) -> int:
    causes = set()
    if wanted.changed:
        causes |= {Staleness.INPUT, Staleness.DAMAGED}
    if wanted.old_code:
        causes.add(Staleness.CODE)
        check_handler(run)
    answers = Answers(remake=frozenset(causes), take_back=frozenset(causes))
    with Plan(
        run, stores.records, Choices(command="run", given=answers, leaves_orphans=True, with_its_source=True)
    ) as plan:
        question.require_answered(plan)
        apply.apply(stores, plan)
        remade = {*plan.tasks.remade, *plan.tasks.removed}
    return len(remade) + len(_retire(stores.records, chosen - remade, wanted))


def _delete_orphans(run: Run, records: Records) -> int:
    """Their outputs go first. A kill then leaves shards that the next publish drops, and no file that nothing lists."""
    with Plan(run, records, Choices(keep_changed=True, given=Answers(orphans="delete"))) as plan:
        gone = set(plan.tasks.gone)
        thinned = {
            shard.id: shard for shard in plan.shards.shards() if shard.id in gone
        }  # groups that lost files
    retired = retire(records, [shard for shard in records.shards() if shard.id in gone], is_reusable=True)
    reuse_own_rows(records, thinned.keys())
    if gone:
        records.mark_incomplete()
        remaining = (shard for shard in records.shards() if shard.id in thinned or shard.id not in gone)
        records.write_shards(shard_line(thinned.get(shard.id, shard)) for shard in remaining)
    inputs = records.published_inputs()
    if inputs and inputs.orphans:
        records.write_inputs(inputs.model_copy(update={"orphans": []}))
    return len(retired)


def _retire(records: Records, chosen: Set[str], wanted: Selection) -> list[ShardSpec]:
    """What the user has named is made anew. A part that is chosen only for its failed rows keeps the others."""
    named = {shard.id for shard in changes.select(records, wanted.ids)}
    anew = chosen if wanted.all else named | _made_by(records, wanted)
    shards = [shard for shard in records.shards() if shard.id in chosen] if chosen else []
    retired = retire(records, [one for one in shards if one.id in named], is_reusable=False, by_name=True)
    retired += retire(records, [one for one in shards if one.id in anew - named], is_reusable=False)
    mended = retire(records, [one for one in shards if one.id not in anew], is_reusable=True)
    reuse_own_rows(records, {shard.id for shard in mended})
    return retired + mended


def _made_by(records: Records, wanted: Selection) -> set[str]:
    """The shards that were made by the chosen consumer or host, and by the chosen code."""
    if not (wanted.consumer or wanted.code_hash):
        return set()
    found = set()
    for receipt, _ in examined(records, records.outputs()):
        consumer = receipt["consumer"] or ""
        is_theirs = wanted.consumer in (None, consumer, consumer.rpartition("-")[0])
        if is_theirs and (receipt["code_hash"] or "").startswith(wanted.code_hash or ""):
            found.add(receipt["id"])
    return found


def _publish_todays_code(run: Run, records: Records) -> None:
    """With no output left to mix it with, consumers may have the code as it is now."""
    record = records.require_run()
    if record.format == FORMAT and not differences(record.recipe, run) and not records.has_outputs():
        CodeCheck(run, records, record).publish(kept=())


def _remakeable(records: Records, run: Run | None, wanted: Selection) -> set[str]:
    named = {shard.id for shard in changes.select(records, wanted.ids)}
    chosen = named | _made_by(records, wanted)
    if wanted.failed_rows:
        chosen |= {receipt["id"] for receipt in receipts_with_failed_rows(records)}
    shards = [shard for shard in records.shards() if wanted.all or shard.id in chosen]
    lost = _without_inputs(records, run, shards, must_know=wanted.all)
    if named & lost:
        raise UsageError(
            f"The input of {some_of(sorted(named & lost))} is gone, so the output could not be remade. "
            "Nothing was deleted.",
            "Restore the input. Or, to delete every output whose inputs are gone:\n  shardfleet redo RUN --orphans",
        )
    if lost and not wanted.orphans:
        log.warning(
            "Keeping %s that could not be remade, since an input is gone: %s.",
            plural(len(lost), "output"), some_of(sorted(lost)),
        )  # fmt: skip
    return {shard.id for shard in shards} - lost


def _without_inputs(
    records: Records, run: Run | None, shards: Sequence[ShardSpec], *, must_know: bool
) -> set[str]:
    """Of those that have an output to lose."""
    if not shards:
        return set()
    naming = records.require_run().naming
    outputs = records.outputs()
    shards = [shard for shard in shards if shard.output_name(naming) in outputs]
    lost = _without_rows_in_the_manifest(records, run, {shard.id for shard in shards})
    if not any(shard.inputs for shard in shards) or _reads_a_step(records):
        return lost
    sources = sources_of(run) if run else _sources_from_here(records)
    if sources is None:
        cause = (
            "The inputs cannot be found from the output alone, so it is not known whether they still exist."
        )
        if must_know:
            raise UsageError(cause, "Give the run file in place of the output.")
        log.warning("%s", cause)
        return lost
    layout = sources.layout
    lookup = Lookup(sources.readers)
    lost |= {shard.id for shard in shards if not all(layout.allows(one.path) for one in shard.inputs)}
    for batch in batched(shard for shard in shards if shard.id not in lost):
        needs = [(shard.id, layout.location(one.path)) for shard in batch for one in shard.inputs]
        found = lookup.many([location for _, location in needs])
        lost |= {shard_id for shard_id, location in needs if location not in found}
    return lost


def _reads_a_step(records: Records) -> bool:
    """Then an output never outlives its input."""
    place = records.require_run().step
    return place is not None and place.reads is not None


def _without_rows_in_the_manifest(records: Records, run: Run | None, shard_ids: set[str]) -> set[str]:
    if run is None:  # then its rows are known only as the last publish found them
        published = records.published_inputs()
        return shard_ids.intersection(published.orphans if published else ())
    if shard_ids and run.manifest:
        with suppress(UsageError):  # such as a row whose file is gone, which the caller finds
            return shard_ids - {shard.id for shard in discover(run, records.shards)}
    return set()


def _sources_from_here(records: Records) -> Sources | None:
    root = _root_from_here(records)
    return Sources(InputLayout(root, is_open=True), Readers()) if root else None


def _root_from_here(records: Records) -> str | None:
    """Where the last publish found the inputs, or where they are if they have been moved along with the output."""
    published = records.published_inputs()
    if published is None:
        return None
    root = published.root
    store = records.store
    if locations.is_remote(root) or not root:  # the secrets that another URL may need are not stored
        return root if locations.is_s3(root) else None
    if not store.remote and not locations.is_remote(published.output):
        moved = locations.resolve(os.path.relpath(root, published.output), store.location)
        if os.path.isdir(moved):
            return moved
    return root if os.path.isdir(root) or published.host == host_name() else None
