"""Finding results that need not be made again: whole outputs that were replaced, and the rows of parts that go."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from shardfleet.output.previous import PreviousOutputs, Retired, place_of
from shardfleet.output.records import Records
from shardfleet.output.reuse_maps import ReuseMap, ReuseMaps
from shardfleet.output.row_records import HASH_BYTES
from shardfleet.planning import recipe
from shardfleet.planning.code_check import CodeCheck
from shardfleet.planning.input_check import InputCheck, stamp_of_shard
from shardfleet.planning.row_reuse import OfferedPart, spent_rows
from shardfleet.planning.staleness import Answers, CodeState, Staleness
from shardfleet.planning.tasks import Tasks
from shardfleet.spec.receipt import Receipt, versions_behind
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec

if TYPE_CHECKING:
    from array import array


class Salvage:
    """`settled_maps` are the keys of the maps that stand, by shard id. Their rows are on offer to no other shard."""

    def __init__(
        self,
        run: Run,
        records: Records,
        code: CodeCheck,
        inputs: InputCheck,
        answers: Answers,
        settled_maps: Mapping[str, str],
        in_the_output: Iterable[Receipt],
        *,
        is_wanted: bool,
    ) -> None:
        self.going: list[Receipt] = []  # the parts that this plan takes away
        self.to_put_back: list[Retired] = []
        self.maps: dict[str, ReuseMap] = {}  # by shard id
        self.rows_in: dict[str, int] = {}  # of the shards that were read
        self.rows_on_offer = 0  # to the shards that wait for the step before
        self.previous = PreviousOutputs(records).entries() if is_wanted else {}
        self._run = run
        self._records = records
        self._code = code
        self._inputs = inputs
        self._answers = answers
        self._settled_maps = settled_maps
        self._in_the_output = set(map(place_of, in_the_output))  # a kill may leave a part in both places
        self._reuses_rows = run.by_rows and run.rows.reuse and is_wanted
        self._index = ReuseMaps(records).index()
        self._may_reuse: set[str] = set()
        self._by_shard: dict[str, list[Retired]] = defaultdict(list)
        for entry in self.previous.values():
            if entry["is_reusable"]:
                self._by_shard[entry["receipt"]["id"]].append(entry)
                code.state_of(versions_behind(entry["receipt"]))  # so that an upgrade knows of every version

    def consider(self, shard: ShardSpec, name: str, *, is_changed: bool) -> bool:
        """Take in a shard that is to be made. True if an earlier output of it is right, and can be put back."""
        earlier = self._by_shard.get(shard.id, [])
        # Looking for old rows in every unfinished shard would mean reading all of the input.
        if self._reuses_rows and (is_changed or earlier or shard.id in self._index.maps):
            self._may_reuse.add(shard.id)
        for entry in reversed(earlier):
            if self._is_right(entry, shard, name):
                self.to_put_back.append(entry)
                self._may_reuse.discard(shard.id)
                return True
        return False

    def _is_right(self, entry: Retired, shard: ShardSpec, name: str) -> bool:
        receipt = entry["receipt"]
        if receipt["output"] != name or ("rows" in receipt and place_of(receipt) in self._spent):
            return False
        if receipt["counts"].get("rows_failed") and self._run.by_rows:
            return False
        if self._code.state_of(versions_behind(receipt)) is not CodeState.SAME:
            return False
        if "input_hash" in receipt:
            return receipt["input_hash"] == self._inputs.input_hash(shard)
        return entry["stamp"] == stamp_of_shard(shard)

    @cached_property
    def _spent(self) -> "dict[str, list[array[int]]]":
        of_previous = (entry["receipt"].get("reuse", "") for entry in self.previous.values())
        return spent_rows(self._records, {*self._settled_maps.values(), *of_previous})

    def share_out_rows(self, tasks: Tasks, shards: Callable[[], Iterable[ShardSpec]]) -> None:
        """Join today's rows with those on offer."""
        offers = list(self._offers()) if self._may_reuse or (self._reuses_rows and tasks.awaited) else []
        if offers and self._may_reuse:
            from shardfleet.planning.row_offers import RowOffers  # pyarrow is slow to import

            rows = RowOffers(self._run, self._records, offers, self._spent)
            if rows:
                self.maps = rows.share_out(self._hashes(shards()))
        self._inputs.row_hashes.clear()
        for reuse_map in self.maps.values():
            tasks.kept_versions.update(reuse_map.kept_code)
        if tasks.awaited:
            tasks.kept_versions.update(key for offer in offers for key in offer.kept_code)
            offered = sum(int(offer.receipt["counts"].get("rows_in", 0)) for offer in offers)
            self.rows_on_offer = max(offered - sum(one.rows for one in self.maps.values()), 0)

        # A checkpoint, or an attempt under way, may hold rows that now serve another shard.
        generations = self._records.generations()
        raised = {*tasks.remade, *tasks.outdated}
        for shard_id in sorted(self._may_reuse - raised):
            before = self._index.key_for(shard_id, generations.get(shard_id, 0))
            if before and before != getattr(self.maps.get(shard_id), "key", None):
                tasks.outdated.append(shard_id)

    def store_maps(self, *, needs_model: bool, but: Collection[str] = ()) -> None:
        """Give each shard its map. Those that stood stay, apart from those of the shards in `but`."""
        stored = ReuseMaps(self._records)
        known = {key for _, key in stored.index().maps.values()}
        new = [one for one in self.maps.values() if one.key not in known]
        if scattered := [one for one in new if one.is_gathered]:
            from shardfleet.output.old_results import gather  # pyarrow is slow to import

            gather(self._records, scattered)
        for reuse_map in new:
            stored.write(reuse_map)
        keys = {shard_id: key for shard_id, key in self._settled_maps.items() if shard_id not in but}
        keys |= {shard_id: reuse_map.key for shard_id, reuse_map in self.maps.items()}
        stored.assign(keys if self.previous or self.going else {}, needs_model=needs_model)

    def _offers(self) -> Iterator[OfferedPart]:
        taken = {place_of(entry["receipt"]) for entry in self.to_put_back}
        previous = [
            entry["receipt"]
            for place, entry in self.previous.items()
            if entry["is_reusable"] and place not in taken and place not in self._in_the_output
        ]
        for receipt in (*self.going, *previous):
            differences = {key: self._code.differences(key) for key in versions_behind(receipt)}
            keys_changed = {key for found in differences.values() for key in found.recipe}
            older = [key for key, found in differences.items() if found.code]
            is_usable = not recipe.changes_results(keys_changed) and all(map(self._is_kept, older))
            if is_usable and "rows" in receipt and not (older and keys_changed):
                yield OfferedPart(receipt, older, keeps_other_columns="rows.keep" in keys_changed)

    def _is_kept(self, key: str) -> bool:
        if key in self._code.kept:
            return Staleness.CODE not in self._answers.take_back
        is_in_use = any(key in versions_behind(part) for part in self.going)
        was_published_last = self._code.choice is not None and key == self._code.choice.current
        return Staleness.CODE in self._answers.keep and (is_in_use or was_published_last)

    def _hashes(self, shards: Iterable[ShardSpec]) -> Iterator[tuple[str, bytearray]]:
        for shard in shards:
            if shard.id not in self._may_reuse:
                continue
            if shard.id not in self._inputs.row_hashes:
                self._inputs.input_hash(shard)
            hashes = self._inputs.row_hashes.pop(shard.id, None)
            if hashes is not None:
                self.rows_in[shard.id] = len(hashes) // HASH_BYTES
                yield shard.id, hashes

    def needs_model(self, to_make: Iterable[ShardSpec]) -> bool:
        if not self._reuses_rows:
            return True
        return any(self.rows_in.get(shard.id) != self.rows_reused(shard) for shard in to_make)

    @property
    def rows_put_back(self) -> int:
        counts = (entry["receipt"]["counts"] for entry in self.to_put_back if self._run.by_rows)
        return sum(int(one["rows_in"]) for one in counts)

    def rows_reused(self, shard: ShardSpec) -> int:
        return self.maps[shard.id].rows if shard.id in self.maps else 0
