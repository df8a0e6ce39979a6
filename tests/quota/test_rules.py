"""The limits as people write them, and the window that adapts to a server."""

import pytest

from shardfleet import Run, ShardfleetError
from shardfleet.quota.window import Window
from shardfleet.spec.quota_keys import Rate, quota_from
from tests.llm.stand_in import BucketLimit, SlidingLimit
from tests.quota.simulation import AtOnce, play


@pytest.mark.parametrize(
    ("limit", "rates", "cap"),
    [
        ("600/min", [(600, 60)], None),
        ("200,000 per Minute", [(200_000, 60)], None),
        ("1.5M/day", [(1_500_000, 86400)], None),
        ("40 / 10s", [(40, 10)], None),
        (["40/s", 900, "50/sec"], [(40, 1)], 900),
        ("$2.50", [], 2.5),
    ],
)
def test_a_limit_is_a_rate_or_a_cap(limit, rates, cap):
    quota = quota_from({"x": limit})
    assert (list(quota.rates), quota.caps.get("x")) == ([Rate("x", *rate) for rate in rates], cap)


@pytest.mark.parametrize("limit", ["0/s", "5/fortnight", -1, True, "2,5", float("nan"), {}])
def test_any_other_is_refused(limit):
    with pytest.raises(ShardfleetError, match="write a rate"):
        Run(handler="h.py:f", input="in", output="out", quota={"calls": limit})


def test_a_row_handlers_limit_must_be_on_a_count():
    with pytest.raises(ShardfleetError, match="add that column to `count`"):
        Run(handler="h.py:f", each="row", input="in", output="out", quota={"credits": 5})


@pytest.mark.parametrize("processes", [1, 4])
@pytest.mark.parametrize(
    ("server", "latency", "seconds"),
    [
        (lambda: SlidingLimit(40, 1), 0.02, 20),
        (lambda: SlidingLimit(40, 1), 0.5, 30),
        (lambda: BucketLimit(40, 1), 0.05, 20),
        (lambda: BucketLimit(40, 1, burst=4), 0.05, 30),
        (lambda: SlidingLimit(600, 60), 2, 300),
        (lambda: BucketLimit(3000, 60, burst=50), 3, 200),
        (lambda: AtOnce(32, 0.5), 0.5, 60),
    ],
)
def test_the_calls_adapt_to_a_servers_limit(server, latency, seconds, processes):
    used, refused = play(server(), latency, seconds, processes)
    assert used >= 0.85 and refused <= 0.3, (used, refused)


def test_a_server_that_only_queues_is_not_given_ever_more():
    window = Window(256, starts_slowly=True, too_slow=10)
    now = 0
    for _ in range(12):
        calls = 0
        while calls < 256 and window.room(now + 10**4 * calls):
            window.began(now)
            calls += 1
        began, now = now, now + calls  # it does one a second
        for _ in range(calls):
            window.ended()
            window.succeeded(began, now)
        assert calls <= 32
        now += 10**7
