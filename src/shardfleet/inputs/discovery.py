"""From a run's `input`, `manifest` or `num_shards` to its shards."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from shardfleet.inputs.groups import grouped, numbered_id
from shardfleet.inputs.listing import find_files, scope_of
from shardfleet.inputs.manifest import manifest_jobs
from shardfleet.inputs.own_output import OwnOutput
from shardfleet.inputs.pieces import pieces
from shardfleet.model import locations
from shardfleet.model.errors import StoreError, UsageError
from shardfleet.model.job import Job, Source
from shardfleet.model.rows import Survey
from shardfleet.model.run import Run
from shardfleet.storage import open_store

if TYPE_CHECKING:
    from shardfleet.inputs.rows.cutting import Cutter

_RENAME = "Rename it (`convmv` does whole folders), or leave it out of `input`."


def input_root(run: Run) -> str:
    """The folder or prefix that `Source.path` is relative to."""
    if run.input is not None:
        return scope_of(run).root
    if run.manifest is not None:
        return locations.split(run.locate(run.manifest))[0]
    return run.base_dir


def cutter_for(run: Run, survey: Survey | None) -> "Cutter | None":
    if not run.by_rows:
        return None
    from shardfleet.inputs.rows.cutting import Cutter

    return Cutter(run, input_root(run), survey)


def discover(run: Run, known: Callable[[], Iterable[Job]], cutter: "Cutter | None" = None) -> Iterator[Job]:
    """Stream every shard, in a repeatable order. `known` streams the shards of the previous publish."""
    if run.num_shards is not None:
        for index in range(run.num_shards):
            yield Job(numbered_id(index), (), {"index": index, "num_shards": run.num_shards})
        return
    try:
        yield from _from_files(run, known, cutter)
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


def _from_files(run: Run, known: Callable[[], Iterable[Job]], cutter: "Cutter | None") -> Iterator[Job]:
    output = OwnOutput(run.output_location)
    if run.manifest is not None:
        output.refuse_to_hold(input_root(run), "the manifest's folder")
        return manifest_jobs(run.locate(run.manifest), run.table, output)
    scope = scope_of(run)
    output.refuse_to_hold(scope.root, "the input folder")
    store = open_store(scope.root)
    files = find_files(store, scope, output)
    if cutter:
        return cutter.shards(files, known())
    if run.files_per_shard:
        return grouped(files, run.files_per_shard, known())
    if run.split:
        return pieces(store, files, run.split)
    return (Job(file.name, (Source(*file),), {}) for file in files)
