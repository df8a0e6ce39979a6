"""The work that every system is given. Sleeping stands in for GPU time."""

import json
import os
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the peers' workers should not pay for the import
    from shardfleet import Shard

PAYLOAD = bytes(range(256)) * 4


def note(folder: str, kind: str, **details: object) -> None:
    row = {"kind": kind, "pid": os.getpid(), "at": time.time(), **details}
    with open(f"{folder}/notes.jsonl", "a") as notes:
        notes.write(json.dumps(row) + "\n")


def compute(folder: str, shard: str, seconds: float) -> bytes:
    if seconds:
        note(folder, "start", shard=shard)
        started = time.monotonic()
        time.sleep(seconds)
        note(folder, "end", shard=shard, seconds=time.monotonic() - started)
    return PAYLOAD


def compute_and_commit(folder: str, number: int, seconds: float) -> None:
    """A peer's task. It makes its own output durable, as shardfleet does for a handler."""
    data = compute(folder, str(number), seconds)
    draft = f"{folder}/out/_{number}-{os.urandom(4).hex()}"
    with open(draft, "wb", buffering=0) as file:
        file.write(data)
        os.fsync(file.fileno())
    os.rename(draft, f"{folder}/out/{number}")
    descriptor = os.open(f"{folder}/out", os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Handler:
    """The first consumer to load is `slowdown` times slower than the rest."""

    def __init__(self, folder: str, seconds: float, slowdown: float = 1) -> None:
        self.folder = folder
        self.seconds = seconds * (slowdown if _is_first_consumer(folder) else 1)
        note(folder, "loaded")

    def __call__(self, shard: "Shard") -> None:
        data = compute(self.folder, shard.id, self.seconds)
        shard.output.write_bytes(shard.input.read_bytes() if shard.inputs else data)


def _is_first_consumer(folder: str) -> bool:
    """It goes by the parent, so that a slow consumer stays slow when its handler process is replaced."""
    marker, consumer = f"{folder}/first-consumer", str(os.getppid())
    try:
        os.symlink(consumer, marker)
    except FileExistsError:
        return os.readlink(marker) == consumer
    return True
