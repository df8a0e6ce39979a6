"""A consumer that only waits for a long call wakes seldom, and is late for nothing."""

from itertools import pairwise

import pytest

from shardfleet.consumer.machine import events
from shardfleet.consumer.machine.attempt import Attempt
from shardfleet.consumer.machine.presence import beat, next_tick
from shardfleet.spec.shard_spec import ShardSpec
from tests.consumer.world import World


def at_rest(world):
    while choices := world.choices():
        choices[0]()
    return world


def in_a_long_call(shards=3, **keys):
    world = World(shards, lambda *_: "hang", **keys)
    return at_rest(world.play(until=lambda: world.starts))


def wakings(world, seconds):
    times, end = [], world.now + seconds
    world.play(until=lambda: times.append(world.now) or world.now > end)
    return [later - earlier for earlier, later in pairwise(times) if later - earlier > 0.01]


@pytest.mark.parametrize(("stale_after", "heartbeat"), [(30, 1), (3, 0.5)])
def test_it_wakes_once_to_a_heartbeat(stale_after, heartbeat):
    gaps = wakings(in_a_long_call(stale_after=stale_after), 30)
    assert gaps[1:] == pytest.approx([heartbeat] * len(gaps[1:]), abs=0.01) and len(gaps) >= 29


@pytest.mark.parametrize("key", ["shard_timeout", "stall_timeout"])
def test_a_short_timeout_is_watched_closely(key):
    assert max(wakings(in_a_long_call(**{key: 2}), 1.5)) < 0.21


def test_a_free_slot_or_a_stop_keeps_the_short_tick():
    roomy, stopping = in_a_long_call(1, concurrency=2), in_a_long_call()
    stopping.post(events.Stop(8))
    for world in (roomy, stopping):
        assert next_tick(world.state, world.now) - world.now == pytest.approx(0.1)


def test_a_lost_race_ends_the_call_as_soon_as_a_heartbeat_tells_of_it():
    world = in_a_long_call()
    world.finish_elsewhere("s000")
    world.tick(1.1)
    assert at_rest(world).deliveries[0].settled


def test_an_offer_that_a_long_call_has_overtaken_is_left_to_others():
    world = in_a_long_call(1)
    world.post(events.Found(Attempt(ShardSpec("offered", (), {}), b"", None, "", "spare")))
    world.tick(1)
    assert beat(at_rest(world).state).passed_over == ["offered"]
