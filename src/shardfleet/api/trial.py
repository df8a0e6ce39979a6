"""`try`: one shard in the foreground, with no servers and nothing committed."""

import glob
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from shardfleet.consumer.allocation import cards_here
from shardfleet.consumer.io.input_files import InputFiles
from shardfleet.handler import loader
from shardfleet.handler.foreground import ShardResult, run_in_foreground
from shardfleet.host.gpu.selection import pinning
from shardfleet.host.machine import free_cores
from shardfleet.inputs.discovery import discover, sharder_for, sources_of
from shardfleet.inputs.rows.recut import as_one_shard
from shardfleet.output.records import records_of
from shardfleet.planning.choices import require_rows_for_head
from shardfleet.planning.recipe import differences
from shardfleet.planning.stages import require_earlier_stages, require_whole_source
from shardfleet.spec.errors import StoppedError, UsageError
from shardfleet.spec.run import Run, Step
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.text.display import one_line, some_of, suggestion
from shardfleet.usercode.handler import Handler
from shardfleet.usercode.setup import RowSetup, setup_of

log = logging.getLogger(__name__)

_ALL_ROWS = 10**12

if TYPE_CHECKING:
    from shardfleet.inputs.rows.sharder import RowSharder


def _ready(run: Run, shards: Iterable[ShardSpec]) -> Iterator[ShardSpec]:
    """Leave out those that wait for the step before."""
    ready = (shard for shard in shards if not shard.is_awaited)
    first = next(ready, None)
    if first is None:
        raise StoppedError(
            f"The step before {one_line(run.name)} has made nothing yet.",
            "Leave out --step, to try every step.",
        )
    return chain([first], ready)


def _choose(run: Run, shard_id: str | None, sharder: "RowSharder | None") -> ShardSpec:
    seen: list[str] = []
    for shard in _ready(run, discover(run, records_of(run).shards, sharder)):
        if shard_id in (None, shard.id):
            return shard
        if len(seen) < 10_000:
            seen.append(shard.id)
    raise UsageError(
        f"The run has no shard `{one_line(shard_id or '')}`.",
        suggestion(shard_id or "", seen) or f"Its ids look like {some_of(seen[:3])}.",
    )


def _first_shards(run: Run, sharder: "RowSharder", rows: int) -> Iterator[ShardSpec]:
    """As many as hold that many rows."""
    for shard in _ready(run, discover(run, list, sharder)):
        yield shard
        rows -= sharder.count(shard, rows)
        if not rows:
            return


def try_shard(
    run: Run,
    shard_id: str | None,
    gpus: str | None,
    *,
    head: int | None = None,
    debug: bool = False,
) -> ShardResult:
    """The handler's own exceptions reach the caller. The output stays in a temporary folder."""
    require_earlier_stages(run)
    require_whole_source(run, may_be_partial=True)
    require_rows_for_head(run, head)
    record = records_of(run).run() if run.by_rows else None
    sharder = sharder_for(run, record.survey if record and not differences(record.recipe, run) else None)
    if sharder and head and shard_id is None:
        shard = as_one_shard(_first_shards(run, sharder, head))
    else:
        shard = _choose(run, shard_id, sharder)
    shard = shard.cut_short(head if sharder else None)
    rows = (
        RowSetup(run, sources_of(run).layout, free_cores(), first=shard, stands_alone=True, debug=debug)
        if sharder
        else None
    )
    cards, each = cards_here(run, gpus)
    if cards or run.requires.gpus == 0:
        for name, value in pinning(cards[:each], os.environ).items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
    os.chdir(run.base_dir)
    with loader.opened(setup_of(run, rows=rows, has_card=each > 0)) as handler:
        return _try(run, shard, handler)


def _try(run: Run, shard: ShardSpec, handler: Handler) -> ShardResult:
    log.info(f"Trying {one_line(shard.id)}")
    folder = Path(tempfile.mkdtemp(prefix="shardfleet-try-"))
    try:
        inputs = InputFiles(run)
        return run_in_foreground(
            handler,
            folder,
            spec=shard,
            naming=run.naming,
            inputs=inputs.fetch(shard, folder / "inputs" if inputs.needs_copy(shard) else None).paths,
            checks=run.checks,
        )
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        for part in ("inputs", "checkpoints"):
            shutil.rmtree(folder / part, ignore_errors=True)


def step_on(step: Step, made: Path) -> Run:
    """A run of one step, on the file or the folder that a trial of its source has `made`."""
    keys = step.model_dump(exclude_unset=True, exclude={"place"}) | {"input": glob.escape(str(made))}
    if made.is_dir() and not step.by_rows:
        keys |= {"files_per_shard": "all", "split": None}
    return Run.from_keys(keys)


def head_in(step: Step, head: int | None) -> int | None:
    """--head counts the rows of the first step that takes rows. The later ones get all that has come of those."""
    if head is None or not step.by_rows:
        return None
    return _ALL_ROWS if step.place.row_steps_before else head
