"""The one source of the alert rules. `make monitoring` writes their Prometheus and Grafana forms."""

import re
from typing import NamedTuple

from shardfleet.spec.pool import Wait
from shardfleet.spec.status import ConsumerState, RunState

RUN = ("run", "run_id")
GPU = ("gpu", "host")


class Alert(NamedTuple):
    name: str
    heading: str  # in docs/guides/troubleshooting.md
    severity: str
    wait: str  # how long the condition must hold
    labels: tuple[str, ...]  # one alert for each combination
    summary: str
    condition: str

    @property
    def query(self) -> str:
        """1 or more while the alert holds, whatever the condition's own value, which suits Grafana's threshold."""
        return f"count by ({', '.join(self.labels)}) ({' '.join(self.condition.split())})"

    @property
    def anchor(self) -> str:
        return self.heading.lower().replace(" ", "-")

    @property
    def template(self) -> str:
        return re.sub(r"\{(\w+)\}", r"{{ $labels.\1 }}", self.summary)


RUNNING = f'shardfleet_run_state{{state="{RunState.RUNNING}"}}'
OPEN = f'shardfleet_run_state{{state=~"{RunState.RUNNING}|{RunState.PAUSED}|{RunState.PARTIAL}"}}'
STOPPED = f'shardfleet_run_state{{state=~"{RunState.FAILED}|{RunState.CANCELLED}|{RunState.BLOCKED}"}}'
HAS_WORK = f'(shardfleet_shards{{state="queued"}} > 0 and on (run_id) {RUNNING})'
NOTHING_TO_DO = 'sum by (run_id) (shardfleet_shards{state=~"queued|running"}) == 0'
ABLE_CONSUMERS = '(shardfleet_consumers{state!~"stale|quarantined|down"} > 0)'
AWAITS_ITS_TURN = f'shardfleet_pool_run_waiting{{reason=~"{Wait.PREPARING}|{Wait.IN_LINE}|{Wait.HANDOVER}"}}'
FIVE_MEDIANS = "on (instance, run_id) group_left () 5 * shardfleet_median_shard_seconds"

ALERTS = [
    Alert(
        "ConsumerStale", "A consumer is stale", "warning", "0s", (*RUN, "consumer", "host"),
        "{consumer} of {run} has been silent for twice its allowance, and has not been replaced.",
        # Just after an outage of Redis, every heartbeat is old.
        """
        shardfleet_consumer_heartbeat_age_seconds > 2 * shardfleet_consumer_stale_after_seconds
        unless on () min_over_time(shardfleet_dependency_up{dependency="redis"}[1m]) == 0
        """,
    ),
    Alert(
        "RestartLoop", "Consumers keep restarting", "warning", "1m", RUN,
        "Consumers of {run} keep being replaced.",
        f"""
        increase(shardfleet_consumer_restarts_total[15m]) >= on (instance, run_id)
        clamp_min(sum by (instance, run_id) (shardfleet_consumers) / 10, 3)
        and on (run_id) {OPEN}
        """,
    ),
    Alert(
        "NoConsumers", "There is work but no consumers", "critical", "5m", RUN,
        "{run} has queued shards and no consumer that can take them.",
        f"""
        {HAS_WORK} unless on (run_id) {ABLE_CONSUMERS}
        unless on (run_id) (shardfleet_step_served == 1 unless on (run_id) shardfleet_pool_run_waiting)
        unless on (run_id) {AWAITS_ITS_TURN}
        unless on (run_id) (
          shardfleet_fleet_machines{{state="booting"}} > 0
          and on (run_id) time() - shardfleet_fleet_report_timestamp_seconds < 300
        )
        """,
    ),
    Alert(
        "RunStarves", "A run starves in its pool", "warning", "15m", (*RUN, "pool"),
        "{run} has waited 15 minutes for a card of the pool {pool}.",
        AWAITS_ITS_TURN,
    ),
    Alert(
        "RunStalled", "The run has stalled", "critical", "10m", RUN,
        "{run} has consumers, yet nothing has been committed or has advanced for 15 minutes.",
        # A long shard is no stall while it reports progress or is within its expected time.
        f"""
        changes(shardfleet_shards{{state="done"}}[5m]) == 0
        and on (run_id) {RUNNING} and on (run_id) {ABLE_CONSUMERS}
        unless on (run_id) (shardfleet_step_info and on (run_id) {NOTHING_TO_DO})
        unless on (run_id) changes(shardfleet_consumer_shard_progress_ratio[5m]) > 0
        unless on (run_id) (shardfleet_consumer_shard_seconds < {FIVE_MEDIANS})
        unless on (run_id) (
          shardfleet_consumer_shard_seconds < 7200 unless on (run_id) shardfleet_median_shard_seconds
        )
        """,
    ),
    Alert(
        "SlowShard", "One shard takes far longer than the rest", "warning", "1m", (*RUN, "consumer", "host"),
        "{consumer} has been on one shard of {run} for over five times the median.",
        f"(shardfleet_consumer_shard_seconds > 120) > {FIVE_MEDIANS}",
    ),
    Alert(
        "ShardsFailed", "Shards have failed", "critical", "0s", RUN,
        "{run} has failed shards, or is blocked. `shardfleet status` shows why.",
        # A run that has ended is reported for an hour, not for the week that the ledger keeps it.
        f"""
        (shardfleet_shards{{state="failed"}} > 0 or shardfleet_run_state{{state="{RunState.BLOCKED}"}})
        unless on (run_id) ({STOPPED} and on (run_id) last_over_time({STOPPED}[30m] offset 1h))
        """,
    ),
    Alert(
        "ConsumerQuarantined", "A consumer is quarantined", "warning", "0s", (*RUN, "consumer", "host"),
        "{consumer} failed shards of {run} that others completed, and takes no more.",
        f'shardfleet_consumer_state{{state="{ConsumerState.QUARANTINED}"}}',
    ),
    Alert(
        "GpuHot", "A GPU is hot", "warning", "5m", GPU,
        "{gpu} on {host} is above 85 C.",
        "shardfleet_gpu_temperature_celsius > 85",
    ),
    Alert(
        "GpuLost", "A GPU is lost", "critical", "30s", GPU,
        "{gpu} on {host} no longer answers.",
        "shardfleet_gpu_up == 0",
    ),
    Alert(
        "GpuIdle", "A GPU is idle", "warning", "10m", GPU,
        "{gpu} on {host} is under 5% busy while shards wait.",
        f"""
        shardfleet_gpu_utilization_ratio < 0.05
        and on (gpu) (shardfleet_gpu_consumers and on (run_id) {HAS_WORK})
        """,
    ),
    Alert(
        "DiskLow", "The disk is nearly full", "warning", "5m", (*RUN, "host"),
        "The disk on {host} that {run} writes to has under 2 GiB free, or will fill in half an hour.",
        """
        shardfleet_consumer_disk_free_bytes < 2 * 1024^3 or (
          shardfleet_consumer_disk_free_bytes
          and predict_linear(shardfleet_consumer_disk_free_bytes[15m], 1800) < 0
        )
        """,
    ),
    Alert(
        "ServerDown", "A server is down", "critical", "1m", ("dependency",),
        "The monitor cannot reach {dependency}.",
        "shardfleet_dependency_up == 0",
    ),
    Alert(
        "MonitorAbsent", "The monitor is absent", "critical", "2m", (),
        "No working monitor is being scraped, so no other alert can fire.",
        "absent(shardfleet_monitor_healthy == 1)",
    ),
    Alert(
        "SpendNearCap", "Spend is near the cap", "warning", "0s", RUN,
        "{run} has spent over 80% of its max_spend.",
        f"shardfleet_spend_dollars > 0.8 * shardfleet_spend_limit_dollars and on (run_id) {OPEN}",
    ),
]  # fmt: skip
