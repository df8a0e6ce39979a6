"""Whose each file in an output is. A receipt belongs to one content, so a file is one of three things.

    intact    it has the content of a receipt
    altered   it has been damaged or edited since its shard was last committed
    foreign   shardfleet did not make it

Only what is intact is ever deleted. What is altered is set aside first, and only when the user asks.
"""

import secrets
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardfleet.output.records import Records
from shardfleet.spec.errors import UsageError
from shardfleet.spec.receipt import Receipt, adopted, files_of, is_outdated
from shardfleet.spec.shard_spec import PRIVATE, Naming
from shardfleet.text.display import one_line

SET_ASIDE = f"{PRIVATE}/set-aside"


class CheckedReceipt(NamedTuple):
    receipt: Receipt
    is_altered: bool = False


def examined(
    records: Records, outputs: set[str], naming: Naming | None = None, *, thorough: bool = False
) -> Iterator[CheckedReceipt]:
    """Each output that has a receipt, which is taken out of the set.

    A copy to or from a bucket keeps only `receipts.jsonl`. Unless `thorough`, its outputs are known by their sizes.
    """
    committed = records.committed(naming)
    generations = records.generations()
    for _ in range(2):  # a folder that was away for a moment must not pass for one with no receipts
        if outputs:
            yield from map(CheckedReceipt, committed.receipts(outputs))
    if not outputs:
        return
    mismatched: dict[str, list[Receipt]] = defaultdict(list)
    for receipt in committed.past_receipts(outputs):
        mismatched[receipt["output"]].append(receipt)
    for receipt in records.final_receipts():
        name = receipt.get("output", "")
        if name not in outputs or any(
            other["sha256"] == receipt["sha256"] for other in mismatched.get(name, ())
        ):
            continue
        if _has_content(records, receipt, by_hash=thorough or is_outdated(receipt, generations)):
            outputs.remove(name)
            yield CheckedReceipt(receipt)
        else:
            mismatched[name].append(receipt)
    for name, receipts in mismatched.items():
        current = [one for one in receipts if one["consumer"] and not is_outdated(one, generations)]
        if current and name in outputs and committed.has(name):
            outputs.remove(name)
            yield CheckedReceipt(current[-1], is_altered=True)


def _has_content(records: Records, receipt: Receipt, *, by_hash: bool) -> bool:
    store = records.store
    for file in files_of(receipt):
        entry = store.stat(file["name"])
        if entry is None or entry.size != file["bytes"]:
            return False
    with suppress(FileNotFoundError):
        return not by_hash or all(
            store.digest(file["name"])[1] == file["sha256"] for file in files_of(receipt)
        )
    return False


def with_adopted(records: Records, outputs: set[str], naming: Naming) -> Iterator[CheckedReceipt]:
    """Like `examined`, but a foreign file gets a receipt with no origin. It empties the set."""
    yield from examined(records, outputs, naming)
    if not outputs:
        return
    committed = records.committed(naming)
    for shard in records.shards():
        name = shard.output_name(naming)
        if name in outputs:
            outputs.remove(name)
            with suppress(FileNotFoundError):
                yield CheckedReceipt(adopted(shard.id, name, committed.content(name)))


def own_receipts(records: Records, outputs: set[str]) -> Iterator[Receipt]:
    """The receipts of the outputs that shardfleet made, and that are intact."""
    for receipt, is_altered in examined(records, outputs):
        if receipt["consumer"] and not is_altered:
            yield receipt


def examined_quickly(
    records: Records, outputs: set[str], naming: Naming | None = None
) -> Iterator[CheckedReceipt]:
    """Like `examined`. In a bucket, where each receipt is a request, `receipts.jsonl` is believed if the sizes fit."""
    store = records.store
    if store.remote:
        sizes = {entry.name: entry.size for entry in store.list(enter=lambda folder: folder != PRIVATE)}
        generations = records.generations()
        for receipt in records.final_receipts():
            fits = all(sizes.get(file["name"]) == file["bytes"] for file in files_of(receipt))
            if fits and receipt["output"] in outputs and not is_outdated(receipt, generations):
                outputs.remove(receipt["output"])
                yield CheckedReceipt(receipt)
    suspects = set()
    for found in examined(records, outputs, naming):
        if found.is_altered:
            suspects.add(found.receipt["output"])
        else:
            yield found
    yield from examined(
        records, suspects, naming
    )  # a part that is being widened has two receipts for a moment


def altered_outputs(records: Records) -> list[Receipt]:
    altered = [receipt for receipt, is_altered in examined_quickly(records, records.outputs()) if is_altered]
    listed = {shard.id for shard in records.shards()} if altered else ()
    return sorted((receipt for receipt in altered if receipt["id"] in listed), key=lambda one: one["output"])


def outdated_outputs(records: Records, names: Iterable[str]) -> list[str]:
    """Those that a late writer has put back after a redo."""
    generations = records.generations()
    return [
        receipt["output"] for receipt, _ in examined(records, set(names)) if is_outdated(receipt, generations)
    ]


class Ownership(NamedTuple):
    ours: set[str]  # intact, or emptied, so nothing is lost with them
    altered: set[str]
    foreign: set[str]


def ownership_of(records: Records, outputs: Collection[str]) -> Ownership:
    """For outputs that are to be deleted. Raises UsageError if a folder of ours holds another's file."""
    committed = records.committed()
    unknown = set(outputs)
    found = Ownership(set(), set(), set())
    for receipt, is_altered in examined(records, unknown, thorough=True):
        name = receipt["output"]
        if not receipt["consumer"]:
            found.foreign.add(name)
            continue
        _refuse_strangers(records, receipt)
        if not is_altered and committed.is_untouched(receipt):
            found.ours.add(name)
            continue
        entry = records.store.stat(name)
        if entry is not None and entry.size == 0:
            found.ours.add(name)
        else:
            found.altered.add(name)
    found.foreign.update(unknown)
    return found


def _refuse_strangers(records: Records, receipt: Receipt) -> None:
    if "files" not in receipt:
        return
    store = records.store
    ours = {file["name"] for file in files_of(receipt)}
    for entry in store.list(receipt["output"]):
        if entry.name not in ours:
            raise UsageError(
                f"shardfleet did not make {store.location}/{one_line(entry.name)}, and its folder is to go.",
                "Move it out of that folder, or delete it.",
            )


def set_aside(records: Records, outputs: Iterable[str]) -> Mapping[str, str]:
    """Move altered outputs out of the way, since one may be a person's edit. Gives the new place of each."""
    store = records.store
    folder = f"{SET_ASIDE}/{secrets.token_hex(4)}"
    places = {}
    for name in outputs:
        files = [name] if store.stat(name) else [entry.name for entry in store.list(name)]
        for file in files:
            with tempfile.NamedTemporaryFile(prefix="shardfleet-") as copy:
                store.download(file, Path(copy.name))
                store.write(f"{folder}/{file}", Path(copy.name))
        records.committed().delete([name])
        places[name] = f"{store.location}/{folder}/{name}"
    return places
