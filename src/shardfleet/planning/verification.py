"""Checking every output against its receipt."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from shardfleet.output.pipeline import published_steps
from shardfleet.output.receipts import with_adopted
from shardfleet.output.records import Records, Target, records_of
from shardfleet.spec.iterables import batched
from shardfleet.spec.receipt import Content, FolderFile, Receipt, is_outdated

_NOT_IN_RECEIPT = "is not in its receipt"


@dataclass
class Verification:
    sound: int = 0
    adopted: int = 0  # among the sound: shardfleet did not make them
    unfinished: int = 0
    problems: dict[str, str] = field(default_factory=dict)  # by shard id
    others_files: set[str] = field(default_factory=set)  # shards with a problem, whose output is not all ours


def _difference(name: str, found: Content | FolderFile, noted: Content | FolderFile) -> str | None:
    if found["bytes"] != noted["bytes"]:
        return f"{name} has {found['bytes']:,} bytes, and its receipt says {noted['bytes']:,}"
    return f"{name} does not match the SHA-256 in its receipt" if found["sha256"] != noted["sha256"] else None


def _differences(name: str, found: Content, noted: Content) -> Iterator[str | None]:
    files = {file["name"]: file for file in found.get("files", ())}
    for file in noted.get("files", ()):
        path = f"{name}/{file['name']}"
        yield (
            _difference(path, files.pop(file["name"]), file)
            if file["name"] in files
            else f"{path} is missing"
        )
    yield from (f"{name}/{extra} {_NOT_IN_RECEIPT}" for extra in files)
    yield _difference(name, found, noted)


def verify_all(target: Target) -> Verification:
    """A pipeline's shards are named with their step, as in `embed/part-00000003`."""
    steps = published_steps(target)
    if not steps:
        return verify(records_of(target))
    whole = Verification()
    for name, step in steps.items():
        found = verify(records_of(step))
        whole.sound += found.sound
        whole.adopted += found.adopted
        whole.unfinished += found.unfinished
        whole.problems |= {f"{name}/{shard_id}": problem for shard_id, problem in found.problems.items()}
        whole.others_files |= {f"{name}/{shard_id}" for shard_id in found.others_files}
    return whole


def verify(records: Records) -> Verification:
    naming = records.require_run().naming
    complete = records.summary() is not None
    generations = records.generations()
    result = Verification()
    listed = records.outputs()
    present = set()
    for shard in records.shards():
        name = shard.output_name(naming)
        if name in listed:
            present.add(name)
        elif complete:
            result.problems[shard.id] = f"{name} is missing"
        else:
            result.unfinished += 1

    adopted_before = {
        one["output"]: one for one in records.final_receipts() if one.get("consumer", "") is None
    }

    def problem_with(receipt: Receipt) -> str | None:
        name = receipt["output"]
        if receipt["consumer"] is None and complete:  # it is held to what it was when it was adopted
            receipt = adopted_before.get(name, receipt)
        try:
            content = records.committed(naming).content(name)
        except FileNotFoundError:
            return f"{name} is missing"
        if difference := next(filter(None, _differences(name, content, receipt)), None):
            return difference
        if is_outdated(receipt, generations):
            return f"{name} was made before the shard's last redo"
        return None

    with ThreadPoolExecutor(8) as pool:
        for receipts in batched(found.receipt for found in with_adopted(records, present, naming)):
            for receipt, problem in zip(receipts, pool.map(problem_with, receipts), strict=True):
                if problem:
                    result.problems[receipt["id"]] = problem
                    if receipt["consumer"] is None or problem.endswith(_NOT_IN_RECEIPT):
                        result.others_files.add(receipt["id"])
                else:
                    result.sound += 1
                    if receipt["consumer"] is None:
                        result.adopted += 1
    return result
