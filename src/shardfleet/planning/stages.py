"""Runs that follow other runs, which must be whole first: by `after`, by their `input`, or as a step on its own.

Only a command for a whole pipeline goes ahead without that, since it makes the source too.
"""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress

from shardfleet.output.pipeline import agrees_with_its_source, has_success, served_records
from shardfleet.output.records import Records, records_of
from shardfleet.planning.names import folders_above
from shardfleet.planning.shard_list import ShardList
from shardfleet.planning.tally import stored_tally
from shardfleet.spec.errors import StoppedError, StoreError, UsageError
from shardfleet.spec.run import Run
from shardfleet.spec.status import RunState
from shardfleet.storage import open_store
from shardfleet.storage.layout import InputLayout
from shardfleet.text import locations
from shardfleet.text.display import one_line

_MOST_SHARDS = 10_000  # whose folders are looked at
_MOST_FOLDERS = 200  # in a bucket, a look at each is a request


def _is_whole(records: Records) -> bool:
    if has_success(records):
        return True
    return all(map(_has_ended_well, served_records(records))) and _steps_agree(records)


def _has_ended_well(records: Records) -> bool:
    if records.summary() is not None:
        return True
    return records.run() is not None and stored_tally(records).state == RunState.COMPLETE_WITH_FAILURES


def _steps_agree(records: Records) -> bool:
    return all(agrees_with_its_source(step) for step in served_records(records) if step is not records)


def _unfinished(run: Run, earlier: str, location: str, command: str) -> StoppedError:
    return StoppedError(
        f"{one_line(run.name)} comes after {earlier}, and {location} has no _SUCCESS.",
        f"Finish that stage first:\n  shardfleet run {command}",
    )


def require_earlier_stages(run: Run) -> None:
    for path in run.after:
        stage = Run.load(run.locate(path))
        if not _is_whole(records_of(stage)):
            raise _unfinished(run, path, stage.output_location, shlex.quote(run.locate(path)))


def require_whole_source(run: Run, *, may_be_partial: bool) -> None:
    if run.step is None or run.source_location is None:
        return
    source = records_of(run.source_location)
    if source.shards_version() is None or not (may_be_partial or _is_whole(source)):
        raise _unfinished(
            run, f"the step `{run.step.reads}`", run.source_location, f"RUN --step {run.step.reads}"
        )


def require_whole_inputs(run: Run, shards: ShardList, layout: InputLayout, other_runs: Iterable[str]) -> None:
    """Refuse inputs that are some outputs of an unfinished run. `other_runs` are any that their listing met."""

    def inputs(step: int = 1) -> Iterator[str]:
        for shard in shards.shards(step):
            yield from (layout.location(one.path) for one in shard.inputs if layout.allows(one.path))

    folders = {*map(layout.location, other_runs), *_folders_of(inputs(step=len(shards) // _MOST_SHARDS + 1))}
    for folder in sorted(folders - {run.output_location}):
        with suppress(StoreError, UsageError):  # what lies above may be closed to us
            records = Records(open_store(folder, is_input=True))
            record = records.run()
            if record is None or _is_whole(records):
                continue
            outputs = {f"{folder}/{shard.output_name(record.naming)}" for shard in records.shards()}
            if any(not outputs.isdisjoint([path, *folders_above(path)]) for path in inputs()):
                raise StoppedError(
                    f"The input is the output of {one_line(record.name)}, and {one_line(folder)} has no _SUCCESS.",
                    "Finish that run first. To work on what it has made so far:\n"
                    "  shardfleet run RUN --keep-changed",
                )


def _folders_of(paths: Iterable[str]) -> Iterator[str]:
    """The folders above the first few that hold these."""
    seen: set[str] = set()
    for path in paths:
        folder = path.rpartition("/")[0]
        if folder not in seen and not locations.is_foreign(path):
            seen.add(folder)
            yield from folders_above(path)
            if len(seen) == _MOST_FOLDERS:
                return
