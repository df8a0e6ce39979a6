"""What a publish would change. Planning calls no model, and writes nothing to the output.

Each shard is judged (`judge`), and its decision becomes tasks (`task_maker`), which `apply` carries out.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import islice
from pathlib import PurePosixPath

from typing_extensions import Self

from shardfleet.host.machine import host_name
from shardfleet.inputs.discovery import as_usage_errors, discover, sharder_for, sources_of
from shardfleet.inputs.listing import ListingWarnings, absent_error, dangling_error
from shardfleet.inputs.versions import MOST_SAMPLES, take_samples
from shardfleet.output.code_versions import CodeVersions
from shardfleet.output.parts import Part, parts_among
from shardfleet.output.receipts import ownership_of
from shardfleet.output.records import Records, RunRecord, shard_line
from shardfleet.output.row_records import RowRecords
from shardfleet.planning import recipe
from shardfleet.planning.choices import Choices, require_rows_for_head
from shardfleet.planning.code_check import CodeCheck
from shardfleet.planning.finished import FinishedOutputs
from shardfleet.planning.input_check import InputCheck
from shardfleet.planning.judge import Judge, TrialJudge
from shardfleet.planning.names import OutputNames
from shardfleet.planning.salvage import Salvage
from shardfleet.planning.shard_list import ShardList, StoredShards
from shardfleet.planning.stages import require_earlier_stages, require_whole_inputs, require_whole_source
from shardfleet.planning.staleness import (
    Action,
    Answers,
    Decision,
    Staleness,
)
from shardfleet.planning.task_maker import NOT_OURS, TaskMaker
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


class Plan:
    """`record` is the run's, unless it is to be `replaced`: by --overwrite, or for a recipe that cuts other shards.

    For a step that reads another, `source` is that one's plan. Without it, the source is taken as it is stored.
    """

    def __init__(
        self, run: Run, records: Records, choices: Choices = _NONE_MADE, source: "Plan | None" = None
    ) -> None:
        self.source = source
        self.run = run
        self.records = records
        self.choices = choices
        self.answers = _answers_for(run, choices)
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
        if self.source is None:
            require_whole_source(run, may_be_partial=choices.with_its_source or choices.takes_what_is_there)
        self.based_on = self._marks()
        stored = records.run()
        is_recut = stored is not None and recipe.cuts_other_shards(recipe.differences(stored.recipe, run))
        self.afresh = choices.overwrite or is_recut
        self.record = None if self.afresh else stored
        self.replaced = stored if self.afresh else None
        self.naming = self.record.naming if self.record else run.naming
        self.code = CodeCheck(run, records, stored)
        self.published = records.published_inputs()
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
        run, records = self.run, self.records
        self._commits = Commits()
        self._sources = sources_of(run, self._commits)
        survey = self.record.survey if self.record else None
        self.sharder = sharder_for(run, survey, self._commits, self._rows_read, self.choices.consumers)
        self.inputs = self._closing.enter_context(closing(InputCheck(run, records, self._sources)))
        parts = self.finished.parts()
        settled_maps = {part["id"]: part["reuse"] for part in parts if "reuse" in part}
        self.salvage = Salvage(
            run,
            records,
            self.code,
            self.inputs,
            self.answers,
            settled_maps,
            parts,
            is_wanted=not self.choices.overwrite,
        )
        # Rows go in their order, in which a large row group is decoded only once. So do the parts of a step.
        largest_first = not (run.by_rows or run.source_location)
        self.shards = self._closing.enter_context(closing(ShardList(largest_first=largest_first)))
        names = OutputNames(self.naming, self.shards.shards, from_manifest=run.manifest is not None)
        with closing(StoredShards(self._known())) as stored:
            judge = self._judge(stored)
            failure_keys = set() if self.afresh or self.choices.retry_failed else records.failure_keys()
            maker = TaskMaker(self.tasks, self.inputs, self.code, self.salvage, failure_keys)
            split_files = self._take_discovered(stored, names, judge, maker)
            self._take_left_behind(stored, names, judge, maker, split_files)
        if self.replaced and not self.choices.overwrite:
            self._take_replaced(self.replaced, judge, maker)
        self._check_surroundings(names)
        self.salvage.share_out_rows(self.tasks, self.shards.shards)

    def _judge(self, stored: StoredShards) -> Judge:
        return Judge(
            self.answers,
            self.finished,
            self.inputs,
            self.code,
            listed_ids=stored,
            known_orphans=set(self.published.orphans if self.published else ()),
            dead_urls=self.warnings.dead_urls,
            going=self._going,
            reuses_rows=self.run.rows.reuse,
            is_following=self.run.source_location is not None and self.records.summary() is None,
        )

    def _known(self) -> Iterator[ShardSpec]:
        return iter(()) if self.afresh else self.records.shards()

    def _rows_read(self, shard: ShardSpec) -> list[int] | None:
        part = self.finished.of(shard.output_name(self.naming), shard.id).part
        record = RowRecords(self.records).read(part.get("rows")) if part else None
        return record.input_rows if record else None

    # Each shard

    def _take_discovered(
        self, stored: StoredShards, names: OutputNames, judge: Judge, maker: TaskMaker
    ) -> set[str]:
        """Returns the files that `split` has cut."""
        run, head = self.run, self.choices.head
        judging = judge if head is None else TrialJudge(judge, self.sharder, head)
        split_files = set()
        parts = self.source.parts() if self.source else None
        for shard in discover(run, self._known, self.sharder, self.warnings, self._commits, parts):
            name = names.add(shard)
            if stored.was_taken(shard.id):
                raise UsageError(
                    f"Two shards have the id `{one_line(shard.id)}`.", "Give each row its own id."
                )
            if run.manifest:
                self._refuse_own_input(shard, name)
            if run.split:
                split_files.add(shard.inputs[0].path)
            line = shard_line(shard)
            judged = judging.discovered(name, shard, stored.take(shard, line))
            if self.sharder and self.record is None and judged.facts.output in NOT_OURS:
                raise _part_of_unknown_rows(run, name)
            if head is not None and not judged.is_held_back:
                self.tasks.released.add(shard.id)
            listed = maker.add_discovered(judged)
            self._list(listed, line if listed is shard else None)
        return split_files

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

    def _take_left_behind(
        self, stored: StoredShards, names: OutputNames, judge: Judge, maker: TaskMaker, split_files: set[str]
    ) -> None:
        for shard in stored.rest():
            is_file_there = any(source.path in split_files for source in shard.inputs)
            judged = judge.left_behind(shard.output_name(self.naming), shard, is_file_there=is_file_there)
            is_left_open = self.choices.leaves_orphans and Staleness.GONE in judged.decision.unanswered
            if is_left_open:
                judged = judged._replace(decision=Decision(Action.KEEP))
            maker.add_left_behind(judged, records_orphan=not is_left_open)
            if judged.decision.action is not Action.KEEP:
                continue
            try:
                names.add(shard)
            except UsageError as error:
                advice = "Or delete the outputs whose inputs are gone:\n  shardfleet redo RUN --orphans"
                self.obstacle = self.obstacle or UsageError(error.cause, f"{error.fix}\n{advice}")
            self._list(shard)

    @cached_property
    def _going(self) -> set[str]:
        """The outputs that go with a run that is replaced."""
        if not self.afresh:
            return set()
        owned = ownership_of(self.records, self.records.outputs())
        if self.choices.overwrite and Staleness.DAMAGED not in self.answers.remake:
            return owned.ours
        return owned.ours | owned.altered

    def _take_replaced(self, record: RunRecord, judge: Judge, maker: TaskMaker) -> None:
        """With other shards, no old output can stay in the list."""
        naming = record.naming
        paths = {hash(source.path) for shard in self.shards.shards() for source in shard.inputs}
        for shard in self.records.shards():
            name = shard.output_name(naming)
            if name not in self._going:
                continue
            is_there = not (shard.inputs and paths) or any(
                hash(source.path) in paths for source in shard.inputs
            )
            judged = judge.replaced(name, shard, is_gone=not is_there)
            maker.add_replaced(judged)
            if judged.decision.action is Action.KEEP:
                self.obstacle = self.obstacle or UsageError(
                    f"The inputs of {one_line(name)} are gone, and it cannot stay beside another recipe's shards.",
                    'Choose a new output, or set orphans = "delete".',
                )

    # Checks

    def _check_surroundings(self, names: OutputNames) -> None:
        self.case_twins = names.case_twins
        outputs = self.finished.names - self._going if self._going else self.finished.names
        try:
            self._require_listed_files(outputs)
            names.require_room(self.records.store, lambda: outputs, self._going)
            if self.tasks.added:
                names.refuse_other_runs(self.records.store.location, self.finished.nested)
        except UsageError as error:  # `redo --orphans` must still be able to plan
            self.obstacle = self.obstacle or error
        if not (self.choices.takes_what_is_there or self.run.source_location):
            require_whole_inputs(self.run, self.shards, self._sources.layout, self.warnings.other_runs)

    def _require_listed_files(self, outputs: set[str]) -> None:
        if not (self.warnings.dangling or self.warnings.absent):
            return
        # Dropping a file's content once it has been dealt with is what such links are for.
        finished = (shard for shard in self._known() if shard.output_name(self.naming) in outputs)
        used = {source.path for shard in finished for source in shard.inputs}
        if dangling := set(self.warnings.dangling) - used:
            raise dangling_error(sorted(dangling))
        used |= {str(folder) for path in used for folder in PurePosixPath(path).parents}
        if absent := [name for name in self.warnings.absent if name not in used]:
            raise absent_error(absent)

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
        self.answers = _answers_for(self.run, choices)
        self.tasks.unanswered = frozenset()

    def parts(self) -> list[Part]:
        """What the next step will find, once this plan has been applied."""
        remade = set(self.tasks.remade)
        going = {shard.output_name(self.naming) for shard in self.shards.shards() if shard.id in remade}
        committed = self.finished.names - self._going - going
        return parts_among(self.records, self.shards.shards(), self.naming, committed)

    def is_outdated(self) -> bool:
        """Another command has changed the run since, or has finished a shard whose work we would throw away."""
        if self._marks() != self.based_on:
            return True
        loses_work = self.tasks.awaited and (self.tasks.remade or self.tasks.outdated)
        if self.source and loses_work and self.records.summary() is None:
            return True  # the source may have got further since its own plan was made
        unwanted = {*self.tasks.dropped, *self.tasks.outdated}
        if not unwanted:
            return False
        names = {shard.output_name(self.naming) for shard in self.records.shards() if shard.id in unwanted}
        return not (names - self.finished.outdated).isdisjoint(self.records.outputs())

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


def _part_of_unknown_rows(run: Run, name: str) -> UsageError:
    """A number says nothing of the rows that a file was made from."""
    return UsageError(
        f"{one_line(run.output_location)} already holds {one_line(name)}, and no record of its rows.",
        "Choose a new output, or remove those files.",
    )


def _answers_for(run: Run, choices: Choices) -> Answers:
    """What becomes of an orphan is decided in the first step. The others follow it."""
    answers = choices.answers(run.orphans)
    return answers._replace(orphans="delete") if run.source_location else answers
