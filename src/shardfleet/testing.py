"""Run a handler in your own tests: in this process, with no servers."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from shardfleet.handler import loader
from shardfleet.handler.foreground import SavedCheckpoint, ShardResult, run_in_foreground
from shardfleet.spec.shard_spec import Naming, ShardSpec, Source
from shardfleet.usercode.imports import resolve
from shardfleet.usercode.setup import QuotaSetup, RowSetup, quota_setup_of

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
    each: str = "shard",
    writes: str = "file",
    **keys: Any,
) -> ShardResult:
    """Run a function, a class or a "file.py:name" on one shard. Its exceptions reach the caller.

    `params` stands for [params] and [tuning]. `checkpoint`, from an earlier result, resumes from there.
    With `each`, all of `input` is one shard of rows, and `rows`, `table`, `fetch` and `concurrency` are as in a run.
    The result's files last until the interpreter exits.
    """
    given = [input] if isinstance(input, str | os.PathLike) else input or []
    rows: RowSetup | None = None
    paths: list[str] = []
    if each != "shard":
        spec, rows = _shard_of_rows(handler, given, each=each, suffix=suffix, writes=writes, **keys)
        naming = rows.run.naming
    elif keys:
        raise TypeError(f"run_shard() takes `{next(iter(keys))}` only with each='row' or each='batch'.")
    else:
        paths = [os.path.abspath(path) for path in given]
        naming = Naming.of({"suffix": suffix, "writes": writes})
        shard_id = os.path.basename(paths[0]) if len(paths) == 1 else "shard_00000"
        spec = ShardSpec(shard_id, tuple(Source(path, 0, "") for path in paths), dict(fields or {}))
    target = resolve(handler, os.getcwd()) if isinstance(handler, str) else handler
    found = loader.examine(target, dict(params or {}), rows)
    quota = quota_setup_of(rows.run) if rows else QuotaSetup()
    folder = tempfile.mkdtemp(prefix="shardfleet-test-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with loader.builder(found, rows, quota) as build, closing(build(None)) as built:
        return run_in_foreground(
            built,
            Path(folder),
            spec=spec,
            naming=naming,
            inputs=paths,
            checks=checks or {},
            checkpoint=checkpoint,
        )


def _shard_of_rows(
    handler: str | Callable[..., Any], inputs: Sequence[_Path], **keys: Any
) -> tuple[ShardSpec, RowSetup]:
    from shardfleet.host.machine import free_cores
    from shardfleet.inputs.discovery import discover, sharder_for, sources_of
    from shardfleet.inputs.rows.recut import as_one_shard
    from shardfleet.spec.run import Run

    if len(inputs) != 1:
        raise TypeError("A row handler takes one `input`: a file, a folder or a glob.")
    # Only other processes need to find it by name, so it may be defined inside a test.
    needs_name = keys.get("rows", {}).get("pool") == "processes"
    run = Run(
        handler=handler if needs_name else "unnamed:handler", input=inputs[0], output=os.devnull, **keys
    )
    sharder = sharder_for(run, None)
    assert sharder is not None
    whole = as_one_shard(discover(run, list, sharder))
    return whole, RowSetup(run, sources_of(run).layout, free_cores(), stands_alone=True)
