"""What a publish would change. Planning calls no model, and writes nothing to the output.

For each shard it gathers the facts (`finished`, `input_check`, `code_check`), and `staleness.decide` judges them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import islice
from pathlib import PurePosixPath
from typing import NamedTuple

from typing_extensions import Self

from shardfleet.host.machine import host_name
from shardfleet.inputs.discovery import as_usage_errors, discover, sharder_for, sources_of
from shardfleet.inputs.listing import ListingWarnings, absent_error, dangling_error
from shardfleet.inputs.versions import MOST_SAMPLES, take_samples
from shardfleet.output.code_versions import CodeVersions
from shardfleet.output.receipts import Ownership, ownership_of
from shardfleet.output.records import Records, key_of, shard_line
from shardfleet.output.row_records import RowRecords
from shardfleet.planning import recipe
from shardfleet.planning.choices import Choices, require_rows_for_head
from shardfleet.planning.code_check import CodeCheck
from shardfleet.planning.finished import ABSENT, FinishedOutputs, MadeOutput
from shardfleet.planning.input_check import InputCheck, Listing
from shardfleet.planning.names import OutputNames
from shardfleet.planning.salvage import Salvage
from shardfleet.planning.shard_list import ShardList, StoredShards
from shardfleet.planning.stages import require_earlier_stages, require_whole_inputs
from shardfleet.planning.staleness import (
    Action,
    CodeState,
    Decision,
    Facts,
    InputState,
    OutputState,
    Staleness,
    decide,
)
from shardfleet.planning.tasks import Tasks, Work
from shardfleet.spec.errors import UsageError
from shardfleet.spec.published import PublishedInputs
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import FORMAT, MAX_SHARDS, ShardSpec
from shardfleet.storage.commits import Commits
from shardfleet.text import locations
from shardfleet.text.display import one_line

MAX_SHARD_BYTES = 3 * 1024 * 1024  # of one shard's description, so that it fits in a message

_NONE_MADE = Choices()
_NOT_OURS = (OutputState.FOREIGN, OutputState.ADOPTED)


class _Judged(NamedTuple):
    today: ShardSpec
    stored: ShardSpec | None
    listing: Listing
    made: MadeOutput
    facts: Facts
    decision: Decision


class Plan:
    """`record` is the run's, unless it is to be `replaced`: by --overwrite, or for a recipe that cuts other shards."""

    def __init__(self, run: Run, records: Records, choices: Choices = _NONE_MADE) -> None:
        self.run = run
        self.records = records
        self.choices = choices
        self.answers = choices.answers(run.orphans)
        self.tasks = Tasks(Work(run.by_rows))
        self.warnings = ListingWarnings()
        self.case_twins: tuple[str, str] | None = None
        self.obstacle: UsageError | None = None  # to publishing it, whatever the answers
        self.based_on: tuple[object, ...] = ()
        self._closing = ExitStack()
        try:
            self._look_at_the_output()
            with as_usage_errors():
                self._look_at_the_inputs()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """This frees what grows with the run. The tasks stay."""
        self._closing.close()
        self.based_on = ()

    # Gathering the facts

    def _look_at_the_output(self) -> None:
        run, records, choices = self.run, self.records, self.choices
        require_rows_for_head(run, choices.head)
        require_earlier_stages(run)
        self.based_on = self._marks()
        stored = records.run()
        is_recut = stored is not None and recipe.cuts_other_shards(recipe.differences(stored.recipe, run))
        self.afresh = choices.overwrite or is_recut
        self.record = None if self.afresh else stored
        self.replaced = stored if self.afresh else None
        self.naming = self.record.naming if self.record else run.naming
        self.code = CodeCheck(run, records, stored)
        self.published = records.published_inputs()
        self._known_orphans = set(self.published.orphans if self.published else ())
        self._failure_keys = records.failure_keys() if self.record and self.code.is_published else set()
        self.finished = FinishedOutputs(
            records,
            stored.naming if stored else run.naming,
            by_rows=run.by_rows or bool(stored and stored.survey),
            presumed=self._only_version(),
        )
        self._closing.callback(self.finished.forget)

    def _marks(self) -> tuple[object, ...]:
        """They differ after any publish or redo."""
        records = self.records
        return records.shards_version(), dict(records.generations()), CodeVersions(records).choice()

    def _only_version(self) -> str | None:
        """In an unfinished run, the version that has made every output, if the last publish has seen to that."""
        choice = self.code.choice
        if self.record is None or choice is None or choice.kept or not self.code.is_published:
            return None
        has_an_answer = self.answers.keep or self.answers.remake
        if has_an_answer or self.records.stop() or self.records.summary():
            return None
        return choice.current

    def _look_at_the_inputs(self) -> None:
        run = self.run
        self._commits = Commits()
        self.sharder = sharder_for(
            run, self.record.survey if self.record else None, self._commits, self._rows_read
        )
        self._sources = sources_of(run, self._commits)
        self.inputs = self._closing.enter_context(closing(InputCheck(run, self.records, self._sources)))
        self.salvage = Salvage(
            run, self.records, self.code, self.inputs, self.answers, is_wanted=not self.choices.overwrite
        )
        # Rows go in their order, in which a large row group is decoded only once.
        self.shards = self._closing.enter_context(closing(ShardList(largest_first=not run.by_rows)))
        self._names = OutputNames(self.naming, self.shards.shards, from_manifest=run.manifest is not None)
        self._split_versions: dict[str, str] = {}
        self._rows_left = self.choices.head
        with closing(StoredShards(self._known())) as self._stored:
            for shard in discover(run, self._known, self.sharder, self.warnings, self._commits):
                self._take_discovered(shard)
            for shard in self._stored.rest():
                self._take_left_behind(shard)
        if self.replaced:
            self._take_replaced()
        try:
            self._check_surroundings()
        except UsageError as error:
            self.obstacle = self.obstacle or error
        if not (self.choices.keep_changed or self.choices.is_partial):
            other_runs = map(self._sources.layout.location, self.warnings.other_runs)
            require_whole_inputs(run, self._input_locations, other_runs)
        self.case_twins = self._names.case_twins
        del self._names
        self.salvage.share_out_rows(self.tasks, self.finished.parts(), self.shards.shards)

    def _known(self) -> Iterator[ShardSpec]:
        return iter(()) if self.afresh else self.records.shards()

    def _rows_read(self, shard: ShardSpec) -> list[int] | None:
        part = self.finished.of(shard.output_name(self.naming), shard.id).part
        record = RowRecords(self.records).read(part.get("rows")) if part else None
        return record.input_rows if record else None

    def _input_locations(self) -> Iterator[str]:
        layout = self._sources.layout
        for shard in self.shards.shards():
            yield from (layout.location(one.path) for one in shard.inputs if layout.allows(one.path))

    # Today's shards

    def _take_discovered(self, shard: ShardSpec) -> None:
        name = self._names.add(shard)
        if self._stored.was_taken(shard.id):
            raise UsageError(f"Two shards have the id `{one_line(shard.id)}`.", "Give each row its own id.")
        if self.run.manifest:
            self._refuse_own_input(shard, name)
        if self.run.split:
            self._split_versions[shard.inputs[0].path] = shard.inputs[0].version
        line = shard_line(shard)
        stored = self._stored.take(shard, line)
        judged = (
            self._judge(shard, stored, name)
            if self._rows_left is None
            else self._judge_trial(shard, stored, name)
        )
        listed = self._note(judged, name)
        self._list(listed, line if listed is shard else None)

    def _judge(self, today: ShardSpec, stored: ShardSpec | None, name: str) -> _Judged:
        listing = self.inputs.listing_of(stored, today)
        made = self._output_for(today, name, is_unchanged=listing is Listing.SAME)
        facts = Facts(OutputState.ABSENT)
        if made is not ABSENT:
            is_dead = self.warnings.dead_urls and self.warnings.dead_urls >= {
                one.path for one in today.inputs
            }
            inputs = InputState.GONE if is_dead else self.inputs.state_of(stored, today, listing, made)
            facts = self._facts(today, made, inputs)
        return _Judged(today, stored, listing, made, facts, decide(facts, self.answers))

    def _output_for(self, shard: ShardSpec, name: str, *, is_unchanged: bool) -> MadeOutput:
        if name in self._going:
            return ABSENT
        made = self.finished.of(name, shard.id, is_unchanged=is_unchanged)
        is_anothers = made.shard_id not in (None, shard.id) and made.shard_id in self._stored
        if made.state in _NOT_OURS and self.sharder and self.record is None:
            # A number says nothing of the rows that a file was made from.
            raise UsageError(
                f"{one_line(self.run.output_location)} already holds {one_line(name)}, and no record of its rows.",
                "Choose a new output, or remove those files.",
            )
        return ABSENT if is_anothers else made

    def _facts(self, shard: ShardSpec, made: MadeOutput, inputs: InputState) -> Facts:
        version = self.code.state_of(made.versions)
        has_failed_rows = False
        if made.part and made.part["counts"].get("rows_failed"):
            # Without reuse the whole part is made again, which would replace results that the user has kept.
            has_failed_rows = version is CodeState.SAME or (self.run.rows.reuse and "rows" in made.part)
        return Facts(made.state, inputs, version, has_failed_rows, shard.id in self._known_orphans)

    def _judge_trial(self, shard: ShardSpec, stored: ShardSpec | None, name: str) -> _Judged:
        """Under --head, the shard in which the rows run out is cut short, and those after it are held back."""
        assert self.sharder is not None and self._rows_left is not None
        wanted = self._rows_left
        rows = self.sharder.count(shard, wanted + 1) if wanted else 0
        self._rows_left = max(wanted - rows, 0)
        if wanted:
            self.tasks.released.add(shard.id)
        if wanted and rows <= wanted:
            return self._judge(shard, stored, name)
        if stored and (stored.head is None or stored.head >= wanted):
            as_it_is = self._judge(shard.cut_short(stored.head), stored, name)
            if as_it_is.decision.action is Action.KEEP:
                return as_it_is
            self.inputs.row_hashes.pop(shard.id, None)
            # The decision stands, though fewer rows are to be made.
            today = shard.cut_short(wanted or None)
            return as_it_is._replace(today=today, listing=self.inputs.listing_of(stored, today))
        return self._judge(shard.cut_short(wanted or None), stored, name)

    def _note(self, judged: _Judged, name: str) -> ShardSpec:
        """Add what the decision calls for to the tasks. Returns the shard as it is to be listed."""
        today, stored, listing, _, _, decision = judged
        tasks = self.tasks
        if decision.action is Action.KEEP:
            self._note_causes(judged, name)
            return self._note_kept(judged)
        if decision.action is not Action.MAKE:  # a dead URL is still listed, and so is tried again
            self._note_causes(judged, name)
            self._note_going(judged, name)
            tasks.remade.append(today.id)
        elif stored is None:
            tasks.added += 1
        elif listing in (Listing.OTHER, Listing.FEWER) or not self.code.is_published:
            tasks.outdated.append(today.id)
        elif listing is Listing.RESIGNED:
            tasks.resigned.append(today.id)
        elif listing is Listing.TOUCHED:
            # Work under way is probably good. With the old stamp in the list, the next plan will check it.
            today = stored
        is_as_it_was = decision.action is Action.MAKE and listing not in (Listing.OTHER, Listing.FEWER)
        has_failed = is_as_it_was and bool(self._failure_keys) and key_of(today.id) in self._failure_keys
        is_changed = not is_as_it_was or not self.code.is_published
        if self.salvage.consider(today, name, is_changed=is_changed):
            tasks.restored.append(today.id)
        elif has_failed and not self.choices.retry_failed:
            tasks.failed.add(today.id)
        elif self.choices.head is None or today.id in tasks.released:
            tasks.to_make.add(today)
        return today

    def _note_kept(self, judged: _Judged) -> ShardSpec:
        today, stored, listing, made, facts, _ = judged
        tasks = self.tasks
        tasks.kept += 1
        self.inputs.row_hashes.pop(today.id, None)
        if made.part:
            tasks.kept_rows += int(made.part["counts"]["rows_in"] - made.part["counts"]["rows_failed"])
        if facts.output in (*_NOT_OURS, OutputState.DAMAGED):
            tasks.adopted.append(today.id)
        if facts.output is OutputState.DAMAGED:
            tasks.disowned.append(today.id)
        if facts.version is not CodeState.SAME and facts.inputs is not InputState.GONE:
            tasks.kept_versions.update(key for key in made.versions if self.code.differences(key))
        if facts.inputs in (InputState.GONE, InputState.FEWER):
            self._note_orphan(judged)
            return stored or today
        if facts.inputs is InputState.KEPT:
            tasks.kept_inputs[today.id] = self.inputs.kept_hash(today.id)
        elif facts.inputs is InputState.CHANGED:
            tasks.kept_inputs[today.id] = self.inputs.input_hash(today) if made.input_hash else None
            self.inputs.row_hashes.pop(today.id, None)
        tasks.relisted += listing is not Listing.SAME
        return today

    def _note_orphan(self, judged: _Judged) -> None:
        if judged.facts.is_known_orphan or self.answers.orphans or not self.choices.leaves_orphans:
            self.tasks.orphans.append(judged.today.id)

    def _note_going(self, judged: _Judged, name: str) -> None:
        if Staleness.GONE in judged.decision.causes:
            self.tasks.gone.append(judged.today.id)
        if judged.facts.output in _NOT_OURS and Staleness.GONE not in judged.decision.causes:
            self.tasks.irreplaceable.append(name)
        elif judged.made.part and judged.facts.output is OutputState.INTACT:
            self.salvage.going.append(judged.made.part)

    def _note_causes(self, judged: _Judged, name: str) -> None:
        *_, made, facts, decision = judged
        tasks = self.tasks
        tasks.unanswered |= decision.unanswered
        for cause in decision.causes:
            if cause is not Staleness.GONE or decision.action is not Action.KEEP or not facts.is_known_orphan:
                tasks.findings[cause].add(
                    _named_for(cause, judged, name), is_kept=decision.action is Action.KEEP
                )
        if not decision.causes.isdisjoint({Staleness.CODE, Staleness.RECIPE}):
            tasks.stale_versions.update(made.versions)
        if facts.inputs is InputState.FEWER and Staleness.GONE in decision.unanswered:
            tasks.thinned_groups += 1

    def _list(self, shard: ShardSpec, line: bytes | None = None) -> None:
        if len(self.shards) == MAX_SHARDS:
            raise UsageError(
                f"The run has more than {MAX_SHARDS:,} shards.", "Group small files with `files_per_shard`."
            )
        line = line or shard_line(shard)
        if len(line) > MAX_SHARD_BYTES and self.run.files_per_shard != "all":
            raise UsageError(
                f"The file names of `{one_line(shard.id)}` take more than 3 MiB.", "Lower `files_per_shard`."
            )
        self.shards.add(line, shard.size)

    # Shards that today's run no longer has

    def _take_left_behind(self, shard: ShardSpec) -> None:
        name = shard.output_name(self.naming)
        made = self.finished.of(name, shard.id)
        if made is ABSENT:
            self.tasks.dropped.append(shard.id)
            return
        inputs = InputState.GONE
        source = shard.inputs[0] if self.run.split else None
        if source and source.path in self._split_versions and shard.id not in self._known_orphans:
            inputs = InputState.PAST_THE_END
        facts = self._facts(shard, made, inputs)
        decision = decide(facts, self.answers)
        if self.choices.leaves_orphans and Staleness.GONE in decision.unanswered:
            decision = Decision(Action.KEEP)
        judged = _Judged(shard, shard, Listing.SAME, made, facts, decision)
        self._note_causes(judged, name)
        if decision.action is Action.REMOVE:
            self._note_going(judged, name)
            self.tasks.removed.append(shard.id)
            return
        try:
            self._names.add(shard)
        except UsageError as error:
            advice = "Or delete the outputs whose inputs are gone:\n  shardfleet redo RUN --orphans"
            self.obstacle = self.obstacle or UsageError(error.cause, f"{error.fix}\n{advice}")
        self.tasks.kept += 1
        if made.state in _NOT_OURS:
            self.tasks.adopted.append(shard.id)
        self._note_orphan(judged)
        self._list(shard)

    @cached_property
    def _going(self) -> set[str]:
        """The outputs that go with a run that is replaced."""
        if not self.afresh:
            return set()
        owned = self.ownership
        is_agreed = Staleness.DAMAGED in self.answers.remake or not self.choices.overwrite
        return owned.ours | owned.altered if is_agreed else owned.ours

    @cached_property
    def ownership(self) -> Ownership:
        return ownership_of(self.records, self.records.outputs())

    def _take_replaced(self) -> None:
        """With other shards, no old output can stay in the list."""
        assert self.replaced is not None
        if self.choices.overwrite:
            return
        naming = self.replaced.naming
        paths = {hash(source.path) for shard in self.shards.shards() for source in shard.inputs}
        for shard in self.records.shards():
            name = shard.output_name(naming)
            if name not in self._going:
                continue
            made = self.finished.of(name, shard.id)
            is_gone = bool(shard.inputs and paths) and not any(
                hash(one.path) in paths for one in shard.inputs
            )
            facts = Facts(made.state, InputState.GONE if is_gone else InputState.SAME, CodeState.OTHER_RECIPE)
            judged = _Judged(shard, shard, Listing.SAME, made, facts, decide(facts, self.answers))
            self._note_causes(judged, name)
            self._note_going(judged, name)
            self.tasks.stale_versions.update(made.versions)
            self.tasks.replaced += 1
            if judged.decision.action is Action.KEEP:
                self.obstacle = self.obstacle or UsageError(
                    f"The inputs of {one_line(name)} are gone, and it cannot stay beside another recipe's shards.",
                    'Choose a new output, or set orphans = "delete".',
                )

    # Checks

    def _check_surroundings(self) -> None:
        outputs = self.finished.names - self._going if self._going else self.finished.names
        if self.warnings.dangling or self.warnings.absent:
            # Dropping a file's content once it has been dealt with is what such links are for.
            finished = (shard for shard in self._known() if shard.output_name(self.naming) in outputs)
            used = {source.path for shard in finished for source in shard.inputs}
            if dangling := set(self.warnings.dangling) - used:
                raise dangling_error(sorted(dangling))
            used |= {str(folder) for path in used for folder in PurePosixPath(path).parents}
            if absent := [name for name in self.warnings.absent if name not in used]:
                raise absent_error(absent)
        self._names.require_room(self.records.store, lambda: outputs, self._going)
        if self.tasks.added:
            self._names.refuse_other_runs(self.records.store.location, self.finished.nested)

    def _refuse_own_input(self, shard: ShardSpec, name: str) -> None:
        output = f"{self.records.store.location}/{name}"
        if any(self._sources.layout.location(source.path) == output for source in shard.inputs):
            raise UsageError(
                f"The output of `{one_line(shard.id)}` would be its own input.",
                "Choose another output folder.",
            )

    # For those who carry it out

    @property
    def changes_work(self) -> bool:
        """Whether it changes which shards are to be made, or how."""
        tasks = self.tasks
        lists = (tasks.remade, tasks.removed, tasks.outdated, tasks.dropped, tasks.resigned, tasks.restored)
        return bool(
            tasks.added
            or any(lists)
            or tasks.disowned
            or self.finished.outdated
            or not self.code.is_published
        )

    @property
    def is_an_upgrade(self) -> bool:
        return self.record is not None and self.record.format < FORMAT

    @property
    def changes_records(self) -> bool:
        """Whether it has a choice or a newer stamp to record."""
        tasks = self.tasks
        published = self.published or PublishedInputs(host="", root="", output="")
        is_newly_adopted = Staleness.FOREIGN in tasks.findings
        return bool(
            tasks.relisted
            or is_newly_adopted
            or tasks.kept_versions != set(self.code.kept)
            or tasks.orphans != published.orphans
            or tasks.kept_inputs.keys() != self.records.kept_changed().keys()
            or self.inputs.files_stamps != published.files_stamps
        )

    def agree(self, choices: Choices) -> None:
        """Take in a yes to all that is unanswered. The tasks are already those that follow from it."""
        self.choices = choices
        self.answers = choices.answers(self.run.orphans)
        self.tasks.unanswered = frozenset()

    def is_outdated(self) -> bool:
        """Another command has changed the run since, or has finished a shard that we would drop."""
        if self._marks() != self.based_on:
            return True
        dropped = set(self.tasks.dropped)
        if not dropped:
            return False
        names = {shard.output_name(self.naming) for shard in self.records.shards() if shard.id in dropped}
        return not names.isdisjoint(self.records.outputs())

    def first_to_do(self, count: int) -> list[ShardSpec]:
        """The shards that consumers will probably begin with."""
        generations = self.records.generations()
        left = (
            one for one in self.shards.shards() if one.output_name(self.naming) not in self.finished.names
        )
        return [shard._replace(generation=generations.get(shard.id, 0)) for shard in islice(left, count)]

    def inputs_to_record(self) -> PublishedInputs:
        """It reads a few of them."""
        layout = self._sources.layout
        shards = self.shards.shards(step=len(self.shards) // MOST_SAMPLES + 1)
        files = {source.path: source for shard in shards for source in shard.inputs}
        readable = [
            source
            for source in files.values()
            if layout.allows(source.path) and not locations.is_foreign(layout.location(source.path))
        ]
        some = readable[:: len(readable) // (MOST_SAMPLES + 1) + 1]
        generations = self.records.generations()
        kept = self.tasks.kept_inputs
        return PublishedInputs(
            host=host_name(),
            root=locations.shown(layout.root),
            output=self.records.store.location,
            samples=take_samples(some, self._sources, self.published.samples if self.published else ()),
            orphans=self.tasks.orphans,
            kept_changed={shard_id: generations.get(shard_id, 0) for shard_id in kept},
            kept_hashes={shard_id: input_hash for shard_id, input_hash in kept.items() if input_hash},
            files_stamps=self.inputs.files_stamps,
            adopted=self.tasks.adopted,
            commits=self._commits.asked,
            queries=self.inputs.queries_to_record(self.shards.shards()),
        )


def _named_for(cause: Staleness, judged: _Judged, output: str) -> list[str]:
    """What a message should name: the output, or the inputs that have changed or gone."""
    today, stored = judged.today, judged.stored
    if cause not in (Staleness.INPUT, Staleness.GONE):
        return [output]
    before = set(stored.inputs if stored else ())
    differing = {source.shown for source in before.symmetric_difference(today.inputs)}
    if stored is today and cause is Staleness.GONE:
        differing = {source.shown for source in today.inputs}
    return sorted(differing) or [today.id]
