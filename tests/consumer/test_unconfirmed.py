"""Blame needs evidence: broken processes, bad inputs and crowds, played against the state machine."""

import random

import pytest

from shardfleet.consumer.machine import events
from shardfleet.handler import wire
from tests.consumer.world import World

SHAPES = [
    {"max_attempts": 1},
    {"max_attempts": 3},
    {"retry_delay": 5},
    {"concurrency": 4},
    {"seconds": 0.0001},
]
CORRUPT = {
    "every fifth": range(0, 300, 5),
    "scattered": random.Random(1).sample(range(300), 60),
    "together": range(100, 160),
    "at the start": range(60),
    "at the end": range(240, 300),
}


def names(numbers):
    return {f"s{number:03}" for number in numbers}


def charged(world):
    return {shard for shard, count in world.charges.items() if count}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("life", [1, 7, 38])
def test_an_engine_that_dies_in_a_living_process_parks_nothing(shape, life):
    def behave(engine, request):
        engine.calls = getattr(engine, "calls", 0) + 1
        return "done" if engine.calls <= life else "EngineDeadError"

    world = World(40, behave, **shape).play()
    assert not world.parked and world.finished == set(world.shards)
    assert len(charged(world)) <= 2  # the last two have too few behind them to cast doubt on the process


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("poisons", [[0], [20], [39], [5, 6], [0, 10, 20, 30]], ids=str)
def test_only_the_input_that_kills_the_engine_is_parked_though_all_raise_the_same(shape, poisons):
    def behave(engine, request):
        engine.broken |= request.id in names(poisons)
        return "EngineDeadError" if engine.broken else "done"

    assert World(40, behave, **shape).play().parked.keys() == names(poisons)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("where", CORRUPT)
@pytest.mark.slow
def test_sixty_corrupt_inputs_among_300_hardly_reload_the_model(shape, where):
    corrupt = names(CORRUPT[where])
    world = World(
        300, lambda _, request: f"bad header in {request.id}" if request.id in corrupt else "done", **shape
    ).play()
    assert world.parked.keys() == charged(world) == corrupt
    assert world.loads <= (1 if where in ("every fifth", "scattered") else 5)


def test_a_bad_last_shard_gets_its_attempts_and_no_more():
    world = World(5, lambda _, request: "Error" if request.id == "s004" else "done").play()
    assert (world.starts["s004"], world.loads, list(world.parked)) == (3, 2, ["s004"])


def test_a_crash_in_a_used_process_is_tried_in_a_fresh_one_before_it_is_final():
    def leaks(engine, request):
        engine.calls = getattr(engine, "calls", 0) + 1
        return "crash" if engine.calls > 3 else "done"

    assert not World(10, leaks, max_attempts=1).play().parked


@pytest.mark.parametrize("result", ["crash", "oom"])
def test_a_process_that_fails_only_when_full_has_its_concurrency_lowered(result):
    world = World(60, lambda engine, _: result if len(engine.slots) >= 2 else "done", concurrency=8).play()
    assert not charged(world) and world.finished == set(world.shards)
    lowered = [text.split(":")[0] for text in world.said if "concurrency" in text]
    assert lowered == ["Lowered concurrency to 4", "Lowered concurrency to 2"]


def test_shards_that_crash_alone_too_leave_concurrency_as_it_is():
    bad = names(range(0, 80, 10))
    world = World(80, lambda _, request: "crash" if request.id in bad else "done", concurrency=4).play()
    assert charged(world) == bad and world.state.pace.concurrency == 4


def test_a_shard_that_kills_its_sidecar_every_time_is_charged_in_the_end():
    world = World(3, lambda _, request: "hang" if request.id == "s001" else "done", max_attempts=1)
    while not world.parked:
        starts = world.starts["s001"]
        world.play(until=lambda starts=starts: world.starts["s001"] > starts or world.parked)
        world.post(
            events.Heard(world.engine.number, [wire.SidecarDied("It died.")])
        ) if world.engine else None
    assert world.starts["s001"] == 6 and world.parked["s001"].cause == "sidecar"
