"""Checking every output against its receipt."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from shardfleet.model.receipt import Receipt
from shardfleet.outputs.records import Records
from shardfleet.producer.reconcile import batched


@dataclass
class Verification:
    sound: int = 0
    adopted: int = 0  # among the sound: shardfleet did not make them
    unfinished: int = 0
    problems: dict[str, str] = field(default_factory=dict)  # by shard id


def verify(records: Records) -> Verification:
    naming = records.require_run().naming
    complete = records.summary() is not None
    generations = records.generations()
    result = Verification()
    listed, present = records.outputs(), set()
    for job in records.shards():
        name = job.output_name(naming)
        if name in listed:
            present.add(name)
        elif complete:
            result.problems[job.id] = f"{name} is missing"
        else:
            result.unfinished += 1

    def problem_with(receipt: Receipt) -> str | None:
        name = receipt["output"]
        try:
            size, sha256 = records.store.digest(name)
        except FileNotFoundError:
            return f"{name} is missing"
        if size != receipt["bytes"]:
            return f"{name} has {size:,} bytes, and its receipt says {receipt['bytes']:,}"
        if sha256 != receipt["sha256"]:
            return f"{name} does not match the SHA-256 in its receipt"
        if receipt["generation"] is not None and receipt["generation"] < generations.get(receipt["id"], 0):
            return f"{name} was made before the shard's last redo"
        return None

    with ThreadPoolExecutor(8) as pool:
        for receipts in batched(records.receipts(present, naming)):
            for receipt, problem in zip(receipts, pool.map(problem_with, receipts), strict=True):
                if problem:
                    result.problems[receipt["id"]] = problem
                else:
                    result.sound += 1
                    result.adopted += receipt["consumer"] is None
    return result
