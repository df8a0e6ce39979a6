"""A real run, a real monitor and a real Prometheus. The GPU and the fleet's report are synthetic."""

import signal
import time

import pytest

from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.views.metrics.exporter import label_value
from tests.support.cards import Cards
from tests.support.prometheus import Prometheus, Scrape, get, prometheus_scraping, promtool
from tests.support.waiting import wait_for
from tests.views.metrics import queries
from tests.views.metrics.readings import HOSTILE, TERMINAL_CONTROLS, fleet

pytestmark = pytest.mark.slow

# One retry, four commits, and then two shards that wait at the gate.
HANDLER = f"""
    if shard.id == "s000.txt" and shard.attempt == 1:
        raise ValueError("once")
    shard.count(**{{{HOSTILE!r}: 0.1}})
    while shard.id >= "s004.txt" and not (HERE / "gate-go").exists():
        shard.progress(1, 2)
        time.sleep(0.05)
"""


def begin(project, **keys):
    project.setup(6, HANDLER, name=HOSTILE, **keys)
    project.publish()
    return project.consume()


def scrape_when(monitor, condition, what):
    return wait_for(lambda: metrics if condition(metrics := Scrape.of(monitor.url)) else None, what)


def test_prometheus_runs_every_query_and_sees_a_stale_consumer(
    project_on, quiet_urls, start_monitor, tmp_path
):
    project, cards = project_on(quiet_urls), Cards(tmp_path, count=1)
    project.env = cards.env
    monitor = start_monitor(project)
    with prometheus_scraping(monitor.url.removeprefix("http://"), tmp_path / "prometheus") as prometheus:
        begin(project, consumers=2, stale_after=3)
        project.wait_status(
            lambda status: status.shards.done and status.shards.running == 2, "two at the gate"
        )
        with Ledger(quiet_urls) as ledger:
            RunLedger(ledger, project.run_id).report_fleet(fleet(updated_at=time.time()))

        panels = [queries.filled_in(query, project.run_id) for query in queries.panel_queries()]
        for query in [*panels, queries.filled_in(queries.variable_query(), "")]:
            if "shardfleet_step_" in query or "shardfleet_pool_" in query:  # the run has neither
                assert prometheus.query(query) == []
            else:
                wait_for(lambda query=query: prometheus.query(query), f"data for {query}", 30)
        for query in queries.alert_queries():
            prometheus.query(query)
        assert_rules_are_healthy(prometheus)
        [gpu] = prometheus.query("shardfleet_gpu_power_watts")
        assert (gpu["metric"]["gpu"], gpu["value"][1]) == (cards.uuids[0], "50")
        assert prometheus.query("shardfleet_gpu_consumers == 2")
        assert prometheus.query("shardfleet_run_state")[0]["metric"]["run"] == label_value(HOSTILE)

        cards.lose(0)
        wait_for(lambda: prometheus.query("shardfleet_gpu_up == 0"), "the card to be lost")
        assert not prometheus.query("shardfleet_gpu_power_watts")

        # With the supervisor frozen too, nobody can carry out the monitor's restart order.
        frozen = [process for process in project.processes() if process.pid != monitor.pid]
        for process in frozen:
            process.send_signal(signal.SIGSTOP)
        alert = wait_for(lambda: stale_alerts(prometheus), "the stale-consumer alert")[0]
        assert alert["labels"]["consumer"] in alert["annotations"]["summary"]
        assert alert["annotations"]["runbook_url"].endswith("#a-consumer-is-stale")
        for process in frozen:
            process.send_signal(signal.SIGCONT)
        wait_for(lambda: not stale_alerts(prometheus), "the alert to clear")


def stale_alerts(prometheus: Prometheus):
    return [alert for alert in prometheus.firing() if alert["labels"]["alertname"] == "ConsumerStale"]


def assert_rules_are_healthy(prometheus: Prometheus):
    [group] = prometheus.api("rules")["groups"]
    assert {rule["name"]: rule["health"] for rule in group["rules"]} == {
        rule["alert"]: "ok" for rule in queries.prometheus_rules()
    }


def test_counters_survive_the_monitor_and_hostile_names_break_nothing(project_on, quiet_urls, start_monitor):
    project = project_on(quiet_urls)
    consume, first = begin(project, requires={"gpus": 0}), start_monitor(project)
    before = scrape_when(
        first,
        lambda metrics: (
            metrics.value("shards", state="running") == 1
            and (metrics.value("shards", state="done") or 0) >= 3
        ),
        "a shard at the gate",
    )
    assert get(f"{first.url}/healthz").text == "ok\n"
    status = project.cli("status", "run.toml")
    first.kill()
    first.wait()

    second = start_monitor(project, port=first.url.rpartition(":")[2])
    after = Scrape.of(second.url)
    project.open_gate()
    consume.finish()
    last = scrape_when(second, lambda metrics: metrics.value("run_state", state="complete"), "the end")

    for earlier, later in ((before, after), (after, last)):
        now = later.counters()
        assert all(now[series] >= value for series, value in earlier.counters().items())
    assert before.value("counted_total", name="rows") >= 3
    assert last.value("counted_total", name="rows") == last.value("shard_duration_seconds_count") == 6
    assert last.value("counted_total", name=label_value(HOSTILE)) == 0.6
    assert last.value("retries_total", cause="exception") == 1
    assert {s.labels["phase"] for s in last.find("phase_seconds_total")} >= {"handle", "commit", "idle"}
    assert "shardfleet_gpu" not in before.text and "shardfleet_spend" not in before.text
    scrape_when(second, lambda metrics: not metrics.find("consumer_state"), "the consumer's series to go")

    ended = project.cli("status", "run.toml")
    for text in (
        before.text,
        last.text,
        status.stdout,
        ended.stdout,
        ended.stderr,
        consume.text,
        second.text,
    ):
        assert not set(TERMINAL_CONTROLS) & set(text)
        assert "\nup 1" not in text, "a name passed for a line of its own"
    assert (
        promtool("check", "metrics", text=before.text) == promtool("check", "metrics", text=last.text) == ""
    )
