"""One shard in the calling process, for `try` and `shardfleet.testing`."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardfleet.handler.loading import Handler
from shardfleet.handler.output import require_output
from shardfleet.model.shard import Listener, Shard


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


class _Recorder(Listener):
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
    shard_id: str,
    output_name: str,
    inputs: Sequence[str],
    fields: Mapping[str, Any],
    checks: Mapping[str, tuple[float, float]],
    checkpoint: SavedCheckpoint | None = None,
) -> ShardResult:
    """The output and any checkpoints stay in `folder`."""
    result = ShardResult(folder / "output" / Path(output_name).name)
    result.output.parent.mkdir()
    shard = Shard(
        id=shard_id,
        inputs=inputs,
        output=str(result.output),
        scratch=str(folder / "scratch"),
        fields=fields,
        listener=_Recorder(result, folder),
        checkpoint=str(checkpoint.path) if checkpoint else None,
        counts=checkpoint.counts if checkpoint else None,
    )
    try:
        handler(shard)
        result.counts = shard._totals()
        require_output(str(result.output), result.counts, checks)
    finally:
        shutil.rmtree(folder / "scratch", ignore_errors=True)
    return result
