"""Whether a shard's output is what today's command would make, and what to do if not. No I/O.

`decide` is the only place that says so. Each cause has one rule.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from typing import Literal, NamedTuple


class OutputState(Enum):
    ABSENT = auto()
    INTACT = auto()
    DAMAGED = auto()  # it is not what its receipt says
    FOREIGN = auto()  # shardfleet did not make it
    ADOPTED = auto()  # foreign, and the user has let it stand


class InputState(Enum):
    """Today's, by content, against those that the output was made from."""

    SAME = auto()
    LONGER = auto()  # a trial took only the first rows
    CHANGED = auto()
    REMADE = auto()  # by the step before, which has been agreed to
    KEPT = auto()  # changed, and the user has kept the output
    FEWER = auto()  # some of the shard's files are gone, and the others are the same
    GONE = auto()
    PAST_THE_END = auto()  # it is a piece of a file that has become shorter


class CodeState(Enum):
    """Today's code and recipe, against those that made the output. A later one outweighs an earlier one."""

    SAME = 0
    KEPT = 1  # other code, and the user has kept the output
    OTHER_CODE = 2
    OTHER_RECIPE = 3


class Facts(NamedTuple):
    output: OutputState
    inputs: InputState = InputState.SAME
    version: CodeState = CodeState.SAME
    has_failed_rows: bool = False
    is_known_orphan: bool = False  # the user has kept it, though inputs are gone


class Staleness(Enum):
    FOREIGN = auto()
    DAMAGED = auto()
    GONE = auto()
    RECIPE = auto()
    CODE = auto()
    INPUT = auto()
    SOURCE = auto()
    TRIAL = auto()
    FAILED_ROWS = auto()


CHANGES = frozenset(
    {Staleness.DAMAGED, Staleness.RECIPE, Staleness.CODE, Staleness.INPUT}
)  # what --redo-changed says yes to
KEEPABLE = frozenset(
    {Staleness.FOREIGN, Staleness.DAMAGED, Staleness.CODE, Staleness.INPUT}
)  # what --keep-changed keeps


class Answers(NamedTuple):
    """What the user has said."""

    remake: frozenset[Staleness] = frozenset()
    keep: frozenset[Staleness] = frozenset()
    take_back: frozenset[Staleness] = frozenset()  # of what was kept earlier
    orphans: Literal["keep", "delete"] | None = None
    retry_failed: bool = False


class Action(Enum):
    KEEP = auto()
    MAKE = auto()
    REMAKE = auto()
    REMOVE = auto()


class Decision(NamedTuple):
    action: Action  # as it will be after a yes to all that is unanswered
    causes: frozenset[Staleness] = frozenset()
    unanswered: frozenset[Staleness] = frozenset()


def _is_foreign(facts: Facts, answers: Answers) -> bool:
    return facts.output is OutputState.FOREIGN


def _is_damaged(facts: Facts, answers: Answers) -> bool:
    return facts.output is OutputState.DAMAGED


def _has_lost_inputs(facts: Facts, answers: Answers) -> bool:
    return facts.inputs in (InputState.GONE, InputState.FEWER)


def _has_other_recipe(facts: Facts, answers: Answers) -> bool:
    return facts.version is CodeState.OTHER_RECIPE


def _has_other_code(facts: Facts, answers: Answers) -> bool:
    if facts.version is CodeState.KEPT:
        return Staleness.CODE in answers.take_back
    return facts.version is CodeState.OTHER_CODE


def _has_other_inputs(facts: Facts, answers: Answers) -> bool:
    if facts.inputs is InputState.KEPT:
        return Staleness.INPUT in answers.take_back
    return facts.inputs in (InputState.CHANGED, InputState.PAST_THE_END)


def _follows_its_source(facts: Facts, answers: Answers) -> bool:
    return facts.inputs is InputState.REMADE


def _is_a_trial(facts: Facts, answers: Answers) -> bool:
    return facts.inputs is InputState.LONGER


def _has_rows_to_retry(facts: Facts, answers: Answers) -> bool:
    """Only with the same inputs, or a retry would replace results that the user has kept."""
    return answers.retry_failed and facts.has_failed_rows and facts.inputs is InputState.SAME


_RULES: dict[Staleness, Callable[[Facts, Answers], bool]] = {
    Staleness.FOREIGN: _is_foreign,
    Staleness.DAMAGED: _is_damaged,
    Staleness.GONE: _has_lost_inputs,
    Staleness.RECIPE: _has_other_recipe,
    Staleness.CODE: _has_other_code,
    Staleness.INPUT: _has_other_inputs,
    Staleness.SOURCE: _follows_its_source,
    Staleness.TRIAL: _is_a_trial,
    Staleness.FAILED_ROWS: _has_rows_to_retry,
}


@lru_cache(maxsize=1024)  # a million shards have only a few kinds of facts
def decide(facts: Facts, answers: Answers) -> Decision:
    is_unwanted = facts.inputs in (InputState.GONE, InputState.PAST_THE_END)
    if facts.output is OutputState.ABSENT:
        return Decision(Action.REMOVE if is_unwanted else Action.MAKE)
    causes = frozenset(cause for cause, applies in _RULES.items() if applies(facts, answers))
    if is_unwanted:  # it cannot be made again, so nothing else matters
        causes &= {Staleness.GONE, Staleness.INPUT}
    replies = {cause: _reply(cause, facts, answers) for cause in causes}
    unanswered = frozenset(cause for cause, reply in replies.items() if reply is None)
    # A yes replaces every output that is in question, apart from a file that is not ours.
    is_replaced = "replace" in replies.values() or bool(unanswered - {Staleness.FOREIGN})
    if not is_replaced:
        return Decision(Action.KEEP, causes, unanswered)
    return Decision(Action.REMOVE if is_unwanted else Action.REMAKE, causes, unanswered)


def _reply(cause: Staleness, facts: Facts, answers: Answers) -> Literal["replace", "keep"] | None:
    if cause in (Staleness.TRIAL, Staleness.FAILED_ROWS):  # no finished result is lost
        return "replace"
    if cause is Staleness.SOURCE:  # the question was asked of the step before
        return "replace"
    if cause is Staleness.GONE:
        if answers.orphans is not None:
            return "replace" if answers.orphans == "delete" else "keep"
        if facts.is_known_orphan:
            return "keep"
        if facts.inputs is InputState.GONE:
            return None
        cause = Staleness.INPUT  # a group that has lost a file has changed, too
    if cause in answers.remake:
        return "replace"
    return "keep" if cause in answers.keep else None
