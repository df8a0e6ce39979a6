"""The record of how one output was made."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict

Counts = dict[str, float]


class RowReport(TypedDict):
    """What a row handler's receipt adds."""

    batch_size: NotRequired[int]  # lower than asked for, if that did not fit on the card
    failed_rows: NotRequired[list[tuple[str, str]]]  # where each is in the input, and its error


class Receipt(RowReport):
    """A row of `receipts.jsonl`. An adopted output has None for everything about its origin."""

    id: str
    output: str
    bytes: int
    sha256: str
    counts: Counts
    seconds: float | None
    consumer: str | None
    gpu: str | None
    code_hash: str | None
    attempt: int | None
    generation: int | None


def adopted(shard_id: str, output: str, size: int, sha256: str) -> Receipt:
    return Receipt(
        id=shard_id,
        output=output,
        bytes=size,
        sha256=sha256,
        counts={},
        seconds=None,
        consumer=None,
        gpu=None,
        code_hash=None,
        attempt=None,
        generation=None,
    )


def add_counts(totals: Counts, counts: Mapping[str, float]) -> None:
    for name, amount in counts.items():
        totals[name] = totals.get(name, 0) + amount
