from collections.abc import Iterable
from pathlib import Path

from shardfleet import Run
from shardfleet.inputs.discovery import discover, sharder_for, sources_of
from shardfleet.spec.shard_spec import ShardSpec


def make_files(folder: Path, *names: str) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"x\n")


def run_in(folder: Path, **keys: object) -> Run:
    return Run(**{"handler": "h.py:f", "output": "out", "base_dir": folder} | keys)


def jobs_in(folder: Path, known: Iterable[ShardSpec] = (), **keys: object) -> list[ShardSpec]:
    run = run_in(folder, **keys)
    return list(discover(run, lambda: known, sharder_for(run, None)))


def ids_in(folder: Path, **keys: object) -> list[str]:
    return [job.id for job in jobs_in(folder, **keys)]


def input_root(run: Run) -> str:
    return sources_of(run).layout.root
