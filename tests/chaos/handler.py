"""The handler under test. Each attempt writes other bytes and other counts, sealed with a hash."""

import asyncio
import hashlib
import json
import os
import secrets
import time
from contextlib import contextmanager
from pathlib import Path


def handle(shard, **params):
    with _attempt(shard, **params) as seconds:
        time.sleep(seconds)


async def handle_async(shard, **params):
    with _attempt(shard, **params) as seconds:
        await asyncio.sleep(seconds)


@contextmanager
def _attempt(shard, folder, seconds, long_seconds, raise_once, raise_always):
    start = {"kind": "start", "shard": shard.id, "attempt": shard.attempt, "at": time.time()}
    with open(Path(folder, "notes.jsonl"), "a") as notes:
        notes.write(
            json.dumps(start | {"consumer": os.getppid(), "home": os.environ.get("SHARDFLEET_HOME")}) + "\n"
        )
    weight = secrets.randbelow(10**6)
    content = f"{shard.id} {weight} {secrets.token_hex(500)}\n".encode()
    shard.count(rows=1, weight=weight)
    body, seal = shard.output, shard.output
    if shard.output.is_dir():  # one name is every attempt's, and one its own
        (shard.output / "seals").mkdir()
        body, seal = shard.output / "body", shard.output / "seals" / secrets.token_hex(4)
    with open(body, "ab", buffering=0) as output, open(seal, "ab", buffering=0) as ending:
        output.write(content)
        yield long_seconds.get(shard.id, seconds)
        if shard.id in raise_always:
            raise ValueError("This shard always raises.")
        if shard.id in raise_once and not (marker := Path(folder, f"raised-{shard.id}")).exists():
            marker.touch()
            raise ValueError("This shard raises once.")
        ending.write(hashlib.sha256(content).hexdigest().encode())


def weight_in(name, data):
    """The count that goes with an output; None unless it is whole and that shard's own."""
    content, seal = data[:-64], data[-64:]
    if hashlib.sha256(content).hexdigest().encode() != seal or content.split()[0] != name.encode():
        return None
    return int(content.split()[1])


def bytes_of(path):
    """A folder's are those of its files, so a mix of two attempts breaks the seal."""
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return b"".join(file.read_bytes() for file in files)
