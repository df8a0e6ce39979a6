import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfleet.spec.timeline import (
    MOST_POINTS,
    Lane,
    LaneRecorder,
    coarsened,
    since_last_break,
    spans_of,
    throughput,
)


def lane_of(gaps, until=1e6):
    trace, now = LaneRecorder(), 0.0
    for done, gap in enumerate([0, *gaps]):
        now += gap
        points = trace.note(now, done, {"handler": now / 4, "fetch": now * 3 / 4}, (), is_last=True)
    return Lane(consumer=str(until), points=points, until=until)


@given(st.lists(st.floats(0.5, 30), min_size=1, max_size=400), st.integers(1, 60))
def test_a_lane_stays_small_and_loses_no_shard(gaps, bins):
    lane = lane_of(gaps)
    spans = list(spans_of(lane))
    assert len(lane.points) <= MOST_POINTS + 1
    assert all(span.shares[0] == pytest.approx(0.25, abs=0.03) for span in spans)
    assert {span.gpu_use for span in spans} == {span.memory for span in spans} == {None}
    rates = throughput(spans, lane.since, lane.until, bins)
    assert sum(rates) * lane.points[-1].at / bins == pytest.approx(len(gaps))


@pytest.mark.parametrize("count", [1, 3, 250])
def test_a_large_fleet_is_drawn_coarser_with_the_same_totals(count):
    lane = lane_of([1] * 90)
    lanes = coarsened([lane] * count, 1000)
    assert sum(len(one.points) - 2 for one in lanes) <= 1000
    assert (lanes[0] == lane) == (count < 250)
    assert (lanes[0].since, sum(span.done for span in spans_of(lanes[0]))) == (lane.since, 90)


def test_a_long_run_is_covered_evenly():
    lengths = [span.end - span.start for span in spans_of(lane_of([1] * 5000))]
    assert max(lengths) <= 2 * 5000 / MOST_POINTS


def test_only_the_work_since_a_long_break_is_drawn():
    yesterday, earlier, now = (lane_of([60], until) for until in (1e6 - 86400, 1e6 - 200, 1e6))
    assert since_last_break([yesterday, now, earlier]) == [now, earlier]
