"""`try`: one shard in the foreground, with no servers and nothing committed."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from shardfleet.handler import loading
from shardfleet.handler.foreground import ShardResult, run_in_foreground
from shardfleet.handler.wire import RowSetup
from shardfleet.host.gpu.selection import pinning
from shardfleet.host.machine import free_cores
from shardfleet.inputs.discovery import cutter_for, discover, sources_of
from shardfleet.inputs.fetching import InputFiles
from shardfleet.model.errors import UsageError
from shardfleet.model.job import Job
from shardfleet.model.run import Run
from shardfleet.model.text import one_line, some_of, suggestion
from shardfleet.producer.plan import require_earlier_stages
from shardfleet.producer.recipe import differences
from shardfleet.runs.sites import records_of, say
from shardfleet.supervisor.crew import cards_here

if TYPE_CHECKING:
    from shardfleet.inputs.rows.cutting import Cutter


def _choose(run: Run, shard_id: str | None, cutter: "Cutter | None") -> Job:
    seen: list[str] = []
    for job in discover(run, records_of(run).shards, cutter):
        if shard_id in (None, job.id):
            return job
        if len(seen) < 10_000:
            seen.append(job.id)
    raise UsageError(
        f"The run has no shard `{one_line(shard_id or '')}`.",
        suggestion(shard_id or "", seen) or f"Its ids look like {some_of(seen[:3])}.",
    )


def try_shard(run: Run, shard_id: str | None, gpus: str | None, *, debug: bool = False) -> ShardResult:
    """The handler's own exceptions reach the caller. The output stays in a temporary folder."""
    require_earlier_stages(run)
    record = records_of(run).run() if run.by_rows else None
    cutter = cutter_for(run, record.survey if record and not differences(record, run) else None)
    job = _choose(run, shard_id, cutter)
    rows = (
        RowSetup(run, sources_of(run).layout, free_cores(), first=job, stands_alone=True, debug=debug)
        if cutter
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
    with loading.opened(loading.recipe_of(run, rows=rows, has_card=each > 0)) as handler:
        return _try(run, job, handler)


def _try(run: Run, job: Job, handler: loading.Handler) -> ShardResult:
    say(f"Trying {one_line(job.id)}")
    folder = Path(tempfile.mkdtemp(prefix="shardfleet-try-"))
    try:
        inputs = InputFiles(run)
        return run_in_foreground(
            handler,
            folder,
            job=job,
            naming=run.naming,
            inputs=inputs.fetch(job, folder / "inputs" if inputs.needs_copy(job) else None).paths,
            checks=run.checks,
        )
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        for part in ("inputs", "checkpoints"):
            shutil.rmtree(folder / part, ignore_errors=True)
