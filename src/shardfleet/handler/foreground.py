"""One shard in the calling process, for `try` and `shardfleet.testing`."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardfleet.handler.output import OutputGuard
from shardfleet.handler.strays import strays_notice
from shardfleet.spec.shard import Shard, ShardListener
from shardfleet.spec.shard_spec import Naming, ShardSpec
from shardfleet.usercode.handler import Handler


@dataclass(frozen=True)
class SavedCheckpoint:
    path: Path
    counts: dict[str, float]


@dataclass
class ShardResult:
    output: Path
    counts: dict[str, float] = field(default_factory=dict)
    progress: list[tuple[float, float | None]] = field(default_factory=list)
    checkpoints: list[SavedCheckpoint] = field(default_factory=list)
    failed_rows: list[tuple[str, str]] = field(default_factory=list)  # each with its error


class _Recorder(ShardListener):
    def __init__(self, result: ShardResult, folder: Path) -> None:
        self._result = result
        self._folder = folder

    def progressed(self, done: float, total: float | None) -> None:
        self._result.progress.append((done, total))

    def keep_checkpoint(self, path: Path, counts: Mapping[str, float]) -> None:
        copy = self._folder / "checkpoints" / str(len(self._result.checkpoints)) / path.name
        copy.parent.mkdir(parents=True)
        shutil.copyfile(path, copy)
        self._result.checkpoints.append(SavedCheckpoint(copy, dict(counts)))


def run_in_foreground(
    handler: Handler,
    folder: Path,
    *,
    spec: ShardSpec,
    naming: Naming,
    inputs: Sequence[str],
    checks: Mapping[str, tuple[float, float]],
    checkpoint: SavedCheckpoint | None = None,
) -> ShardResult:
    """The output and any checkpoints stay in `folder`."""
    result = ShardResult(folder / "output" / Path(spec.output_name(naming)).name)
    result.output.parent.mkdir()
    shard = Shard(
        id=spec.id,
        inputs=inputs,
        output=str(result.output),
        scratch=str(folder / "scratch"),
        fields=spec.fields,
        spec=spec,
        listener=_Recorder(result, folder),
        checkpoint=str(checkpoint.path) if checkpoint else None,
        counts=checkpoint.counts if checkpoint else None,
    )
    output = OutputGuard(str(result.output), is_folder=naming.of_folders)
    try:
        handler.while_calling(lambda: handler(shard))
        result.counts = shard._totals()
        result.failed_rows = shard._report.get("failed_rows", [])
        output.finish(result.counts, checks)
        if strays := sorted(set(os.listdir(result.output.parent)) - {result.output.name}):
            print(strays_notice(strays), file=sys.stderr)
    finally:
        output.abandon()
        shutil.rmtree(folder / "scratch", ignore_errors=True)
    return result
