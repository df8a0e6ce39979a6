"""A few fixed schedules. `make chaos` plays hundreds of random ones."""

import pytest

from tests.chaos.faults import FAULTS
from tests.chaos.play import play
from tests.chaos.schedule import Fault, Schedule, schedule_for

SCHEDULES = {
    "outages repeat no shard": Schedule(
        0,
        (Fault("amqp_cut", 0.1, 0.5), Fault("duplicates", 0.2), Fault("redis_flush", 0.4)),
        stale_after=6,
        monitor=False,
    ),
    "batches survive kills": Schedule(
        0,
        (Fault("consumer_kill", 0.1), Fault("handler_kill", 0.3, pick=1), Fault("malformed", 0.4)),
        shards=600,
        shard_seconds=0.003,
        raise_once=(200,),
        hosts=1,
    ),
    "a frozen consumer and a bad shard": Schedule(
        0,
        (Fault("consumer_freeze", 0.1, 4), Fault("output_vanish", 0.3, 1, pick=1)),
        shards=12,
        raise_always=(7,),
        concurrency=2,
        folders=True,
        stale_after=2,
    ),
    "both servers lost": Schedule(0, (Fault("total_loss", 0.4),), shards=10, hosts=1, monitor=False),
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.slow
def test_the_promises_hold(name, tmp_path, own_rabbit, own_redis):
    outcome = play(SCHEDULES[name], tmp_path, own_rabbit, own_redis)

    assert outcome.violations == [], f"logs: {tmp_path}"
    assert SCHEDULES[name].faults[0].kind in outcome.injected


def test_seeds_repeat_and_reach_every_fault():
    schedules = [schedule_for(seed) for seed in range(200)]

    assert schedules == [schedule_for(seed) for seed in range(200)]
    assert set().union(*(schedule.kinds for schedule in schedules)) == FAULTS.keys()


@pytest.mark.parametrize("name", ["outages repeat no shard", "batches survive kills"])
@pytest.mark.slow
def test_the_promises_hold_with_the_queue_in_redis(name, tmp_path, own_redis):
    outcome = play(SCHEDULES[name], tmp_path, own_redis, own_redis)

    assert outcome.violations == [], f"logs: {tmp_path}"
    assert SCHEDULES[name].faults[0].kind in outcome.injected
