"""Run a handler in your own tests: in this process, with no servers."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from shardfleet.handler import loading
from shardfleet.handler.foreground import SavedCheckpoint, ShardResult, run_in_foreground
from shardfleet.model.job import Job, Source

__all__ = ["SavedCheckpoint", "ShardResult", "run_shard"]

_Path = str | os.PathLike[str]


def run_shard(
    handler: str | Callable[..., Any],
    input: _Path | Sequence[_Path] | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    fields: Mapping[str, Any] | None = None,
    suffix: str | None = None,
    checks: Mapping[str, tuple[float, float]] | None = None,
    checkpoint: SavedCheckpoint | None = None,
) -> ShardResult:
    """Run a function, a class or a "file.py:name" on one shard. Its exceptions reach the caller.

    `params` stands for [params] and [tuning]. `checkpoint`, from an earlier result, resumes from there.
    The result's files last until the interpreter exits.
    """
    arguments = dict(params or {})
    if isinstance(handler, str):
        found = loading.find(handler, arguments, os.getcwd())
    else:
        found = loading.Found(handler, loading.arguments_for(handler, arguments), "")
    given = [input] if isinstance(input, str | os.PathLike) else input or []
    paths = [os.path.abspath(path) for path in given]
    shard_id = os.path.basename(paths[0]) if len(paths) == 1 else "shard_00000"
    folder = tempfile.mkdtemp(prefix="shardfleet-test-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with closing(loading.Handler(found)) as built:
        return run_in_foreground(
            built,
            Path(folder),
            shard_id=shard_id,
            output_name=Job(shard_id, tuple(Source(path, 0, "") for path in paths), {}).output_name(suffix),
            inputs=paths,
            fields=dict(fields or {}),
            checks=checks or {},
            checkpoint=checkpoint,
        )
