"""From a run's `input`, `manifest` or `num_shards` to its shards."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from shardfleet.inputs.groups import grouped, numbered_id
from shardfleet.inputs.listing import ListingWarnings, find_files
from shardfleet.inputs.manifest.shards import manifest_shards
from shardfleet.inputs.own_output import OwnOutput
from shardfleet.inputs.pieces import pieces
from shardfleet.inputs.scopes import layout_of, scopes_of
from shardfleet.inputs.step_shards import shards_of_files
from shardfleet.inputs.url_probes import EarlierInputs, probed
from shardfleet.output.parts import Part, parts_of
from shardfleet.output.records import records_of
from shardfleet.spec.errors import DeadUrlError, StoreError, UsageError
from shardfleet.spec.published import PublishedInputs
from shardfleet.spec.row_keys import Survey
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec, Source
from shardfleet.storage.commits import Commits
from shardfleet.storage.layout import InputLayout
from shardfleet.storage.readers import Readers
from shardfleet.storage.sources import Sources, readers_for
from shardfleet.text import locations
from shardfleet.text.display import one_line
from shardfleet.usercode.placeholders import columns_wanted, field_for, misspelt

if TYPE_CHECKING:
    from shardfleet.inputs.rows.sharder import RowSharder

_RENAME = "Rename it (`convmv` does whole folders), or leave it out of `input`."


def sources_of(run: Run, commits: Commits | None = None) -> Sources:
    readers = readers_for(run, commits)
    if run.source_location:
        return Sources(InputLayout(run.source_location), readers)
    if run.input is not None:
        return Sources(layout_of(scopes_of(run, readers))[0], readers)
    root = locations.split(run.locate(run.manifest))[0] if run.manifest else run.base_dir
    return Sources(InputLayout(root, is_open=run.manifest is not None), readers)


def sharder_for(
    run: Run,
    survey: Survey | None,
    commits: Commits | None = None,
    rows_read: Callable[[ShardSpec], list[int] | None] = lambda shard: None,
    consumers: int | None = None,
) -> "RowSharder | None":
    if not run.by_rows:
        return None
    from shardfleet.inputs.rows.sharder import RowSharder

    with as_usage_errors():
        return RowSharder(run, sources_of(run, commits), survey, rows_read, consumers)


def discover(
    run: Run,
    known: Callable[[], Iterable[ShardSpec]],
    sharder: "RowSharder | None" = None,
    warnings: ListingWarnings | None = None,
    commits: Commits | None = None,
    parts: Sequence[Part] | None = None,
) -> Iterator[ShardSpec]:
    """Stream every shard, in a repeatable order. `known` streams the shards of the previous publish.

    For a step that reads another, `parts` stand in for those that the source has stored.
    """
    if run.source_location:
        parts = parts_of(records_of(run.source_location)) if parts is None else parts
        with as_usage_errors():
            yield from _from_parts(run, parts, known(), sharder)
        return
    if run.num_shards is not None:
        for index in range(run.num_shards):
            yield ShardSpec(numbered_id(index), (), {"index": index, "num_shards": run.num_shards})
        return
    with as_usage_errors():
        yield from _from_files(run, known, sharder, warnings or ListingWarnings(), readers_for(run, commits))


def _from_parts(
    run: Run, parts: Sequence[Part], known: Iterable[ShardSpec], sharder: "RowSharder | None"
) -> Iterator[ShardSpec]:
    if sharder:
        return sharder.shards_of_parts(parts, known)
    return shards_of_files(run, parts, sources_of(run), known)


@contextmanager
def as_usage_errors() -> Iterator[None]:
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
    known: Callable[[], Iterable[ShardSpec]],
    sharder: "RowSharder | None",
    warnings: ListingWarnings,
    readers: Readers,
) -> Iterator[ShardSpec]:
    output = OwnOutput(run.outer_location)
    earlier = EarlierInputs(known)
    if run.manifest is not None:
        location = run.locate(run.manifest)
        output.refuse_to_hold(locations.split(location)[0], "the manifest's folder")
        shards = manifest_shards(location, run.table, readers, output, earlier, warnings)
        wanted = columns_wanted(run.command or (), run.arguments)
        return _with_columns(shards, wanted) if wanted else shards
    scopes = scopes_of(run, readers)
    for root in {scope.root for scope in scopes}:
        output.refuse_to_hold(root, "the input folder")
    files = find_files(scopes, readers, output, warnings)
    sources = Sources(layout_of(scopes)[0], readers)
    if any(scope.url for scope in scopes):
        files = probed(
            files,
            sources,
            earlier,
            warnings,
            sharder.may_be_a_table if sharder else lambda _: bool(run.split),
        )
    if sharder:
        return sharder.shards(files, known)
    if run.files_per_shard == "all":
        return iter([ShardSpec(numbered_id(0), tuple(Source(*file) for file in files), {})])
    if run.files_per_shard:
        return grouped(files, run.files_per_shard, known())
    if run.split:
        return pieces(sources, files, run.split, known())
    return (ShardSpec(file.name, (Source(*file),), {}) for file in files)


def _with_columns(shards: Iterator[ShardSpec], wanted: list[str]) -> Iterator[ShardSpec]:
    """Refuse a row that would leave a column's placeholder in the command as it stands."""
    seen: set[str] = set()
    lacking: dict[str, ShardSpec] = {}  # the first row without each
    last_fields = None
    for shard in shards:
        fields = list(shard.fields)
        if fields != last_fields:
            last_fields = fields
            found = {name for name in wanted if field_for(name, fields)}
            seen |= found
            lacking = dict.fromkeys(set(wanted) - found, shard) | lacking
            used = {field_for(name, fields) for name in found}
            unused = [field for field in fields if field not in used]
            for name in sorted(lacking):
                if name in seen:
                    raise UsageError(
                        f"`command` has {{{name}}}, and the row of `{one_line(lacking[name].id)}` has no such key.",
                        "Give it to every row.",
                    )
                if nearest := misspelt(name, unused):
                    raise UsageError(
                        f"`command` has {{{name}}}, and the manifest has no such column.",
                        f"Did you mean {{{one_line(nearest)}}}? To pass the braces on, double them: {{{{{name}}}}}.",
                    )
        yield shard


def published_commits(published: Callable[[], PublishedInputs | None]) -> Commits:
    """The Hub's commits as the last publish found them."""

    def commits() -> dict[str, str]:
        inputs = published()
        return inputs.commits if inputs else {}

    return Commits(commits)
