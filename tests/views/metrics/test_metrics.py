"""From readings to metrics."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfleet.spec.gpu import Gpu
from shardfleet.views.metrics.catalog import CATALOG, PREFIX
from shardfleet.views.metrics.exporter import MAX_COUNT_NAMES, Reading, exposition
from tests.support.prometheus import Scrape, promtool
from tests.views.metrics.readings import (
    GIB,
    HOSTILE,
    TERMINAL_CONTROLS,
    card,
    consumer,
    fleet,
    pool_reading,
    pooled,
    run,
)


def scrape(*runs):
    reading = Reading(True, True, runs, {"r1": {"work": 5, "delayed": 0, "dead": 0}}, runs_unread=0)
    return scrape_of(reading)


def scrape_of(reading):
    return Scrape(exposition(reading, monitor_healthy=True).decode())


def test_a_full_reading_exports_the_whole_catalog_with_its_labels():
    exported = {
        family.name + ("_total" if family.type == "counter" else ""): set(family.samples[-1].labels)
        for family in [*scrape(run()).families, *scrape_of(pool_reading("in_line")).families]
    }
    assert exported == {PREFIX + name: set(definition.labels) for name, definition in CATALOG.items()}


@pytest.mark.parametrize("text", ["rows", HOSTILE])
def test_promtool_finds_nothing_to_say(text):
    consumers = [consumer(id=text, host=text, state="busy", gpus=[card(text, name=text, driver=text)])]
    status = run(name=text, counts={text: 1}, rates={text: 1}, retries={text: 1}, consumers=consumers)
    assert promtool("check", "metrics", text=scrape(status).text) == ""


@given(st.sets(st.text(st.sampled_from(HOSTILE + "\ud800\0x1b") | st.characters(), max_size=6), max_size=8))
def test_any_count_names_stay_apart_and_printable(names):
    names |= {"\n", "\\n", "\x1b", "\\x1b"}
    status = run(name=HOSTILE).model_copy(update={"counts": dict.fromkeys(names, 1)})
    metrics = scrape(status)
    assert len(metrics.find("counted_total")) == len(names)
    assert not set(TERMINAL_CONTROLS) & set(metrics.text)


def test_runs_that_share_a_name_stay_apart():
    metrics = scrape(run(done=1), run(done=2, run_id="r2"))
    done = metrics.find("shards", run="speech", state="done")
    assert {sample.labels["run_id"]: sample.value for sample in done} == {"r1": 1, "r2": 2}


def test_a_shared_card_has_one_series_with_the_freshest_reading():
    first = consumer(0, gpus=[card(temperature=50)], heartbeat_age=4)
    second = consumer(1, gpus=[card(temperature=60, index=3)], heartbeat_age=1)
    metrics = scrape(run(consumers=[second, first]), run(run_id="r2", consumers=[first]))
    assert metrics.value("gpu_temperature_celsius", gpu="GPU-0", host="h0") == 60
    assert metrics.value("gpu_memory_total_bytes") == 24 * GIB
    assert [sample.value for sample in metrics.find("gpu_consumers")] == [2, 1]


def test_what_is_unknown_is_absent():
    bare = consumer(gpus=[Gpu(uuid="GPU-0", index=0, vendor="amd")], disk_free=None)
    free = fleet(spend_dollars=None, max_spend_dollars=None, dollars_per_hour=None, forecast_dollars=None)
    names = {
        s.name.removeprefix(PREFIX)
        for s in scrape(run(consumers=[bare], eta_seconds=None, fleet=free)).samples
    }
    assert {name for name in names if "gpu" in name} == {"gpu_info", "gpu_up", "gpu_consumers"}
    assert not [name for name in names if name.startswith(("spend", "eta", "consumer_disk"))]


@pytest.mark.parametrize("only", [consumer(gpus=[]), consumer(state="stale")], ids=["no card", "stale"])
def test_no_gpu_metric_without_a_live_reading(only):
    assert "shardfleet_gpu" not in scrape(run(consumers=[only])).text


def test_durations_are_cumulative_and_prices_are_per_second():
    metrics = scrape(run(duration_buckets={0.5: 2, 60: 3, float("inf"): 1}))
    buckets = {s.labels["le"]: s.value for s in metrics.find("shard_duration_seconds_bucket")}
    assert [buckets[bound] for bound in ("0.1", "0.5", "60.0", "43200.0", "+Inf")] == [0, 2, 5, 5, 6]
    assert metrics.value("spend_dollars_per_second") == 0.9 / 3600


def test_a_total_summed_in_another_order_does_not_fall():
    assert scrape(run(counts={"x": 0.1 + 0.2})).counters() == scrape(run(counts={"x": 0.3})).counters()


def test_count_names_are_bounded():
    many = {f"n{number}": 1 for number in range(500)}
    metrics = scrape(run(counts=many, rates=many))
    assert len(metrics.find("counted_total")) == len(metrics.find("counted_per_second")) == MAX_COUNT_NAMES


def test_a_pools_gauge_is_a_sum_over_all_its_runs_or_is_absent():
    reading = pool_reading("in_line", pooled("second"), pooled("ended", state="complete"))
    wanted = 'shardfleet_pool_consumers_wanted{pool="gpus"}'
    assert f"{wanted} 18.0" in scrape_of(reading).text
    assert f"{wanted} 0.0" in scrape_of(replace(reading, runs=[])).text
    assert wanted not in scrape_of(replace(reading, runs_unread=1)).text
