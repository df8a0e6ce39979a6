"""Taking outputs out of a run. Each waits among the previous ones until the run is complete again."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence

from shardfleet.output.checkpoints import Checkpoints
from shardfleet.output.code_versions import CodeVersions
from shardfleet.output.previous import PreviousOutputs, Retired
from shardfleet.output.receipts import examined, ownership_of, set_aside
from shardfleet.output.records import Records, key_of
from shardfleet.output.reuse_maps import ReuseMaps
from shardfleet.output.row_records import RowRecords
from shardfleet.planning.input_check import stamp_of_shard
from shardfleet.planning.row_reuse import OfferedPart, can_serve, own_rows
from shardfleet.spec.errors import UsageError
from shardfleet.spec.receipt import versions_behind
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.text.display import one_line, some_of
from shardfleet.text.units import plural

log = logging.getLogger(__name__)


def foreign_error(names: Collection[str], location: str) -> UsageError:
    return UsageError(
        f"shardfleet did not make {some_of(sorted(names))} in {one_line(location)}, and deletes only what it made.",
        "Move that away, or delete it yourself. It is then made again.",
    )


def retire(
    records: Records, shards: Sequence[ShardSpec], *, is_reusable: bool, by_name: bool = False
) -> list[ShardSpec]:
    """Returns the shards that are to be made again. A file that is not what shardfleet made stays where it is.

    If the user has asked for these very shards `by_name`, one that was altered is set aside, and a foreign one refused.
    The generation rises before the delete, so that a late writer's old bytes are known for what they are.
    """
    if not shards:
        return []
    naming = records.require_run().naming
    found = ownership_of(records, records.outputs() & {shard.output_name(naming) for shard in shards})
    if found.foreign and by_name:
        raise foreign_error(found.foreign, records.store.location)
    spared = set() if by_name else found.foreign | found.altered
    if spared:
        log.warning(
            "Keeping %s that shardfleet did not make, or that changed afterwards: %s.",
            plural(len(spared), "file"), some_of(sorted(spared)),
        )  # fmt: skip
    shards = [shard for shard in shards if shard.output_name(naming) not in spared]
    if not shards:
        return []
    shard_ids = {shard.id for shard in shards}
    records.mark_incomplete()
    set_aside_altered(records, found.altered - spared)
    keep_as_previous(records, shards, found.ours, is_reusable=is_reusable)
    outdate(records, shard_ids)
    records.committed().delete([shard.output_name(naming) for shard in shards])
    released = records.released()
    if released is not None:
        records.release_only(released | shard_ids)
    return shards


def keep_as_previous(
    records: Records, shards: Iterable[ShardSpec], outputs: set[str], *, is_reusable: bool
) -> None:
    """Copy those of the shards' outputs that are among `outputs`."""
    previous = PreviousOutputs(records)
    stamps = {shard.id: stamp_of_shard(shard) for shard in shards}
    if not is_reusable:  # nor may a still older output stand in for them
        earlier = previous.entries().values()
        previous.withdraw(one for one in earlier if one["is_reusable"] and one["receipt"]["id"] in stamps)
    kept_inputs = records.kept_changed()  # for these, the list has today's inputs and not their own

    def entries() -> Iterator[Retired]:
        for receipt, is_altered in examined(records, set(outputs)):
            if not is_altered:
                stamp = "" if receipt["id"] in kept_inputs else stamps.get(receipt["id"], "")
                yield Retired(receipt=receipt, stamp=stamp, is_reusable=is_reusable)

    if outputs:
        previous.keep(entries())


def outdate(records: Records, shard_ids: Collection[str]) -> None:
    """Stop wanting any work that has been done on these shards, or is under way."""
    if shard_ids:
        records.raise_generations(shard_ids)
        records.clear_failures(records.failure_keys() & set(map(key_of, shard_ids)))
        Checkpoints(records.store).drop(shard_ids)


def set_aside_altered(records: Records, outputs: Collection[str]) -> None:
    for name, place in set_aside(records, sorted(outputs)).items():
        log.warning("%s had changed since it was made, and is now at %s.", one_line(name), one_line(place))


def reuse_own_rows(records: Records, shard_ids: Collection[str]) -> None:
    """Let shards that have just been retired take the good rows of their own parts. This reads no input."""
    record = records.require_run()
    choice = CodeVersions(records).choice()
    if not shard_ids or not record.reuses_rows or choice is None:
        return
    stored = ReuseMaps(records)
    generations = records.generations()
    index = stored.index()
    keys = {shard_id: index.key_for(shard_id, generations.get(shard_id, 0)) for shard_id in index.maps}
    latest = {
        entry["receipt"]["id"]: entry["receipt"] for entry in PreviousOutputs(records).entries().values()
    }
    for receipt in (latest[shard_id] for shard_id in shard_ids if shard_id in latest):
        offer = OfferedPart(receipt, [key for key in versions_behind(receipt) if key in choice.kept])
        row_record = RowRecords(records).read(receipt.get("rows"))
        if row_record and can_serve(record.recipe, offer, row_record):
            reuse_map = own_rows(offer, row_record)
            stored.write(reuse_map)
            keys[receipt["id"]] = reuse_map.key
    stored.assign({shard_id: key for shard_id, key in keys.items() if key}, needs_model=True)
