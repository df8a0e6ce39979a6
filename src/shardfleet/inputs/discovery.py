"""From a run's `input`, `manifest` or `num_shards` to its shards."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from shardfleet.inputs.groups import grouped, numbered_id
from shardfleet.inputs.listing import Oddities, find_files
from shardfleet.inputs.manifest import manifest_jobs
from shardfleet.inputs.own_output import OwnOutput
from shardfleet.inputs.pieces import pieces
from shardfleet.inputs.probing import Earlier, probed
from shardfleet.inputs.scopes import layout_of, scopes_of
from shardfleet.inputs.sources import Sources, readers_for
from shardfleet.model import locations
from shardfleet.model.errors import DeadUrlError, StoreError, UsageError
from shardfleet.model.job import Job, Source
from shardfleet.model.layout import Layout
from shardfleet.model.placeholders import columns_wanted, field_for, misspelt
from shardfleet.model.rows import Survey
from shardfleet.model.run import Run
from shardfleet.model.text import one_line
from shardfleet.storage.commits import Commits
from shardfleet.storage.readers import Readers

if TYPE_CHECKING:
    from shardfleet.inputs.rows.cutting import Cutter

_RENAME = "Rename it (`convmv` does whole folders), or leave it out of `input`."


def sources_of(run: Run, commits: Commits | None = None) -> Sources:
    readers = readers_for(run, commits)
    if run.input is not None:
        return Sources(layout_of(scopes_of(run, readers))[0], readers)
    root = locations.split(run.locate(run.manifest))[0] if run.manifest else run.base_dir
    return Sources(Layout(root, is_open=run.manifest is not None), readers)


def cutter_for(run: Run, survey: Survey | None, commits: Commits | None = None) -> "Cutter | None":
    if not run.by_rows:
        return None
    from shardfleet.inputs.rows.cutting import Cutter

    with _blaming_the_user():
        return Cutter(run, sources_of(run, commits), survey)


def discover(
    run: Run,
    known: Callable[[], Iterable[Job]],
    cutter: "Cutter | None" = None,
    oddities: Oddities | None = None,
    commits: Commits | None = None,
) -> Iterator[Job]:
    """Stream every shard, in a repeatable order. `known` streams the shards of the previous publish."""
    if run.num_shards is not None:
        for index in range(run.num_shards):
            yield Job(numbered_id(index), (), {"index": index, "num_shards": run.num_shards})
        return
    with _blaming_the_user():
        yield from _from_files(run, known, cutter, oddities or Oddities(), readers_for(run, commits))


@contextmanager
def _blaming_the_user() -> Iterator[None]:
    try:
        yield
    except DeadUrlError as error:
        raise UsageError(error.cause, error.fix) from None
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
    run: Run,
    known: Callable[[], Iterable[Job]],
    cutter: "Cutter | None",
    oddities: Oddities,
    readers: Readers,
) -> Iterator[Job]:
    output, earlier = OwnOutput(run.output_location), Earlier(known)
    if run.manifest is not None:
        location = run.locate(run.manifest)
        output.refuse_to_hold(locations.split(location)[0], "the manifest's folder")
        jobs = manifest_jobs(location, run.table, readers, output, earlier, oddities)
        wanted = columns_wanted(run.command or (), run.arguments)
        return _with_columns(jobs, wanted) if wanted else jobs
    scopes = scopes_of(run, readers)
    for root in {scope.root for scope in scopes}:
        output.refuse_to_hold(root, "the input folder")
    files, sources = find_files(scopes, readers, output, oddities), Sources(layout_of(scopes)[0], readers)
    if any(scope.url for scope in scopes):
        files = probed(
            files, sources, earlier, oddities, cutter.may_be_a_table if cutter else lambda _: bool(run.split)
        )
    if cutter:
        return cutter.shards(files, known)
    if run.files_per_shard == "all":
        return iter([Job(numbered_id(0), tuple(Source(*file) for file in files), {})])
    if run.files_per_shard:
        return grouped(files, run.files_per_shard, known())
    if run.split:
        return pieces(sources, files, run.split)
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
