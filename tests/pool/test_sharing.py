"""How runs share a pool's cards, and what is said of those that wait. No servers."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfleet import Run
from shardfleet.consumer.lending import Demand, Doing, Loan, lend
from shardfleet.consumer.machine import events
from shardfleet.handler import wire
from shardfleet.pool.tickets import flaw_in, signed
from shardfleet.servers.shared.secret import Secret
from shardfleet.spec.errors import UsageError
from shardfleet.spec.pool import Hindrance, Wait
from shardfleet.spec.status import ShardTally
from shardfleet.views.pool import consumers_wanted, explain_waits
from shardfleet.views.run_list import table_lines
from tests.consumer.world import World
from tests.views.metrics.readings import HOSTILE, TERMINAL_CONTROLS, consumer, pooled, ticket


def settle(hosts, runs):
    """Let the hosts take turns until none moves a card. `hosts` has their loans by their cards."""
    for _ in range(100):
        before = dict(hosts)
        for cards in hosts:
            elsewhere = Counter(loan.run for other in hosts if other != cards for loan in hosts[other])
            demands = [run._replace(cards=cards, seats_elsewhere=elsewhere[run.run]) for run in runs]
            hosts[cards] = [loan._replace(doing=Doing.WORK) for loan in lend(demands, hosts[cards])]
        if hosts == before:
            return
    raise AssertionError("the cards never stop moving")


def hosts_with(*counts):
    return {tuple(f"{host}.{card}" for card in range(count)): [] for host, count in enumerate(counts)}


def busy(name, priority=0, **changes):
    timed = {"waiting": 1000, "shard_seconds": 10, "load_seconds": 5, "group": name}
    return Demand(name, (), priority=priority, **timed | changes)


def shares(hosts):
    return Counter(loan.run for loans in hosts.values() for loan in loans for _ in loan.cards)


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=4), st.lists(st.integers(0, 2), min_size=1, max_size=6)
)
def test_as_runs_arrive_the_highest_priority_has_all_cards_in_even_shares(cards, priorities):
    hosts, runs = hosts_with(*cards), []
    for number, priority in enumerate(priorities):
        runs.append(busy(str(number), priority, seconds_here=1))
        before = {loan for loans in hosts.values() for loan in loans}
        settle(hosts, runs)
        top = [shares(hosts)[run.run] for run in runs if run.priority == max(priorities[: number + 1])]
        assert sum(top) == sum(cards) and max(top) - min(top) <= 1
        assert all(loan.run == str(number) for loans in hosts.values() for loan in set(loans) - before)


def test_a_pipeline_has_one_share_for_all_its_steps():
    hosts = hosts_with(2, 2, 2)
    steps = [busy(name, group="pipeline") for name in "abc"]
    settle(hosts, steps)
    settle(hosts, [*steps, busy("single")])
    assert shares(hosts)["single"] == 3


def test_a_run_takes_no_more_cards_than_it_has_shards_and_the_lowest_priority_gives():
    lent = {"0": "mid", "1": "low", "2": "mid"}
    hosts = {tuple(lent): [Loan(name, (card,), Doing.WORK) for card, name in lent.items()]}
    settle(
        hosts,
        [busy("mid", 1, waiting=0, running=2), busy("low"), busy("top", 5, waiting=1, shard_seconds=None)],
    )
    assert shares(hosts) == {"mid": 2, "top": 1}


def test_a_run_displaces_one_card_only_until_it_has_loaded():
    hosts = hosts_with(2, 2)
    settle(hosts, [busy("low")])
    settle(hosts, [busy("low"), busy("untried", 5, load_seconds=None, shard_seconds=None)])
    assert shares(hosts) == {"low": 3, "untried": 1}


def test_a_run_that_needs_two_cards_gets_them_only_within_its_share():
    for cards, expected in ((4, 2), (3, 0)):
        hosts = hosts_with(cards)
        settle(hosts, [busy("first")])
        settle(hosts, [busy("first"), busy("wide", cards_each=2)])
        assert shares(hosts)["wide"] == expected


def test_a_new_run_leaves_hosts_with_free_cards_the_first_move():
    loans = [Loan("low", ("0",), Doing.WORK)]
    demands = [run._replace(cards=["0"]) for run in (busy("low"), busy("top", 5, seconds_here=0.1))]
    assert lend(demands, loans) == loans


def test_when_a_run_ends_its_card_goes_to_the_first_in_line():
    hosts = hosts_with(1)
    runs = [busy("first"), busy("low", -1), busy("second"), busy("third")]
    settle(hosts, runs)
    settle(hosts, runs[1:])
    assert shares(hosts) == {"second": 1}


@pytest.mark.parametrize(("keys", "kept"), [({}, 0), ({"quota": {"calls": "9/s"}}, 2)])
def test_a_consumer_that_gives_way_drops_what_it_has_read_ahead_unless_calls_are_paid_for(keys, kept):
    world = World(3, lambda *_: "hang", each="row", **keys)
    world.play(until=lambda: len(world.starts) == 3)
    world.post(events.Stop(float("inf"), at_a_checkpoint=True))
    process = world.state.process
    assert len(process.running) == 3
    world.post(events.Heard(process.number, [wire.Done(next(iter(process.running)), 1, {})]))
    assert len(process.running) == kept


def test_each_wait_has_its_own_reason_and_the_line_goes_by_priority_and_then_by_age():
    able = {"lent": {"a/1/x": 0, "b/1/x": 0}}
    refusal = Hindrance(kind=Wait.REFUSED, text="No mount.")
    runs = {
        "late": pooled("late", published_at=2, **able),
        "early": pooled("early", published_at=1, hindrances={"b/1/x": refusal}, **able),
        "urgent": pooled("urgent", priority=5, published_at=3, **able),
        "refused": pooled("refused", hindrances={"a/1/x": refusal, "b/1/x": refusal}),
        "building": pooled("building", hindrances={"a/1/x": Hindrance(kind=Wait.PREPARING, text="building")}),
        "next": pooled("next", lent={"a/1/x": 1}),
        "alone": pooled("alone", pool="empty"),
        "paused": pooled("paused", state="paused", **able),
        "at work": pooled("at work", consumers=[consumer()], lent={"a/1/x": 1}),
    }
    explain_waits(runs.values(), {"gpus"})
    assert {name: run.pool.place or run.pool.wait for name, run in runs.items()} == {
        "urgent": 1, "early": 2, "late": 3, "refused": "refused", "building": "preparing", "next": "handover",
        "alone": "no_hosts", "paused": None, "at work": None,
    }  # fmt: skip
    assert runs["refused"].pool.why == "a and 1 other host cannot serve it: No mount."


@pytest.mark.parametrize(
    ("queued", "running", "seconds", "wanted"),
    [(50, 0, None, 50), (0, 2, 1, 2), (600, 0, 0.5, 5), (3, 2, 900, 5)],
)
def test_the_consumers_wanted_count_running_work_and_never_pass_the_shards(queued, running, seconds, wanted):
    consumers = [consumer(number) for number in range(running)]
    status = pooled(
        "job",
        shards=ShardTally(queued=queued, running=running),
        median_shard_seconds=seconds,
        consumers=consumers,
        lease_holders={one.id for one in consumers},
    )
    assert consumers_wanted(status) == wanted
    status.state = "paused"
    assert consumers_wanted(status) == running


def test_a_run_takes_one_line_whatever_its_name():
    lines = table_lines([pooled(HOSTILE, owner=HOSTILE, state="blocked", reason=HOSTILE)])
    assert len("\n".join(lines).splitlines()) == 2 and not set(lines[1]) & set(TERMINAL_CONTROLS)


def test_only_a_ticket_as_the_pools_key_signed_it_is_genuine():
    ours, theirs = Secret("the pool's own key"), Secret("another team's key")
    genuine = signed(ticket("job"), ours)
    assert flaw_in(genuine, "job", ours) is None
    assert "not signed" in flaw_in(ticket("job"), "job", ours)
    assert theirs.fingerprint in flaw_in(signed(ticket("job"), theirs), "job", ours)
    assert "altered" in flaw_in(genuine, "another-run", ours)
    for change in ({"priority": 9}, {"snapshot": "0"}, {"output": "/x"}, {"pool": "x"}, {"signature": "é"}):
        assert "altered" in flaw_in(genuine.model_copy(update=change), "job", ours)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"pool": "processes"}, "belongs in `rows`"),
        ({"pool": "a b}"}, "letters, digits"),
        ({"handler": None, "steps": {"a": {"handler": "h.py:f", "priority": 1}}}, "belongs to the whole run"),
    ],
)
def test_a_misplaced_key_is_named(keys, words):
    with pytest.raises(UsageError, match=words):
        Run(**{"handler": "h.py:f", "num_shards": 1, "output": "out"} | keys)
