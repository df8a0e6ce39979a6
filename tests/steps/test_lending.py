"""Which card serves which run."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardfleet.consumer.lending import Demand, Doing, Loan, lend
from tests.steps.simulation import Simulation, Work


def three(load_seconds=1, rows=4):
    return [Work(name, rows * each, load_seconds) for name, each in (("a", 0.1), ("b", 0.4), ("c", 0.2))]


@pytest.mark.parametrize(("cards", "hosts"), [(3, 1), (4, 1), (7, 1), (1, 4), (2, 2)])
def test_cards_follow_the_work_and_the_steps_overlap(cards, hosts):
    played = Simulation(three(), 60, cards, hosts).play()
    assert played.seconds <= 1.15 * played.ideal
    assert played.works["c"].first_call < played.works["a"].last_call


@pytest.mark.parametrize("cards", [3, 4, 7])
def test_slow_loads_are_few(cards):
    played = Simulation(three(load_seconds=30, rows=36), 200, cards, tick=0.5).play()
    assert played.seconds <= 1.15 * played.ideal
    assert played.loads.total() <= 3 * cards


def test_three_models_on_one_card_are_each_loaded_once():
    assert Simulation(three(), 20, 1).play().loads == {"a": 1, "b": 1, "c": 1}


def test_fast_steps_do_not_hold_cards_that_a_slow_one_could_use():
    played = Simulation([Work("slow", 4), Work("b", 0.05), Work("c", 0.05)], 90, 3).play()
    assert played.seconds <= 1.15 * played.ideal
    assert played.loads.total() <= 12


def test_a_trickle_from_the_cores_does_not_make_a_card_swap_models_for_each_shard():
    works = [Work("cores", 3, on_the_cores=True), Work("b", 0.5, 2), Work("c", 0.5, 2)]
    played = Simulation(works, 60, 1).play()
    assert played.loads.total() <= 10
    assert played.seconds <= 1.2 * 60 * 3


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([0.05, 0.3, 2]), st.sampled_from([0.1, 1, 5]), st.sampled_from([0, 1, 1, 2])
        ),
        min_size=1,
        max_size=4,
    ),
    st.integers(1, 12),
    st.integers(2, 4),
    st.integers(1, 2),
)
def test_any_pipeline_ends_and_no_card_is_lent_twice(steps, shards, cards, hosts):
    works = [Work(str(n), each, load, size or 1, not size) for n, (each, load, size) in enumerate(steps)]
    played = Simulation(works, shards, cards, hosts, tick=0.25).play()
    assert all(work.done == shards for work in works)
    assert played.loads.total() <= 2 * len(works) * cards * hosts


def test_a_run_gets_only_cards_that_fit_it_and_no_more_than_it_may_have():
    demands = [Demand("large", ["1"], waiting=9), Demand("small", ["0", "1", "2"], waiting=9, most_seats=1)]
    assert lend(demands, []) == [Loan("large", ("1",)), Loan("small", ("0",))]


def test_a_model_that_may_not_be_needed_is_not_loaded_ahead():
    cards = ["0", "1"]
    demands = [Demand("a", cards, waiting=9), Demand("b", cards, to_come=9, needs_model=False)]
    assert [loan.run for loan in lend(demands, [])] == ["a", "a"]


def test_an_unfit_card_stays_out_and_its_run_gets_another():
    loans = [Loan("a", ("0",), Doing.UNFIT), Loan("b", ("1",), Doing.NOTHING)]
    demands = [Demand("a", ["0", "1"], waiting=1), Demand("b", ["0", "1"])]
    assert lend(demands, loans) == [loans[0], Loan("a", ("1",))]


def test_a_little_work_behind_a_source_that_is_stuck_gets_an_idle_card_in_the_end():
    timed = {"cards": ["0"], "to_come": 1, "shard_seconds": 0.01, "load_seconds": 1}
    demands = [Demand("little", waiting=2, **timed), Demand("starved", **timed)]
    served = [lend(demands, [Loan("starved", ("0",), Doing.NOTHING, idle)])[0].run for idle in (3, 10)]
    assert served == ["starved", "little"]
