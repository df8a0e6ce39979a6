"""`promtool test rules`, fed minute by minute with what the real exporter makes of each story."""

import json
from collections import defaultdict

import pytest

from monitoring.alerts import ALERTS
from shardfleet.spec.status import ShardTally
from shardfleet.views.metrics.exporter import Reading, exposition
from tests.support.prometheus import MONITORING, promtool
from tests.views.metrics.readings import GIB, card, consumer, fleet, pool_reading, run

FAULT_FROM, FAULT_UNTIL, END = 6, 26, 44  # minutes


def healthy(minute, **changes):
    return Reading(
        True, True, [run(**{"done": int(minute), "fleet": fleet(updated_at=60 * minute)} | changes)]
    )


def with_one(minute, **changes):
    return healthy(minute, consumers=[consumer(0, **changes), consumer(1)])


def idle_allocation(**changes):
    idle = {"state": "idle", "shard": None, "shard_seconds": None, "progress": None}
    return [consumer(number, **idle | changes) for number in (0, 1)]


def resting_allocation():
    return idle_allocation(gpus=[card(utilization=0)])


def ended(minute, state, failed=0):
    shards = ShardTally(total=1000, done=1000 - failed, failed=failed)
    return healthy(0, state=state, shards=shards, consumers=[], fleet=fleet(spend_dollars=95))


def long_shards(minute, **changes):
    consumers = [consumer(0, shard_seconds=60 * minute, progress=changes.pop("progress", None))]
    return healthy(0, consumers=consumers, **changes)


# Alert -> what the monitor reads at each minute of the fault. None is a failed scrape.
FAULTS = {
    "ConsumerStale": lambda m: with_one(m, state="stale", heartbeat_age=61, shard_seconds=None),
    "RestartLoop": lambda m: healthy(m, restarts=m - FAULT_FROM),
    "NoConsumers": lambda m: healthy(m, done=FAULT_FROM, consumers=[]),
    "RunStarves": lambda m: pool_reading("in_line" if m % 5 else "handover", *healthy(m).runs),
    "RunStalled": lambda m: healthy(m, done=FAULT_FROM, consumers=idle_allocation(state="waiting")),
    "SlowShard": lambda m: with_one(m, shard_seconds=301 + m),
    "ShardsFailed": lambda m: healthy(m, shards=ShardTally(total=1000, done=m, queued=999 - m, failed=1)),
    "ConsumerQuarantined": lambda m: with_one(m, state="quarantined"),
    "GpuHot": lambda m: with_one(m, gpus=[card(temperature=86)]),
    "GpuLost": lambda m: with_one(m, gpus=[card(up=False)]),
    "GpuIdle": lambda m: with_one(m, gpus=[card(utilization=0)]),
    "DiskLow": lambda m: with_one(m, disk_free=GIB),
    "ServerDown": lambda m: Reading(False, True),
    "MonitorAbsent": lambda m: None,
    "SpendNearCap": lambda m: healthy(m, fleet=fleet(spend_dollars=81)),
}

SILENT = {
    "a healthy run": healthy,
    "a finished run": lambda m: healthy(m) if m < FAULT_FROM else ended(m, "complete"),
    "an empty fleet": lambda m: Reading(True, True),
    "a paused run": lambda m: healthy(0, state="paused", consumers=resting_allocation()),
    "a paused run with no consumers": lambda m: healthy(0, state="paused", consumers=[]),
    "machines that boot": lambda m: healthy(
        0, consumers=[], fleet=fleet(updated_at=60 * m, machines_booting=1)
    ),
    "a step that waits for a card": lambda m: healthy(0, consumers=[], lent={"a host": 0}),
    "a step that waits for the one before": lambda m: healthy(
        0, shards=ShardTally(total=9, held=9), consumers=resting_allocation()
    ),
    "a long first shard": lambda m: long_shards(m, median_shard_seconds=None),
    "shards of an hour": lambda m: long_shards(m, median_shard_seconds=3600),
    "idle cards at the tail": lambda m: healthy(
        0, shards=ShardTally(total=9, done=8, running=1), consumers=[*resting_allocation(), consumer(2)]
    ),
    "a few restarts among many": lambda m: healthy(
        m, restarts=m // 4, consumers=[consumer(n) for n in range(60)]
    ),
    "old heartbeats after a short outage": lambda m: (
        Reading(False, True) if m == 9 else with_one(m, heartbeat_age=70 if m == 9.5 else 1)
    ),
}

# Story -> the alerts that fire at its end.
OTHERS = {
    "a blocked run": (lambda m: ended(m, "blocked"), ["ShardsFailed"]),
    "a run that ended with failures": (lambda m: ended(m, "failed", failed=3), ["ShardsFailed"]),
    "a disk that is filling": (lambda m: with_one(m, disk_free=(END + 10 - m) * GIB), ["DiskLow"]),
    "a dead fleet controller": (
        lambda m: healthy(0, consumers=[], fleet=fleet(machines_booting=1)),
        ["NoConsumers"],
    ),
    "a run that every host of its pool refuses": (lambda m: pool_reading("refused"), ["NoConsumers"]),
    "a hung last shard": (long_shards, ["RunStalled", "SlowShard"]),
    "a slow shard that advances": (lambda m: long_shards(m, progress=m / 100), ["SlowShard"]),
}

NOW = 'group by (alertname) (ALERTS{alertstate="firing"})'
EVER = 'group by (alertname) (count_over_time(ALERTS{alertstate="firing"}[1d]))'


def input_series(readings, instances):
    columns = defaultdict(lambda: ["stale"] * len(readings))
    for step, reading in enumerate(readings):
        for line in exposition(reading, monitor_healthy=True).decode().splitlines() if reading else ():
            if not line.startswith("#") and "_bucket{" not in line:
                series, _, value = line.rpartition(" ")
                columns[series][step] = f"{float(value):f}"
    return [
        {"series": labelled(series, instance), "values": " ".join(values)}
        for series, values in columns.items()
        for instance in range(instances)
    ]


def labelled(series, instance):
    name, _, labels = series.partition("{")
    return f'{name}{{instance="monitor{instance}",{labels or "}"}'


@pytest.fixture
def check(tmp_path):
    def check(story, expectations, *, step=1, instances=1, alert_tests=()):
        minutes = [n * step for n in range(int(max(minute for minute, *_ in expectations) / step) + 1)]
        queries = [
            {
                "expr": query,
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names],
            }
            for minute, query, names in expectations
        ]
        interval = f"{round(60 * step)}s"
        test = {
            "interval": interval,
            "input_series": input_series([story(minute) for minute in minutes], instances),
            "promql_expr_test": queries,
            "alert_rule_test": alert_tests,
        }
        rules = [str(MONITORING / "prometheus/rules.yaml")]
        file = tmp_path / "test.yaml"
        file.write_text(json.dumps({"rule_files": rules, "evaluation_interval": interval, "tests": [test]}))
        assert "SUCCESS" in promtool("test", "rules", file)

    return check


@pytest.mark.parametrize("name", [alert.name for alert in ALERTS])
def test_each_alert_fires_alone_on_its_fault_and_clears(check, name):
    def story(minute):
        if FAULT_FROM <= minute <= FAULT_UNTIL:
            return FAULTS[name](minute)
        return healthy(minute, restarts=20 if name == "RestartLoop" and minute > FAULT_UNTIL else 0)

    check(
        story, [(FAULT_FROM - 1, EVER, []), (FAULT_UNTIL, NOW, [name]), (END, NOW, []), (END, EVER, [name])]
    )


@pytest.mark.parametrize("story", SILENT)
def test_no_alert_ever_fires_on(check, story):
    check(SILENT[story], [(20 if "many" in story else END, EVER, [])], step=0.5 if "outage" in story else 1)


@pytest.mark.parametrize("story", OTHERS)
def test_other_faults(check, story):
    check(OTHERS[story][0], [(END, NOW, OTHERS[story][1])])


def test_a_failed_run_is_reported_for_an_hour(check):
    check(lambda m: ended(m, "failed", failed=3), [(55, NOW, ["ShardsFailed"]), (65, NOW, [])])


def test_two_monitors_give_one_alert_with_its_link(check):
    alert = {
        "exp_labels": {
            "severity": "warning",
            "run": "speech",
            "run_id": "r1",
            "consumer": "c0",
            "host": "h0",
        },
        "exp_annotations": {
            "summary": "c0 has been on one shard of speech for over five times the median.",
            "runbook_url": "docs/guides/troubleshooting.md#one-shard-takes-far-longer-than-the-rest",
        },
    }
    expected = {"eval_time": "5m", "alertname": "SlowShard", "exp_alerts": [alert]}
    check(FAULTS["SlowShard"], [(5, EVER, ["SlowShard"])], instances=2, alert_tests=[expected])
