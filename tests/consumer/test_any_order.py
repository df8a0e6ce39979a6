"""The state machine keeps its promises whatever the order of events. No server takes part."""

import hypothesis
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfleet.consumer.machine import events
from shardfleet.consumer.machine.attempt import COMMITTING, FETCHING, MOVES, SETTLING, Attempt
from shardfleet.consumer.machine.instructions import Fetch
from shardfleet.handler import wire
from shardfleet.spec.errors import StoreError
from shardfleet.spec.shard_spec import ShardSpec
from tests.consumer.world import World

SHARDS = 12
MISHAPS = {
    "kill": lambda world, _: world.kill_handler(),
    "sigterm": lambda world, _: world.engine and world.post(events.Signalled(world.engine.number)),
    "sidecar": lambda world, _: (
        world.engine and world.post(events.Heard(world.engine.number, [wire.SidecarDied("x")]))
    ),
    "growth": lambda world, _: world.engine and world.post(events.Heard(world.engine.number, [], 10**10)),
    "duplicate": lambda world, shard: world.queue.appendleft(shard),
    "lost race": lambda world, shard: shard in world.parked or world.finish_elsewhere(shard),
    "outage": lambda world, _: world.post(events.Obstacle("fetch", StoreError("away"), 10**6)),
    "recovery": lambda world, _: world.post(events.Obstacle("fetch", None)),
    "pause": lambda world, _: setattr(world, "run_state", "paused"),
    "resume": lambda world, _: setattr(world, "run_state", "running"),
    "long wait": lambda world, _: world.tick(3),
}

worlds = st.fixed_dictionaries(
    {
        "concurrency": st.sampled_from([1, 1, 2, 4]),
        "each": st.sampled_from(["shard", "shard", "row"]),
        "max_attempts": st.sampled_from([1, 2, 3]),
        "cancellable": st.booleans(),
        "seconds": st.sampled_from([0.0001, 1]),  # the short ones are batched
        "bad": st.dictionaries(
            st.integers(0, SHARDS - 1), st.sampled_from(["Error", "crash", "hang", "oom"]), max_size=4
        ),
    }
)


def world_of(bad, **keys):
    bad = {f"s{number:03}": result for number, result in bad.items()}
    world = World(
        SHARDS, lambda _, request: bad.get(request.id, "done"), shard_timeout=20, max_memory=10**9, **keys
    )
    return world, bad


def shuffle(world, random, moves, mishaps):
    for _ in range(moves):
        roll, choices = random.random(), world.choices()
        if roll < 0.06 and mishaps:
            MISHAPS[random.choice(mishaps)](world, random.choice(world.shards))
        elif roll < 0.15 or not choices:
            world.tick()
        else:
            random.choice(choices)()
        assert all(delivery.settled <= 1 for delivery in world.deliveries)


def assert_nothing_is_left(world, grace=0):
    world.post(events.Stop(grace))
    world.play(until=lambda: False)
    assert world.engine is None and (world.exit.error is None or "While loading" in world.exit.error.cause)
    assert {delivery.settled for delivery in world.deliveries} <= {1}
    assert not world.leases and not world.state.begun and not any(world.state.phases.values())
    waiting = {*world.queue, *(shard for _, shard in world.delayed)}
    assert waiting | world.finished | world.parked.keys() == set(world.shards)


@hypothesis.settings(max_examples=150)
@given(worlds, st.randoms(use_true_random=True), st.integers(0, 400), st.sampled_from([0, 1, 8]))
def test_a_stop_at_any_moment_settles_every_delivery_once_and_leaves_no_lease(keys, random, moves, grace):
    world, _ = world_of(**keys)
    shuffle(world, random, moves, list(MISHAPS))
    world.post(events.Stop(grace))
    shuffle(world, random, 20, ["kill", "sigterm", "duplicate"])
    assert_nothing_is_left(world, grace)


@pytest.mark.slow
@hypothesis.settings(max_examples=150)
@given(worlds, st.randoms(use_true_random=True))
def test_in_any_order_the_run_ends_and_only_bad_shards_are_charged(keys, random):
    world, bad = world_of(**keys)
    shuffle(
        world,
        random,
        300,
        [name for name in MISHAPS if name not in ("kill", "sigterm", "sidecar", "long wait")],
    )
    MISHAPS["recovery"](world, None), MISHAPS["resume"](world, None)
    world.play(seconds=2000)
    assert {shard for shard, count in world.charges.items() if count} <= bad.keys()
    assert max(world.charges.values()) <= keys["max_attempts"]
    assert_nothing_is_left(world)


def test_a_shard_that_makes_way_lets_the_next_start_beside_it():
    world = World(SHARDS, each="row").play()
    assert world.most_at_once > 1 and set(world.starts.values()) == {1} and world.loads == 1
    assert World(SHARDS).play().most_at_once == 1


def test_a_stop_does_not_wait_for_a_download():
    world = World(1)
    world.play(until=lambda: world.state.phases[FETCHING])
    world.lanes[Fetch].clear()  # it never ends
    world.post(events.Stop(600))
    world.play(seconds=1, until=lambda: world.queue)
    assert [delivery.settled for delivery in world.deliveries] == [1]


def test_a_run_that_ends_cuts_the_grace_period_short():
    world = World(1, lambda *_: "hang")
    world.play(until=lambda: world.starts)
    world.post(events.Stop(600))
    world.run_state = "cancelled"
    world.play(seconds=5)
    assert world.exit.error is None and not world.leases


def test_a_wait_runs_out_only_when_no_running_shard_can_get_further():
    world = World(1, lambda *_: "hang")
    world.play(until=lambda: world.starts)
    world.post(events.Obstacle("checkpoint", StoreError("The disk is away."), 5))
    world.tick(60)
    assert not world.state.stopping
    [call] = world.state.process.running
    world.post(events.Heard(world.engine.number, [wire.SaveCheckpoint(call, "state", {}, b"")]))
    world.play(seconds=5)
    assert world.exit.error.exit_status == 3 and "The disk is away." in world.exit.error.cause


def test_a_move_that_is_not_in_the_table_is_refused():
    state = World(0).state
    attempt = Attempt(ShardSpec("s", (), {}), b"", None, "")
    state.phases[attempt.phase][attempt] = None
    with pytest.raises(RuntimeError, match="'s' cannot go from WAITING to COMMITTING"):
        state.move(attempt, COMMITTING)
    state.move(attempt, SETTLING)
    with pytest.raises(RuntimeError, match="from SETTLING to SETTLING"):
        state.move(attempt, SETTLING)
    assert SETTLING not in MOVES
