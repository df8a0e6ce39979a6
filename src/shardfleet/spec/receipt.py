"""The record of how one output was made."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from typing_extensions import NotRequired, TypedDict

Counts = dict[str, float]


class CallReport(TypedDict):
    """What the handler process adds to a receipt, when there is something to say."""

    batch_size: NotRequired[int]  # lower than asked for, if that did not fit on the card
    failed_rows: NotRequired[list[tuple[str, str]]]  # where each is in the input, and its error
    row_traceback: NotRequired[tuple[str, str]]  # of the first of those that has one
    strays: NotRequired[int]  # files that were written beside the output, and not kept
    skipped_lines: NotRequired[int]  # of its input: titles, blank lines and repeated headers
    types: NotRequired[str]  # the hash of its columns' types
    input_hash: NotRequired[str]  # of all that it was made from, apart from the code
    # The rest are of a row handler's part.
    rows: NotRequired[str]  # the key of its row record
    files_stamp: NotRequired[str]  # of the local files that its rows name
    reuse: NotRequired[str]  # the key of the map by which it took old results
    rows_reused: NotRequired[int]
    kept_code: NotRequired[list[str]]  # the older versions of the code that made any of those
    model_seconds: NotRequired[float]  # for all its rows, whenever they were made


class FolderFile(TypedDict):
    name: str  # below the folder
    bytes: int
    sha256: str


class Content(TypedDict):
    bytes: int
    sha256: str
    files: NotRequired[list[FolderFile]]  # of an output that is a folder


def folder_content(files: Iterable[FolderFile]) -> Content:
    """A folder's size and hash. The hash is of what `sha256sum` prints for its files, sorted by name."""
    files = sorted(files, key=lambda file: file["name"])
    lines = "".join(f"{file['sha256']}  {file['name']}\n" for file in files).encode(errors="surrogateescape")
    return Content(
        bytes=sum(file["bytes"] for file in files), sha256=hashlib.sha256(lines).hexdigest(), files=files
    )


class Receipt(CallReport, Content):
    """A row of `receipts.jsonl`. An adopted output has None for everything about its origin."""

    id: str
    output: str
    counts: Counts
    seconds: float | None
    consumer: str | None
    gpu: str | None
    code_hash: str | None
    attempt: int | None
    generation: int | None
    gpu_model: NotRequired[str | None]  # these two are absent from older receipts
    tuning: NotRequired[Mapping[str, Any] | None]


@dataclass
class Origins:
    """What a run's receipts say of where its outputs came from."""

    by_code: dict[str, int] = field(default_factory=dict)  # by the hash of the code
    adopted: int = 0
    strays: int = 0
    skipped_lines: int = 0

    def add(self, receipt: Receipt) -> None:
        for code in versions_behind(receipt)[-1:]:
            self.by_code[code] = self.by_code.get(code, 0) + 1
        if receipt["consumer"] is None:
            self.adopted += 1
        self.strays += receipt.get("strays", 0)
        self.skipped_lines += receipt.get("skipped_lines", 0)


def versions_behind(receipt: Receipt) -> tuple[str, ...]:
    """The versions of the code that made an output. Any older ones come last."""
    own = [receipt["code_hash"]] if receipt["code_hash"] else []
    return (*own, *receipt.get("kept_code", ()))


def files_of(receipt: Receipt) -> list[FolderFile]:
    """The output's file, or those of its folder, by their names in the run's output."""
    name = receipt["output"]
    if "files" not in receipt:
        return [FolderFile(name=name, bytes=receipt["bytes"], sha256=receipt["sha256"])]
    return [
        FolderFile(name=f"{name}/{file['name']}", bytes=file["bytes"], sha256=file["sha256"])
        for file in receipt["files"]
    ]


def is_outdated(receipt: Receipt, generations: Mapping[str, int]) -> bool:
    """Whether its shard has been redone since."""
    return receipt["generation"] is not None and receipt["generation"] < generations.get(receipt["id"], 0)


def adopted(shard_id: str, output: str, content: Content) -> Receipt:
    receipt = Receipt(
        id=shard_id,
        output=output,
        bytes=content["bytes"],
        sha256=content["sha256"],
        counts={},
        seconds=None,
        consumer=None,
        gpu=None,
        code_hash=None,
        attempt=None,
        generation=None,
        gpu_model=None,
        tuning=None,
    )
    if "files" in content:
        receipt["files"] = content["files"]
    return receipt


def add_counts(totals: Counts, counts: Mapping[str, float]) -> None:
    for name, amount in counts.items():
        totals[name] = totals.get(name, 0) + amount
