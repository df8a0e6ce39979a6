"""From a run's `input`, `manifest` or `num_shards` to its shards."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from shardfleet.inputs.groups import grouped, numbered_id
from shardfleet.inputs.listing import Oddities, common_root, find_files, scopes_of
from shardfleet.inputs.manifest import manifest_jobs
from shardfleet.inputs.own_output import OwnOutput
from shardfleet.inputs.pieces import pieces
from shardfleet.model import locations
from shardfleet.model.errors import StoreError, UsageError
from shardfleet.model.job import Job, Source
from shardfleet.model.placeholders import columns_wanted, field_for, misspelt
from shardfleet.model.rows import Survey
from shardfleet.model.run import Run
from shardfleet.model.text import one_line
from shardfleet.storage import open_store

if TYPE_CHECKING:
    from shardfleet.inputs.rows.cutting import Cutter

_RENAME = "Rename it (`convmv` does whole folders), or leave it out of `input`."


def input_root(run: Run) -> str:
    """The folder or prefix that `Source.path` is relative to."""
    if run.input is not None:
        return common_root(scopes_of(run))
    if run.manifest is not None:
        return locations.split(run.locate(run.manifest))[0]
    return run.base_dir


def cutter_for(run: Run, survey: Survey | None) -> "Cutter | None":
    if not run.by_rows:
        return None
    from shardfleet.inputs.rows.cutting import Cutter

    return Cutter(run, input_root(run), survey)


def discover(
    run: Run,
    known: Callable[[], Iterable[Job]],
    cutter: "Cutter | None" = None,
    oddities: Oddities | None = None,
) -> Iterator[Job]:
    """Stream every shard, in a repeatable order. `known` streams the shards of the previous publish."""
    if run.num_shards is not None:
        for index in range(run.num_shards):
            yield Job(numbered_id(index), (), {"index": index, "num_shards": run.num_shards})
        return
    try:
        yield from _from_files(run, known, cutter, oddities or Oddities())
    except StoreError as error:
        if isinstance(error.__cause__, PermissionError):  # waiting would not help
            raise UsageError(error.cause, "Let this user read it, or leave it out of the inputs.") from None
        raise
    except UnicodeEncodeError as error:
        if sys.getfilesystemencoding() == "utf-8":
            raise UsageError(f"The name {error.object!a} is not valid UTF-8.", _RENAME) from None
        raise UsageError(
            f"The name {error.object!a} does not fit this locale's encoding.", "Set PYTHONUTF8=1."
        ) from None


def _from_files(
    run: Run, known: Callable[[], Iterable[Job]], cutter: "Cutter | None", oddities: Oddities
) -> Iterator[Job]:
    output = OwnOutput(run.output_location)
    if run.manifest is not None:
        output.refuse_to_hold(input_root(run), "the manifest's folder")
        jobs = manifest_jobs(run.locate(run.manifest), run.table, output)
        wanted = columns_wanted(run.command or (), run.arguments)
        return _with_columns(jobs, wanted) if wanted else jobs
    scopes = scopes_of(run)
    for scope in scopes:
        output.refuse_to_hold(scope.root, "the input folder")
    files = find_files(scopes, output, oddities)
    if cutter:
        return cutter.shards(files, known())
    if run.files_per_shard:
        return grouped(files, run.files_per_shard, known())
    if run.split:
        return pieces(open_store(common_root(scopes)), files, run.split)
    return (Job(file.name, (Source(*file),), {}) for file in files)


def _with_columns(jobs: Iterator[Job], wanted: list[str]) -> Iterator[Job]:
    """Refuse a row that would leave a column's placeholder in the command as it stands."""
    having: set[str] = set()
    lacking: dict[str, Job] = {}
    fields: list[str] | None = None
    for job in jobs:
        if fields != (fields := list(job.fields)):
            having |= (found := {name for name in wanted if field_for(name, fields)})
            lacking = dict.fromkeys(set(wanted) - found, job) | lacking
            for name in sorted(lacking):
                others = [field for field in fields if field not in {field_for(one, fields) for one in found}]
                if name in having:
                    raise UsageError(
                        f"`command` has {{{name}}}, and the row of `{one_line(lacking[name].id)}` has no such key.",
                        "Give it to every row.",
                    )
                if nearest := misspelt(name, others):
                    raise UsageError(
                        f"`command` has {{{name}}}, and the manifest has no such column.",
                        f"Did you mean {{{one_line(nearest)}}}? To pass the braces on, double them: {{{{{name}}}}}.",
                    )
        yield job
