"""Every metric that the monitor exports. docs/reference/metrics.md lists the same ones."""

from typing import Literal, NamedTuple

PREFIX = "shardfleet_"


class Definition(NamedTuple):
    kind: Literal["gauge", "counter", "histogram"]
    labels: tuple[str, ...]
    help: str


_RUN = ("run", "run_id")  # two runs may share a name, and never share an id
_CONSUMER = (*_RUN, "consumer", "host")
_STEP = (*_RUN, "pipeline", "step")
_GPU = ("gpu", "host")


def _gauge(help: str, *labels: str) -> Definition:
    return Definition("gauge", labels, help)


def _counter(help: str, *labels: str) -> Definition:
    return Definition("counter", labels, help)


CATALOG = {
    "monitor_healthy": _gauge("1 while the monitor is making its passes."),
    "dependency_up": _gauge("1 if the server answered this scrape.", "dependency"),
    "runs_unread": _gauge("Runs left out of this scrape, because they were unreadable or time ran out."),
    "run_state": _gauge("1, under the run's present state.", *_RUN, "state"),
    "shards": _gauge("Shards by state; they add up to the run's total.", *_RUN, "state"),
    "shards_per_second": _gauge("Recent pace of commits.", *_RUN),
    "eta_seconds": _gauge("Time left at the recent pace.", *_RUN),
    "shard_duration_seconds": Definition("histogram", _RUN, "Handler time of committed shards."),
    "median_shard_seconds": _gauge("Median handler time of recent shards.", *_RUN),
    "counted_total": _counter("The handler's counts, over committed shards.", *_RUN, "name"),
    "counted_per_second": _gauge("Live rate of the handler's counts, with running shards.", *_RUN, "name"),
    "phase_seconds_total": _counter(
        "Consumer time by phase; fetch and commit overlap the others.", *_RUN, "phase"
    ),
    "busy_ratio": _gauge("Share of recent time that the handler's slots were inside its call.", *_RUN),
    "bottleneck": _gauge(
        "1, under handler, or what it waits for: prepare, fetch, commit, queue or quota.", *_RUN, "activity"
    ),
    "step_info": _gauge("1, for a run that is a step of a pipeline.", *_STEP, "reads"),
    "step_bottleneck": _gauge("1 for the step that a pipeline takes longest over, else 0.", *_STEP),
    "step_served": _gauge("1 while some host would give the step a consumer in its turn.", *_STEP),
    "slot_seconds_total": _counter(
        "Time of each consumer's average slot, by those activities.", *_RUN, "activity"
    ),
    "retries_total": _counter("Tries that ended with no output and were to be repeated.", *_RUN, "cause"),
    "dead_letters_total": _counter("Shards given up on, and invalid messages.", *_RUN),
    "backups_total": _counter("Second copies started to race stragglers.", *_RUN),
    "queue_messages": _gauge("Messages that wait in RabbitMQ: work, delayed or dead.", *_RUN, "queue"),
    "consumers": _gauge("Consumers by state.", *_RUN, "state"),
    "consumer_restarts_total": _counter("Consumers replaced by a supervisor or by the monitor.", *_RUN),
    "consumer_state": _gauge("1, under the consumer's present state.", *_CONSUMER, "state"),
    "consumer_heartbeat_age_seconds": _gauge("Time since the last heartbeat.", *_CONSUMER),
    "consumer_stale_after_seconds": _gauge("The silence after which the consumer is stale.", *_CONSUMER),
    "consumer_shard_seconds": _gauge("Time spent so far on the present shard.", *_CONSUMER),
    "consumer_shard_progress_ratio": _gauge("Progress that the handler reports for it.", *_CONSUMER),
    "consumer_disk_free_bytes": _gauge("Free space where outputs are built.", *_CONSUMER),
    "gpu_info": _gauge("1, with what identifies the card.", *_GPU, "vendor", "model", "index", "driver"),
    "gpu_consumers": _gauge("The run's live consumers on the card.", *_RUN, "gpu"),
    "gpu_up": _gauge("0 once the card no longer answers.", *_GPU),
    "gpu_utilization_ratio": _gauge("Share of time that the card was busy.", *_GPU),
    "gpu_memory_used_bytes": _gauge("Memory in use, by anyone.", *_GPU),
    "gpu_memory_total_bytes": _gauge("The card's memory.", *_GPU),
    "gpu_temperature_celsius": _gauge("The card's temperature.", *_GPU),
    "gpu_power_watts": _gauge("Power drawn.", *_GPU),
    "gpu_power_limit_watts": _gauge("The card's power limit.", *_GPU),
    "gpu_throttled": _gauge("1 while the card is slowing itself down.", *_GPU),
    "gpu_ecc_errors": _gauge("Uncorrected memory errors that the card reports.", *_GPU),
    "pool_hosts": _gauge("Live hosts of the pool.", "pool"),
    "pool_cards": _gauge("Cards that those hosts lend.", "pool"),
    "pool_consumers": _gauge("Consumers that they have room for.", "pool"),
    "pool_consumers_wanted": _gauge("Consumers that the pool's runs could use, with those at work.", "pool"),
    "pool_run_priority": _gauge("The priority of an open run in a pool.", *_RUN, "pool", "owner"),
    "pool_run_waiting": _gauge(
        "1, under why it has no consumer: no_hosts, refused, preparing, in_line or handover.",
        *_RUN,
        "pool",
        "reason",
    ),
    "spend_dollars": _gauge("What the run's rented machines have cost.", *_RUN),
    "spend_limit_dollars": _gauge("The run's max_spend.", *_RUN),
    "spend_forecast_dollars": _gauge("Expected cost of the whole run.", *_RUN),
    "spend_dollars_per_second": _gauge("Price of the machines now rented.", *_RUN),
    "fleet_machines": _gauge("Machines wanted, running and booting.", *_RUN, "state"),
    "fleet_report_timestamp_seconds": _gauge("When the fleet's controller last reported.", *_RUN),
}
