"""How many rows go into a shard."""

import math

import pytest

from shardfleet import Run
from shardfleet.inputs.rows.survey import per_shard_for


@pytest.mark.parametrize(
    ("rows", "for_one", "for_several"),
    [(5, 2, 2), (1000, 12, 63), (5000, 40, 250), (3_000_000, 64, 256), (100_000_000, 256, 256)],
)
def test_only_a_lone_consumer_gets_fewer_shards(rows, for_one, for_several):
    run = Run(handler="h.py:f", each="row", input="in", output="out")
    shards = [math.ceil(rows / per_shard_for(run, rows, consumers)) for consumers in (1, 8, None)]
    assert shards == [for_one, for_several, for_several]
