"""Keeping a step's shard list in agreement with the parts that its source has committed.

A shard is listed from the start, and is awaited until its part is there. It is then queued, unless an earlier output
is still right for it. If the part goes or changes, the shard's output is retired, and it waits again.
"""

import time
from collections.abc import Sequence, Set
from contextlib import closing
from dataclasses import dataclass, field

from shardfleet.inputs.discovery import discover, sharder_for, sources_of
from shardfleet.output.code_versions import CodeVersions
from shardfleet.output.previous import PreviousOutputs
from shardfleet.output.receipts import own_receipts
from shardfleet.output.records import Records, records_of, shard_line
from shardfleet.output.reuse_maps import ReuseMaps
from shardfleet.planning.code_check import CodeCheck, require_published_code
from shardfleet.planning.input_check import InputCheck
from shardfleet.planning.names import OutputNames
from shardfleet.planning.recipe import require_same_recipe
from shardfleet.planning.reconcile import reconcile
from shardfleet.planning.retire import retire
from shardfleet.planning.salvage import Salvage
from shardfleet.planning.staleness import Answers
from shardfleet.planning.stores import RunStores
from shardfleet.planning.tally import stored_tally
from shardfleet.planning.tasks import Tasks, Work
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.spec.receipt import is_outdated
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.spec.status import RunState
from shardfleet.usercode.project import Project, places_of

_WAIT_FOR_A_SHARD = 0.5  # seconds
_REST = 2  # times as long as a pass took


@dataclass
class Relisting:
    listed: list[ShardSpec] = field(default_factory=list)  # the whole new list
    arrived: list[ShardSpec] = field(
        default_factory=list
    )  # among those: to be made, from inputs that are all there
    going: list[ShardSpec] = field(default_factory=list)  # stored ones, whose inputs have changed or gone
    is_news: bool = False
    is_settled: bool = True  # False if a shard has been left as it was for now


def relisting(
    stored: Sequence[ShardSpec], today: Sequence[ShardSpec], running: Set[str], still_right: Set[str]
) -> Relisting:
    """Compare a step's list with the one that its source's parts give now. No I/O.

    A part may be rewritten with the same rows, as when its types are widened. So an output that is `still_right` for
    the new part stays, and a shard that is `running` is left to finish, to be judged in the same way.
    """
    left = {shard.id: shard for shard in stored}
    found = Relisting()
    for shard in today:
        is_same = shard.id in left and left[shard.id].inputs == shard.inputs
        is_put_off = not is_same and shard.id in left and shard.id in running and not shard.is_awaited
        if is_same or is_put_off:
            found.listed.append(left.pop(shard.id))
            found.is_settled &= is_same
            continue
        found.is_news = True
        found.listed.append(shard)
        if shard.id in still_right:
            del left[shard.id]
        elif not shard.is_awaited:
            found.arrived.append(shard)
    found.is_news |= bool(left)
    found.going = [shard for shard in left.values() if not shard.is_awaited]
    return found


class Follower:
    """`source_goes_on` is False if nobody is to work on the source, so that what it lacks will not come."""

    def __init__(self, run: Run, stores: RunStores, *, source_goes_on: bool) -> None:
        assert run.source_location is not None
        self._run = run
        self._stores = stores
        self._source = records_of(run.source_location)
        self._source_ledger = RunLedger(stores.ledger.ledger, self._source.require_run().run_id)
        self._source_goes_on = source_goes_on
        self._is_settled = True  # after the last pass

    def is_behind(self) -> bool:
        """Whether the source has changed since anyone last followed it."""
        return self._stores.ledger.followed().mark != self._source_ledger.mark()

    def poll(self) -> None:
        """Follow and reconcile, if that is due and nobody else is at it."""
        if not self._is_due():
            return
        with self._stores.try_lock() as token:
            if token is None or not self._is_due():
                return
            started = time.monotonic()
            mark = self._source_ledger.mark()
            if self.follow():
                reconcile(self._stores, token)
            rest = _REST * (time.monotonic() - started)
            if not self._is_settled:
                mark, rest = "", max(rest, _WAIT_FOR_A_SHARD)
            self._stores.ledger.note_followed(mark, rest)

    def _is_due(self) -> bool:
        followed = self._stores.ledger.followed()
        return not followed.is_resting and (followed.is_old or followed.mark != self._source_ledger.mark())

    def follow(self) -> bool:
        """Call it under the step's lock. True if it has changed something, and a reconcile must follow."""
        records = self._stores.records
        records.confirm(self._stores.run_id)
        self._source.confirm(self._source_ledger.run_id)
        record = records.require_run()
        require_same_recipe(self._run, record.recipe)
        state = self._state_of_source()  # first, so that an end is never recorded with a list from before it
        stored = list(records.shards())
        today = list(discover(self._run, lambda: stored, sharder_for(self._run, record.survey)))
        running = self._stores.ledger.leased()  # before the outputs, or one might finish unseen in between
        found = relisting(stored, today, running, _still_right(self._run, records, stored, today))
        self._is_settled = found.is_settled
        if not found.is_settled:
            state = RunState.RUNNING
        if not found.is_news and state == record.source_state:
            return False

        self._stores.ledger.request_reconcile()  # in case this process is killed before its own
        if found.is_news or state != RunState.COMPLETE:
            records.mark_incomplete()
        if found.is_news:
            self._relist(found)
        if state != record.source_state:
            records.update_run(record.model_copy(update={"source_state": state}))
        return True

    def _state_of_source(self) -> RunState:
        if self._source.summary() is not None:
            return RunState.COMPLETE
        if self._source_goes_on and self._source_ledger.state() in (RunState.RUNNING, RunState.PAUSED):
            return RunState.RUNNING
        state = stored_tally(self._source).state
        if not self._source_goes_on:
            return state if state == RunState.COMPLETE_WITH_FAILURES else RunState.PARTIAL
        return RunState.RUNNING if state in (RunState.COMPLETE, RunState.PAUSED) else state

    def _relist(self, found: Relisting) -> None:
        """As in `apply`, the order is such that a kill loses nothing."""
        run, records = self._run, self._stores.records
        named: list[ShardSpec] = []
        names = OutputNames(records.require_run().naming, lambda: named, from_manifest=False)
        for shard in found.listed:
            names.add(shard)  # which refuses two shards with one output
            named.append(shard)
        _release_pieces(records, found.arrived)
        retire(records, found.going, is_reusable=True)
        salvage = _salvage(run, records, found.arrived) if found.arrived else None
        records.write_shards(map(shard_line, found.listed))
        if salvage:
            PreviousOutputs(records).put_back(salvage.to_put_back, records.generations())


def _still_right(
    run: Run, records: Records, stored: Sequence[ShardSpec], today: Sequence[ShardSpec]
) -> set[str]:
    """The shards whose parts have been rewritten, and whose outputs were made from the same content."""
    naming = records.require_run().naming
    inputs_before = {shard.id: shard.inputs for shard in stored if not shard.is_awaited}
    rewritten = {
        shard.output_name(naming): shard
        for shard in today
        if not shard.is_awaited and inputs_before.get(shard.id, shard.inputs) != shard.inputs
    }
    if not rewritten:
        return set()
    generations = records.generations()
    with closing(InputCheck(run, records, sources_of(run))) as inputs:
        return {
            receipt["id"]
            for receipt in own_receipts(records, records.outputs() & rewritten.keys())
            if not is_outdated(receipt, generations)
            and receipt.get("input_hash", "") == inputs.input_hash(rewritten[receipt["output"]])
        }


def _release_pieces(records: Records, arrived: Sequence[ShardSpec]) -> None:
    """Under --limit, a part that has been cut into several shards is let through whole."""
    released = records.released()
    if released is None:
        return
    held = {shard.id for shard in records.shards()} - released
    held_inputs = {shard.inputs[0].path for shard in arrived if shard.id in held}
    records.release_only(
        released | {shard.id for shard in arrived if shard.inputs[0].path not in held_inputs}
    )


def _salvage(run: Run, records: Records, arrived: Sequence[ShardSpec]) -> Salvage | None:
    """Find the earlier results that serve these shards, and store their maps. None if the step has no such results."""
    previous = [entry["receipt"] for entry in PreviousOutputs(records).entries().values()]
    if not previous:
        return None
    require_published_code(run, Project(places_of(run)), CodeVersions(records))
    record = records.require_run()
    generations = records.generations()
    index = ReuseMaps(records).index()
    arrived_ids = {shard.id for shard in arrived}
    settled_maps = {
        shard_id: key
        for shard_id, (generation, key) in index.maps.items()
        if generation == generations.get(shard_id, 0) and shard_id not in arrived_ids
    }
    in_the_output = [receipt for receipt in previous if not is_outdated(receipt, generations)]

    with closing(InputCheck(run, records, sources_of(run))) as inputs:
        code = CodeCheck(run, records, record)
        salvage = Salvage(run, records, code, inputs, Answers(), settled_maps, in_the_output, is_wanted=True)
        to_make = [
            shard
            for shard in arrived
            if not salvage.consider(shard, shard.output_name(record.naming), is_changed=True)
        ]
        salvage.share_out_rows(Tasks(Work(run.by_rows)), lambda: to_make)
    is_needed_already = index.needs_model and _has_work_in_hand(records, arrived_ids)
    salvage.store_maps(needs_model=is_needed_already or salvage.needs_model(to_make))
    return salvage


def _has_work_in_hand(records: Records, but: set[str]) -> bool:
    naming = records.require_run().naming
    outputs = records.outputs()
    others = (shard for shard in records.shards() if shard.id not in but and not shard.is_awaited)
    return any(shard.output_name(naming) not in outputs for shard in others)
