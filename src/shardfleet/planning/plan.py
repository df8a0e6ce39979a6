"""What a publish would change: today's inputs against the stored shard list. Planning writes nothing to the output."""

import json
import shlex
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import PurePosixPath

from typing_extensions import Self

from shardfleet.host.machine import host_name
from shardfleet.inputs.discovery import discover, sharder_for, sources_of
from shardfleet.inputs.listing import ListingWarnings, absent_error, dangling_error
from shardfleet.inputs.versions import MOST_SAMPLES, take_samples
from shardfleet.output.receipts import SET_ASIDE, Ownership, altered_outputs, ownership_of
from shardfleet.output.records import Records, shard_line
from shardfleet.planning.choices import Choices
from shardfleet.planning.names import OutputNames
from shardfleet.planning.recipe import differences, require_same_recipe
from shardfleet.planning.tally import stored_tally
from shardfleet.spec.errors import StoppedError, UsageError
from shardfleet.spec.published import PublishedInputs
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import MAX_SHARDS, ShardSpec, Source
from shardfleet.spec.status import MOST_NAMED, RunState
from shardfleet.storage import open_store
from shardfleet.storage.commits import Commits
from shardfleet.storage.sources import Sources
from shardfleet.text import locations
from shardfleet.text.display import one_line, some_of
from shardfleet.text.units import plural

MAX_SHARD_BYTES = 3 * 1024 * 1024  # of one shard's description, so that it fits in a message
_OFFSET_BITS = 48
_SEEN = -1  # never the value of hash()
_NONE_MADE = Choices()


def _fingerprints(shard: ShardSpec) -> tuple[int, int]:
    """Of what its output depends on, and of all of it. They differ if it has a signed URL."""
    fields = json.dumps(shard.fields, sort_keys=True) if shard.fields else ""
    exact = hash((shard.inputs, fields))
    if not fields:  # only a manifest's row holds a whole URL
        return exact, exact
    inputs = tuple(source._replace(path=locations.unsigned(source.path)) for source in shard.inputs)
    return hash((inputs, locations.unsigned(fields))), exact


def _shard_from(line: bytes) -> ShardSpec:
    shard_id, inputs, fields = json.loads(line)
    return ShardSpec(shard_id, tuple(map(Source._make, inputs)), fields)


def require_earlier_stages(run: Run) -> None:
    for path in run.after:
        stage = Run.load(run.locate(path))
        records = Records(open_store(stage.output_location))
        if records.summary() is None and not (
            records.run() and stored_tally(records).state == RunState.COMPLETE_WITH_FAILURES
        ):
            raise StoppedError(
                f"{one_line(run.name)} comes after {path}, and {stage.output_location} has no _SUCCESS.",
                f"Finish that stage first:\n  shardfleet run {shlex.quote(run.locate(path))}",
            )


def altered_error(names: Sequence[str], choices: Choices) -> UsageError:
    command = "run RUN --redo-changed" if choices.runs_here else "redo RUN --changed"
    return UsageError(
        f"The size or the content of {plural(len(names), 'output')} is not what its receipt says: "
        f"{some_of(names, MOST_NAMED)}.",
        f"--keep-changed takes such a file as the output. To move it to {SET_ASIDE} and make it again:\n"
        f"  shardfleet {command}" + (" --overwrite" if choices.overwrite else ""),
    )


class Plan:
    """Shards are spooled to a temporary file, so that millions of them fit in little memory."""

    def __init__(self, run: Run, records: Records, choices: Choices = _NONE_MADE) -> None:
        self.run, self.records, self.choices = run, records, choices
        stored = records.run()
        self.afresh = choices.overwrite or bool(
            stored and differences(stored, run) and not records.has_outputs()
        )
        self.record = None if self.afresh else stored
        self.replaced = stored if self.afresh else None
        if self.record is not None:
            require_same_recipe(run, self.record)
        require_earlier_stages(run)
        self.naming = self.record.naming if self.record else run.naming
        self.based_on = None if self.afresh else records.shards_version()
        self._commits = Commits()
        self.sharder = sharder_for(run, self.record.survey if self.record else None, self._commits)
        self.warnings = ListingWarnings()
        self.total = 0
        self.added = 0
        self.changed_done: list[str] = []  # their outputs were made from an older input
        self.changed_open: list[str] = []
        self.kept_changed: list[str] = []  # as `changed_done`, but an earlier publish was told to keep them
        self.resigned: list[str] = []  # the same inputs, under URLs with a new signature
        self.dropped: list[str] = []  # their inputs went before they had outputs
        self.orphans: list[str] = []  # their inputs went afterwards
        self.case_twins: tuple[str, str] | None = None
        self._past_the_end: dict[str, int] = {}  # among `changed_done`: pieces that their file no longer has
        self._obstacle: UsageError | None = None
        self._spool = tempfile.TemporaryFile(prefix="shardfleet-")  # noqa: SIM115
        self._spooled = 0
        self._order: list[int] = []  # size and offset in one number, which sorts largest first
        try:
            self._compare()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._spool.close()
        self._order = []

    @property
    def differs(self) -> bool:
        return bool(self.added or self.changed_done or self.changed_open or self.dropped or self.resigned)

    def is_outdated(self) -> bool:
        """Another publish has changed the list since, or a shard that we would drop has been finished."""
        records, dropped = self.records, set(self.dropped)
        if records.shards_version() != self.based_on:
            return True
        names = (
            {shard.output_name(self.naming) for shard in records.shards() if shard.id in dropped}
            if dropped
            else None
        )
        return names is not None and not names.isdisjoint(records.outputs())

    def lines(self) -> Iterator[bytes]:
        """The new shard list, largest first."""
        self._order.sort()
        return map(self._line_at, self._order)

    def _line_at(self, key: int) -> bytes:
        self._spool.seek(key & ((1 << _OFFSET_BITS) - 1))
        return self._spool.readline()

    def first_to_do(self, count: int) -> list[ShardSpec]:
        """The shards that consumers will probably begin with."""
        outputs, generations = self.records.outputs(), self.records.generations()
        shards = (_shard_from(line) for line in self.lines())
        left = islice((shard for shard in shards if shard.output_name(self.naming) not in outputs), count)
        return [shard._replace(generation=generations.get(shard.id, 0)) for shard in left]

    def inputs(self) -> PublishedInputs:
        """For the record. It reads a few of them."""
        shards = map(_shard_from, map(self._line_at, self._order[:: len(self._order) // MOST_SAMPLES + 1]))
        layout, earlier = self._sources.layout, self.records.published_inputs()
        sources = [
            one
            for one in {one.path: one for shard in shards for one in shard.inputs}.values()
            if layout.allows(one.path) and not locations.is_foreign(layout.location(one.path))
        ]
        some = sources[:: len(sources) // (MOST_SAMPLES + 1) + 1]
        samples = take_samples(some, self._sources, earlier.samples if earlier else ())
        generations = self.records.generations()
        kept = self.kept_changed + (self.changed_done if self.choices.keep_changed else [])
        return PublishedInputs(
            host=host_name(),
            root=locations.shown(layout.root),
            output=self.records.store.location,
            samples=samples,
            orphans=self.all_orphans,
            kept_changed={shard_id: generations.get(shard_id, 0) for shard_id in kept},
            commits=self._commits.asked,
            queries=self._queries_to_record(),
        )

    @cached_property
    def _queries(self) -> dict[str, str]:
        """A URL's name in the run leaves out its query, so a change to that has to be noticed apart."""
        has_urls = any(map(locations.is_web, self.run.input_patterns))
        urls = self._sources.layout.urls if has_urls else {}
        return {name: locations.query_hash(url) for name, url in urls.items()}

    def _queries_to_record(self) -> dict[str, str]:
        if not self._queries:
            return {}
        names = {one.path for shard in self._spooled_shards() for one in shard.inputs}
        queries = {name: self._queries.get(name, "") for name in names}
        [(usual, _)] = Counter(queries.values()).most_common(1)
        return {"": usual} | {name: query for name, query in sorted(queries.items()) if query != usual}

    def _has_other_query(self, shard: ShardSpec, published: PublishedInputs | None) -> bool:
        if published is None or not (self._queries or published.queries):
            return False
        return not all(published.has_query(one.path, self._queries.get(one.path, "")) for one in shard.inputs)

    @cached_property
    def altered(self) -> list[str]:
        """The names of the outputs that have been damaged or edited since they were made."""
        if self.afresh:
            return sorted(self._ownership.altered)
        return [receipt["output"] for receipt in altered_outputs(self.records)] if self.record else []

    def require_publishable(self) -> None:
        if self._obstacle and self.orphans:
            raise UsageError(
                self._obstacle.cause,
                f"{self._obstacle.fix}\nOr delete the outputs whose inputs are gone "
                f"({some_of(self.orphans, MOST_NAMED)}):\n  shardfleet redo RUN --orphans",
            )
        if self._obstacle:
            raise self._obstacle
        if self.choices.keep_changed or self.choices.redo_changed:
            return
        if self.altered:
            raise altered_error(self.altered, self.choices)
        if not self.changed_done:
            return
        cause = (
            f"The input or manifest row of {plural(len(self.changed_done), 'finished shard')} has changed: "
            f"{some_of(self.changed_done, MOST_NAMED)}."
        )
        if self.run.files_per_shard == "all":
            cause = (
                f"The merge in {one_line(self.records.store.location)} is stale: {self._since_the_merge()}."
            )
        if self.orphans:
            cause += (
                f"\nThe inputs of {plural(len(self.orphans), 'output')} are gone: {some_of(self.orphans, MOST_NAMED)}. "
                "Those stay until `shardfleet redo RUN --orphans`."
            )
        raise UsageError(
            cause,
            "--keep-changed keeps the changed shards' outputs"
            + (
                ", and `shardfleet redo RUN --changed` only queues them. "
                "To remake them:\n  shardfleet run RUN --redo-changed"
                if self.choices.runs_here
                else ". To remake them:\n  shardfleet redo RUN --changed"
            ),
        )

    def _since_the_merge(self) -> str:
        old, new = (
            {one.path: one for shard in shards for one in shard.inputs}
            for shards in (self._known(), self._spooled_shards())
        )
        changes = {
            "new": sorted(new.keys() - old.keys()),
            "changed": [path for path, source in old.items() if new.get(path, source) != source],
            "gone": sorted(old.keys() - new.keys()),
        }
        told = (
            f"{plural(len(paths), 'input')} {how} ({some_of(paths)})"
            for how, paths in changes.items()
            if paths
        )
        return "; ".join(told) or "its inputs are in another order"

    def leave_out_vanished_pieces(self) -> None:
        """Once their outputs have been deleted."""
        keys = set(self._past_the_end.values())
        self._order = [key for key in self._order if key not in keys]
        self.total, self._past_the_end = len(self._order), {}

    @property
    def all_orphans(self) -> list[str]:
        """As they will be once this plan is stored."""
        return [*self.orphans, *self._past_the_end]

    @cached_property
    def _ownership(self) -> Ownership:
        return ownership_of(self.records, self.records.outputs())

    @cached_property
    def _going(self) -> set[str]:
        if not self.afresh:
            return set()
        return self._ownership.ours | (self._ownership.altered if self.choices.redo_changed else set())

    @cached_property
    def _listing(self) -> tuple[set[str], list[str]]:
        """The files that will stay in the output, and the folders there that are other runs'."""
        nested: list[str] = []
        outputs = self.records.outputs(nested)
        outputs -= self._going
        return outputs, nested

    @property
    def _outputs(self) -> set[str]:
        return self._listing[0]

    def _known(self) -> Iterator[ShardSpec]:
        return iter(()) if self.afresh else self.records.shards()

    def _spooled_shards(self) -> Iterator[ShardSpec]:
        self._spool.seek(0)
        try:
            yield from map(_shard_from, self._spool)
        finally:
            if not self._spool.closed:
                self._spool.seek(self._spooled)

    def _compare(self) -> None:
        names = OutputNames(self.naming, self._spooled_shards, from_manifest=self.run.manifest is not None)
        known, signed = {}, {}
        for shard in self._known():
            known[shard.id], exact = _fingerprints(shard)
            if exact != known[shard.id]:
                signed[shard.id] = exact
        unseen, split_files = len(known), {}
        published, kept = self.records.published_inputs(), self.records.kept_changed()
        for shard in discover(self.run, self._known, self.sharder, self.warnings, self._commits):
            before = known.get(shard.id)
            name = names.add(shard)
            self._add(shard, name)
            if before == _SEEN:
                raise UsageError(
                    f"Two shards have the id `{one_line(shard.id)}`.", "Give each row its own id."
                )
            known[shard.id] = _SEEN
            if self.run.split:
                split_files[shard.inputs[0].path] = shard.inputs[0].version
            if before is None:
                self.added += 1
                if self.sharder and self.record is None:
                    self._refuse_adoption(name)
                continue
            unseen -= 1
            now, exact = _fingerprints(shard)
            if before != now or self._has_other_query(shard, published):
                (self.changed_done if name in self._outputs else self.changed_open).append(shard.id)
            elif shard.id in kept and name in self._outputs:
                (self.changed_done if self.choices.redo_changed else self.kept_changed).append(shard.id)
            elif exact != signed.get(shard.id, now):
                self.resigned.append(shard.id)
            elif (dead := self.warnings.dead_urls) and dead >= {one.path for one in shard.inputs}:
                self.orphans += [shard.id] * (name in self._outputs)
        for shard in self._known() if unseen else ():
            if known.get(shard.id, _SEEN) != _SEEN:
                self._left_behind(shard, names, split_files)
        try:
            self._check_surroundings(names)
        except UsageError as error:
            self._obstacle = self._obstacle or error
        self.case_twins = names.case_twins
        for listing in ("_listing", "_going"):
            self.__dict__.pop(listing, None)

    def _left_behind(self, shard: ShardSpec, names: OutputNames, split_files: dict[str, str]) -> None:
        """A stored shard that today's inputs no longer give."""
        if (name := shard.output_name(self.naming)) not in self._outputs:
            self.dropped.append(shard.id)
            return
        try:
            names.add(shard)
        except UsageError as error:  # `redo --orphans` must still be able to plan
            self._obstacle = self._obstacle or error
        source = shard.inputs[0] if self.run.split else None
        if source and (version := split_files.get(source.path, source.version)) != source.version:
            # If it is kept, the file's new version makes it a plain orphan from then on.
            self._add(shard._replace(inputs=(source._replace(version=version),)), name)
            self._past_the_end[shard.id] = self._order[-1]
            self.changed_done.append(shard.id)
        else:
            self._add(shard, name)
            self.orphans.append(shard.id)

    def _add(self, shard: ShardSpec, name: str) -> None:
        if self.run.manifest:
            self._refuse_own_input(shard, name)
        self.total += 1
        if self.total > MAX_SHARDS:
            raise UsageError(
                f"The run has more than {MAX_SHARDS:,} shards.", "Group small files with `files_per_shard`."
            )
        line = shard_line(shard)
        if len(line) > MAX_SHARD_BYTES and self.run.files_per_shard != "all":
            raise UsageError(
                f"The file names of `{one_line(shard.id)}` take more than 3 MiB.", "Lower `files_per_shard`."
            )
        # Rows go in their order, in which a large row group is decoded only once.
        self._order.append(((0 if self.sharder else -shard.size) << _OFFSET_BITS) | self._spooled)
        self._spooled += self._spool.write(line)

    def _check_surroundings(self, names: OutputNames) -> None:
        if self.warnings.dangling or self.warnings.absent:
            # Dropping a file's content once it has been dealt with is what such links are for.
            finished = (shard for shard in self._known() if shard.output_name(self.naming) in self._outputs)
            used = {source.path for shard in finished for source in shard.inputs}
            if dangling := set(self.warnings.dangling) - used:
                raise dangling_error(sorted(dangling))
            used |= {str(folder) for path in used for folder in PurePosixPath(path).parents}
            if absent := [name for name in self.warnings.absent if name not in used]:
                raise absent_error(absent)
        names.require_room(self.records.store, lambda: self._outputs, self._going)
        if self.added:
            names.refuse_other_runs(self.records.store.location, self._listing[1])

    def _refuse_adoption(self, name: str) -> None:
        """A number says nothing of the rows that a file was made from."""
        if name in self._outputs:
            raise UsageError(
                f"{one_line(self.run.output_location)} already holds {one_line(name)}, and no record of its rows.",
                "Choose a new output, or remove those files.",
            )

    @cached_property
    def _sources(self) -> Sources:
        return sources_of(self.run, self._commits)

    def _refuse_own_input(self, shard: ShardSpec, name: str) -> None:
        output = f"{self.records.store.location}/{name}"
        if any(self._sources.layout.location(source.path) == output for source in shard.inputs):
            raise UsageError(
                f"The output of `{one_line(shard.id)}` would be its own input.",
                "Choose another output folder.",
            )
