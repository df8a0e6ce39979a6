"""The pure rules."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfleet import Run
from shardfleet.consumer.machine import blame, pacing
from shardfleet.consumer.machine.pacing import Rates
from shardfleet.host.machine import has_outgrown, thread_variables
from shardfleet.monitor import staleness
from shardfleet.queue import message
from shardfleet.queue.ledger.evidence import Peer, ProgressTally, Scene
from shardfleet.queue.ledger.run_ledger import Order, Silent
from shardfleet.queue.queues import Queues
from shardfleet.spec.checks import failed_check
from shardfleet.spec.failure import Charge, History
from shardfleet.spec.shard_spec import ShardSpec, Source, name_problem
from shardfleet.spec.status import ConsumerStatus
from shardfleet.text.display import one_line
from shardfleet.text.passwords import without_passwords
from shardfleet.text.units import parse_duration, parse_size

RUN = Run(handler="h.py:f", num_shards=1, output="out")


def scene(now=1000.0, suspects=(), peers=(), refunds=None):
    return Scene(now, "here", suspects, peers, refunds or {})


def test_the_delay_doubles_until_the_shard_is_parked():
    history, delays = History(), []
    for _ in range(3):
        history, _, charged, delay = blame.rule(RUN, "exception", history, scene())
        assert charged
        delays.append(delay)
    assert delays == [5, 10, None]


@pytest.mark.parametrize(("cause", "patience"), [("oom", RUN.oom_patience), ("storage", RUN.outage_patience)])
def test_excuses_run_out(cause, patience):
    first = blame.rule(RUN, cause, History(), scene(), card_shared=True)
    assert not first.charged
    assert not blame.rule(RUN, cause, first.history, scene(now=999 + patience), card_shared=True).charged
    assert blame.rule(RUN, cause, first.history, scene(now=1001 + patience), card_shared=True).charged


def test_a_refund_covers_only_the_quarantined_seat_and_only_the_past():
    history = History(charges=[Charge(seat="bad", at=1), Charge(seat="good", at=2), Charge(seat="bad", at=9)])
    assert blame.admit(RUN, "s", history, 0, scene(refunds={"bad": 5})).attempt == 3


def test_a_seat_leaves_its_own_failures_to_others_while_there_are_any():
    once = History(charges=[Charge(seat="here", at=1)], not_before=990)
    assert blame.admit(RUN, "s", once, 0, scene(suspects=["s"], peers=[Peer("there", 0)])).action == "defer"
    assert blame.admit(RUN, "s", once, 0, scene(2000, ["s"], [Peer("there", 0)])).action == "start"
    history = History(charges=[Charge(seat="here", at=1)] * 2)
    assert (
        blame.admit(RUN, "s", history, 0, scene(suspects=["s"], peers=[Peer("there", 0)])).action == "defer"
    )
    assert blame.admit(RUN, "s", history, 0, scene(suspects=["s"])).action == "start"
    assert blame.admit(RUN, "s", history, 0, scene(peers=[Peer("there", 0)])).action == "start"


def test_a_recipe_is_not_blamed_while_a_peer_has_yet_to_fail():
    new = ProgressTally(done=0, left=4350, retried=0, charged=10)
    assert blame.recipe_looks_broken(new, 0, [Peer("there", 1)])
    assert not blame.recipe_looks_broken(new, 0, [Peer("there", 0)])
    assert not blame.recipe_looks_broken(new, 0, [Peer("there", 9, done=1)])
    assert not blame.recipe_looks_broken(new._replace(charged=9), 9, [])


def test_earlier_outputs_vouch_for_a_recipe_only_if_the_rest_may_be_the_bad_inputs():
    assert blame.recipe_looks_broken(ProgressTally(done=1, left=20, retried=0, charged=10), 0, [])
    assert blame.recipe_looks_broken(ProgressTally(done=900_000, left=5000, retried=0, charged=10), 0, [])
    assert not blame.recipe_looks_broken(ProgressTally(done=240, left=60, retried=0, charged=60), 0, [])
    assert not blame.recipe_looks_broken(
        ProgressTally(done=900_000, left=5000, retried=5000, charged=10), 0, []
    )


def test_backups_spare_large_shards_and_those_about_to_finish():
    samples = [(10.0, 100)] * 5
    assert pacing.worth_a_backup(31, None, pacing.expected_seconds(samples, 100))
    assert not pacing.worth_a_backup(31, None, pacing.expected_seconds(samples, 1000))
    assert not pacing.worth_a_backup(31, 0.9, pacing.expected_seconds(samples, 100))
    assert not pacing.worth_a_backup(999, None, pacing.expected_seconds(samples[:4], 100))
    assert [pacing.batch_size(seconds) for seconds in (None, 60, 0.02, 0.0)] == [1, 1, 1, pacing.MAX_BATCH]


def test_look_ahead_grows_at_once_and_shrinks_only_when_far_off():
    assert [pacing.next_batch_size(16, seconds) for seconds in (0.0001, 0.01, 60)] == [128, 16, 1]
    assert pacing.next_batch_size(2, 60) == 1


def silent(order=None, restarts=(), overdue=1.0):
    return Silent(ConsumerStatus(id="c", host="h", pid=1, state="busy"), overdue, order, list(restarts))


@pytest.mark.parametrize(
    ("consumer", "step"),
    [
        (silent(), "supervisor"),
        (silent(Order("supervisor", 9999)), None),
        (silent(Order("supervisor", 9990)), "provider"),
        (silent(Order("provider", 9000)), None),
        (silent(restarts=[9900, 9950]), "wait"),
        (silent(Order("wait", 9990), restarts=[9800, 9900]), "supervisor"),
        (silent(restarts=[9000] * 5), "given_up"),
        (silent(restarts=[1000] * 5), "supervisor"),
        (silent(overdue=601), "forget"),
    ],
)
def test_restarts_escalate_back_off_and_have_a_budget(consumer, step):
    assert staleness.next_step(consumer, 10_000, has_provider=True) == step


def test_a_large_fleet_that_goes_silent_together_is_given_time():
    assert staleness.fleet_went_silent([silent()] * 200, 250)
    assert not staleness.fleet_went_silent([silent()] * 20, 250)
    assert not staleness.fleet_went_silent([silent()] * 2, 2)
    assert not staleness.fleet_went_silent([silent(overdue=200)] * 200, 250)


def test_checks():
    checks = {"a / b": (45, 55)}
    assert failed_check(checks, {"a": 100, "b": 2}) is None
    assert "0 / 0" in failed_check(checks, {"a": 0, "b": 0})
    assert "`b` was never counted" in failed_check(checks, {"a": 1})


def test_rates_leave_out_the_wait_before_the_first_shard():
    rates = Rates()
    assert rates.update(0, {}, busy=False) == rates.update(500, {}, busy=False) == {}
    assert rates.update(510, {"tokens": 100}, busy=True) == {"tokens": 10}


def test_host_shares():
    assert set(thread_variables(64, 8, {}).values()) == {"8"}
    assert thread_variables(64, 8, {"MKL_NUM_THREADS": "2"}) == {}
    assert has_outgrown(90, 10, None, 100) and not has_outgrown(90, 85, None, 100)


def test_units():
    assert [parse_duration(text) for text in (90, "90s", "1.5m", "1h30m")] == [90, 90, 90, 5400]
    assert [parse_size(text) for text in (5, "2 kB", "1GiB")] == [5, 2000, 2**30]
    for bad in (-1, True, "", "1 2", "nan", "5 parsecs"):
        with pytest.raises(ValueError):
            parse_duration(bad)


def test_a_delay_never_overshoots_by_more_than_the_shortest_queue():
    queues = Queues("r")
    assert [queues.after(seconds) for seconds in (0, 0.1, 10)] == [
        queues.work,
        queues.delayed[0.25],
        queues.delayed[5],
    ]


@given(st.text(alphabet="ab./_\0", max_size=8))
def test_an_accepted_name_stays_inside_the_output(name):
    if name_problem(name) is None:
        assert os.path.normpath(f"/out/{name}") == f"/out/{name}"


@given(st.binary(max_size=60), st.integers(0, 59))
def test_a_damaged_message_is_a_job_or_invalid_and_nothing_else(noise, position):
    job = ShardSpec("é/a.txt", (Source("é/a.txt", 5, "1"),), {"speaker": "007"}, 2)
    body = message.encode("run", job)
    assert message.decode("run", body) == job
    try:
        assert (
            name_problem(message.decode("run", body[:position] + noise + body[position + len(noise) :]).id)
            is None
        )
    except message.InvalidMessageError as error:
        assert str(error).startswith(("malformed", "foreign", "newer"))


@given(st.text())
def test_one_line_leaves_no_control_character(text):
    assert not any(ord(character) < 32 and character != "\t" for character in one_line(text))


def test_passwords_are_hidden_in_every_node_of_a_url():
    assert (
        without_passwords("amqp://u:a@h1/,amqp://u:b@h2/ redis://:c@h")
        == "amqp://u:***@h1/,amqp://u:***@h2/ redis://:***@h"
    )
