"""The one function that says whether an output is out of date, over all of its inputs."""

from itertools import product

import pytest

from shardfleet.planning.choices import Choices
from shardfleet.planning.staleness import Action, CodeState, Facts, InputState, OutputState, Staleness, decide

FLAGS = [{}, {"keep_changed": True}, {"redo_changed": True}]
EVERY_CASE = [
    (Facts(*facts), Choices(**flags, retry_failed=retry).answers(orphans))
    for facts in product(OutputState, InputState, CodeState, (False, True), (False, True))
    for flags, retry, orphans in product(FLAGS, (False, True), (None, "keep", "delete"))
]


def outcome(orphans=None, flags=(), output=OutputState.INTACT, **facts):
    decision = decide(Facts(output, **facts), Choices(**dict.fromkeys(flags, True)).answers(orphans))
    return "ask" if decision.unanswered else decision.action.name.lower()


@pytest.mark.parametrize(
    ("facts", "plain", "with_keep", "with_redo"),
    [
        ({}, "keep", "keep", "keep"),
        ({"output": OutputState.ABSENT}, "make", "make", "make"),
        ({"inputs": InputState.CHANGED}, "ask", "keep", "remake"),
        ({"inputs": InputState.KEPT}, "keep", "keep", "remake"),
        ({"inputs": InputState.LONGER}, "remake", "remake", "remake"),
        ({"inputs": InputState.GONE}, "ask", "ask", "ask"),
        ({"inputs": InputState.GONE, "is_known_orphan": True}, "keep", "keep", "keep"),
        (
            {"inputs": InputState.GONE, "orphans": "keep", "version": CodeState.OTHER_CODE},
            "keep",
            "keep",
            "keep",
        ),
        ({"inputs": InputState.GONE, "orphans": "delete"}, "remove", "remove", "remove"),
        ({"inputs": InputState.FEWER}, "ask", "keep", "remake"),
        ({"inputs": InputState.FEWER, "orphans": "delete"}, "remake", "remake", "remake"),
        ({"inputs": InputState.PAST_THE_END}, "ask", "keep", "remove"),
        ({"version": CodeState.OTHER_CODE}, "ask", "keep", "remake"),
        ({"version": CodeState.OTHER_RECIPE}, "ask", "ask", "remake"),
        ({"output": OutputState.DAMAGED}, "ask", "keep", "remake"),
        ({"output": OutputState.FOREIGN}, "ask", "keep", "ask"),
        ({"has_failed_rows": True}, "keep", "keep", "keep"),
    ],
)
def test_each_cause_and_each_answer(facts, plain, with_keep, with_redo):
    found = [outcome(flags=flags, **facts) for flags in ((), ["keep_changed"], ["redo_changed"])]
    assert found == [plain, with_keep, with_redo]


def test_a_stale_output_stays_only_by_choice():
    for facts, answers in EVERY_CASE:
        decision = decide(facts, answers)
        if decision.action is not Action.KEEP or decision.unanswered:
            continue
        if facts.inputs in (InputState.GONE, InputState.FEWER):
            assert answers.orphans == "keep" or facts.is_known_orphan or answers.keep, (facts, answers)
        if facts.inputs not in (InputState.GONE, InputState.PAST_THE_END):
            assert facts.version is not CodeState.OTHER_RECIPE and facts.inputs is not InputState.LONGER
            is_changed = facts.version is CodeState.OTHER_CODE or facts.inputs is InputState.CHANGED
            assert answers.keep or not is_changed, (facts, answers)


def test_a_finished_result_goes_only_by_choice():
    # A part that is remade in the step before was agreed to there.
    needs_no_yes = {Staleness.TRIAL, Staleness.FAILED_ROWS, Staleness.SOURCE}
    for facts, answers in EVERY_CASE:
        decision = decide(facts, answers)
        if (
            decision.action in (Action.KEEP, Action.MAKE)
            or decision.unanswered
            or facts.output is OutputState.ABSENT
        ):
            continue
        assert answers.remake or answers.orphans == "delete" or decision.causes & needs_no_yes, (
            facts,
            answers,
        )
        assert facts.inputs is not InputState.GONE or answers.orphans == "delete", (facts, answers)
