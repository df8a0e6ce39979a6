"""`try`: one shard in the foreground, with no servers and nothing committed."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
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
from shardfleet.planning.stages import require_earlier_stages
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.text.display import one_line, some_of, suggestion
from shardfleet.usercode.handler import Handler
from shardfleet.usercode.setup import RowSetup, setup_of

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from shardfleet.inputs.rows.sharder import RowSharder


def _choose(run: Run, shard_id: str | None, sharder: "RowSharder | None") -> ShardSpec:
    seen: list[str] = []
    for shard in discover(run, records_of(run).shards, sharder):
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
    for shard in discover(run, list, sharder):
        yield shard
        rows -= sharder.count(shard, rows)
        if not rows:
            return


def try_shard(
    run: Run, shard_id: str | None, gpus: str | None, *, head: int | None = None, debug: bool = False
) -> ShardResult:
    """The handler's own exceptions reach the caller. The output stays in a temporary folder."""
    require_earlier_stages(run)
    require_rows_for_head(run, head)
    record = records_of(run).run() if run.by_rows else None
    sharder = sharder_for(run, record.survey if record and not differences(record.recipe, run) else None)
    if sharder and head and shard_id is None:
        shard = as_one_shard(_first_shards(run, sharder, head))
    else:
        shard = _choose(run, shard_id, sharder)
    shard = shard.cut_short(head)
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
