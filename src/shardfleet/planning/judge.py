"""Gathering the facts about one shard's output, and having `staleness.decide` judge them."""

from collections.abc import Container, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from shardfleet.planning.code_check import CodeCheck
from shardfleet.planning.finished import ABSENT, FinishedOutputs, MadeOutput
from shardfleet.planning.input_check import InputCheck, Listing
from shardfleet.planning.staleness import (
    Action,
    Answers,
    CodeState,
    Decision,
    Facts,
    InputState,
    OutputState,
    decide,
)
from shardfleet.spec.shard_spec import ShardSpec

if TYPE_CHECKING:
    from shardfleet.inputs.rows.sharder import RowSharder

_NO_OUTPUT = Facts(OutputState.ABSENT)


class Judged(NamedTuple):
    name: str  # of the output
    today: ShardSpec
    stored: ShardSpec | None
    listing: Listing
    made: MadeOutput
    facts: Facts
    decision: Decision
    is_held_back: bool = False  # it lies beyond a trial's rows


@dataclass
class Judge:
    answers: Answers
    finished: FinishedOutputs
    inputs: InputCheck
    code: CodeCheck
    listed_ids: Container[str]  # at the last publish
    known_orphans: Set[str]
    dead_urls: Set[str]
    going: Set[str]  # the outputs that go with a run that is replaced
    reuses_rows: bool
    is_following: bool = False  # it is an unfinished step, so a change to its source's parts is expected

    def discovered(self, name: str, today: ShardSpec, stored: ShardSpec | None) -> Judged:
        listing = self.inputs.listing_of(stored, today)
        made = self._output_of(name, today, listing)
        if made is ABSENT:
            facts = _NO_OUTPUT
        elif self.dead_urls and self.dead_urls >= {source.path for source in today.inputs}:
            facts = self._facts(today, made, InputState.GONE)
        else:
            facts = self._facts(today, made, self._input_state(stored, today, listing, made))
        return Judged(name, today, stored, listing, made, facts, decide(facts, self.answers))

    def _input_state(
        self, stored: ShardSpec | None, today: ShardSpec, listing: Listing, made: MadeOutput
    ) -> InputState:
        if today.is_awaited:
            return InputState.REMADE
        state = self.inputs.state_of(stored, today, listing, made)
        return InputState.REMADE if state is InputState.CHANGED and self.is_following else state

    def _output_of(self, name: str, shard: ShardSpec, listing: Listing) -> MadeOutput:
        if name in self.going:
            return ABSENT
        made = self.finished.of(name, shard.id, is_unchanged=listing is Listing.SAME)
        is_anothers = made.shard_id not in (None, shard.id) and made.shard_id in self.listed_ids
        return ABSENT if is_anothers else made

    def left_behind(self, name: str, shard: ShardSpec, *, is_file_there: bool) -> Judged:
        """A stored shard that today's inputs no longer give. It may be a piece of a file that is still there."""
        made = self.finished.of(name, shard.id)
        is_past_the_end = is_file_there and shard.id not in self.known_orphans
        facts = self._facts(shard, made, InputState.PAST_THE_END if is_past_the_end else InputState.GONE)
        return Judged(name, shard, shard, Listing.SAME, made, facts, decide(facts, self.answers))

    def replaced(self, name: str, shard: ShardSpec, *, is_gone: bool) -> Judged:
        """A shard of a recipe that cut the inputs in another way."""
        made = self.finished.of(name, shard.id)
        facts = Facts(made.state, InputState.GONE if is_gone else InputState.SAME, CodeState.OTHER_RECIPE)
        return Judged(name, shard, shard, Listing.SAME, made, facts, decide(facts, self.answers))

    def _facts(self, shard: ShardSpec, made: MadeOutput, inputs: InputState) -> Facts:
        version = self.code.state_of(made.versions)
        has_failed_rows = False
        if made.part and made.part["counts"].get("rows_failed"):
            # Without reuse the whole part is made again, which would replace results that the user has kept.
            has_failed_rows = version is CodeState.SAME or (self.reuses_rows and "rows" in made.part)
        return Facts(made.state, inputs, version, has_failed_rows, shard.id in self.known_orphans)


class TrialJudge:
    """Under --head, the shard in which the rows run out is cut short, and those after it are held back.

    For a step that takes whole shards there is no `sharder`, and each shard counts as one row.
    """

    def __init__(self, judge: Judge, sharder: "RowSharder | None", rows: int) -> None:
        self._judge = judge
        self._sharder = sharder
        self._rows_left = rows

    def discovered(self, name: str, today: ShardSpec, stored: ShardSpec | None) -> Judged:
        """Give it the shards in their order."""
        wanted = self._rows_left
        if not wanted:
            return self._in_part(name, today, stored, 0)._replace(is_held_back=True)
        rows = self._sharder.count(today, wanted + 1) if self._sharder else int(not today.is_awaited)
        self._rows_left = max(wanted - rows, 0)
        if rows <= wanted:
            return self._judge.discovered(name, today, stored)
        return self._in_part(name, today, stored, wanted)

    def _in_part(self, name: str, whole: ShardSpec, stored: ShardSpec | None, wanted: int) -> Judged:
        """An output that has those rows and more stays as it is, unless it is out of date."""
        today = whole.cut_short(wanted or None)
        if whole.is_awaited:
            return self._judge.discovered(name, whole, stored)
        if stored is None or (stored.head is not None and stored.head < wanted):
            return self._judge.discovered(name, today, stored)
        as_it_is = self._judge.discovered(name, whole.cut_short(stored.head), stored)
        if as_it_is.decision.action is Action.KEEP:
            return as_it_is
        inputs = self._judge.inputs
        inputs.row_hashes.pop(whole.id, None)  # they are of more rows than are to be made
        return as_it_is._replace(today=today, listing=inputs.listing_of(stored, today))
