"""From a reading of the servers to Prometheus's text format. No I/O. What is unknown is left out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.utils import floatToGoString

from shardfleet.spec.fleet_report import FleetReport
from shardfleet.spec.gpu import Gpu
from shardfleet.spec.pool import PoolHostReport
from shardfleet.spec.status import DURATION_BUCKETS, ConsumerState, ConsumerStatus, RunStatus
from shardfleet.text.display import one_line
from shardfleet.views.metrics.catalog import CATALOG, PREFIX
from shardfleet.views.pipeline import with_steps_together
from shardfleet.views.pool import consumers_wanted

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_COUNT_NAMES = 64

Labels = dict[str, str]


@dataclass(frozen=True)
class Reading:
    redis_up: bool
    rabbitmq_up: bool
    runs: Sequence[RunStatus] = ()
    depths: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # by run id
    runs_unread: int | None = None
    pool_hosts: Sequence[PoolHostReport] = ()


class MetricSample(NamedTuple):
    metric: str
    value: float | None
    labels: Labels
    suffix: str = ""


def exposition(reading: Reading, *, monitor_healthy: bool) -> bytes:
    samples = [
        MetricSample("monitor_healthy", monitor_healthy, {}),
        MetricSample("dependency_up", reading.redis_up, {"dependency": "redis"}),
        MetricSample("dependency_up", reading.rabbitmq_up, {"dependency": "rabbitmq"}),
        MetricSample("runs_unread", reading.runs_unread, {}),
    ]
    for run in reading.runs:
        samples += _of_run(run, reading.depths.get(run.run_id or "", {}))
    for whole in with_steps_together(run for run in reversed(reading.runs) if run.step):
        samples += _of_steps(whole)
    samples += _of_pools(reading)
    samples += _of_cards(consumer for run in reading.runs for consumer in run.consumers)
    registry = CollectorRegistry()
    registry.register(_Families(samples))
    return generate_latest(registry)


def label_value(text: str) -> str:
    """Make text printable while keeping different texts different, since a duplicate series spoils a scrape."""
    return one_line(text.replace("\\", "\\\\"))


class _Families:
    def __init__(self, samples: Iterable[MetricSample]) -> None:
        self._samples = samples

    def collect(self) -> Iterable[Metric]:
        families = {
            name: Metric(PREFIX + name.removesuffix("_total"), definition.help, definition.kind)
            for name, definition in CATALOG.items()
        }
        for name, value, labels, suffix in self._samples:
            if value is not None:
                families[name].add_sample(PREFIX + name + suffix, labels, float(value))
        return [family for family in families.values() if family.samples]


def _each(
    metric: str, labels: Labels, label: str, values: Mapping[str, float | None]
) -> Iterator[MetricSample]:
    """Yield one metric's samples, with each key of `values` as the value of `label`."""
    return (MetricSample(metric, value, labels | {label: label_value(key)}) for key, value in values.items())


def _several(labels: Labels, **values: float | None) -> Iterator[MetricSample]:
    """Yield one sample of each metric that is named, all with the same labels."""
    return (MetricSample(metric, value, labels) for metric, value in values.items())


def _labels_of(run: RunStatus) -> Labels:
    return {"run": label_value(run.name), "run_id": run.run_id or ""}


def _of_steps(pipeline: RunStatus) -> Iterator[MetricSample]:
    for name, step in pipeline.steps.items():
        labels = _labels_of(step) | {"pipeline": label_value(pipeline.name), "step": name}
        yield MetricSample("step_info", 1, labels | {"reads": (step.step and step.step.reads) or ""})
        yield from _several(labels, step_bottleneck=name == pipeline.bottleneck, step_served=bool(step.lent))


def _of_pools(reading: Reading) -> Iterator[MetricSample]:
    runs: dict[str, list[RunStatus]] = {host.pool: [] for host in reading.pool_hosts}
    for run in reading.runs:
        if run.pool and not run.ended:
            runs.setdefault(run.pool.name, []).append(run)
            labels = _labels_of(run) | {"pool": label_value(run.pool.name)}
            yield from _each("pool_run_priority", labels, "owner", {run.pool.owner: run.pool.priority})
            yield from _each(
                "pool_run_waiting", labels, "reason", {run.pool.wait: 1} if run.pool.wait else {}
            )
    for pool, its_runs in runs.items():
        hosts = [host for host in reading.pool_hosts if host.pool == pool]
        yield from _several(
            {"pool": label_value(pool)},
            pool_hosts=len(hosts),
            pool_cards=sum(host.cards for host in hosts),
            pool_consumers=sum(host.consumers for host in hosts),
            # A sum that lacks some runs would have an autoscaler stop their consumers.
            pool_consumers_wanted=None if reading.runs_unread else sum(map(consumers_wanted, its_runs)),
        )


def _of_run(run: RunStatus, depths: Mapping[str, int]) -> Iterator[MetricSample]:
    labels = _labels_of(run)
    states: dict[str, int] = dict.fromkeys(ConsumerState, 0)
    states |= Counter(consumer.state for consumer in run.consumers)
    # A finished run's totals are summed afresh. A last digit that fell would look like a counter's reset.
    counts = {name: n if isinstance(n, int) else float(f"{n:.12g}") for name, n in run.counts.items()}
    yield from _each("run_state", labels, "state", {run.state: 1})
    yield from _each("shards", labels, "state", run.shards.model_dump(exclude={"total"}))
    yield from _each("consumers", labels, "state", states)
    yield from _each("counted_total", labels, "name", _first_names(counts))
    yield from _each("counted_per_second", labels, "name", _first_names(run.rates))
    yield from _each("phase_seconds_total", labels, "phase", run.phase_seconds)
    yield from _each("slot_seconds_total", labels, "activity", run.slot_seconds)
    yield from _each("bottleneck", labels, "activity", {run.bottleneck: 1} if run.bottleneck else {})
    yield from _each("retries_total", labels, "cause", run.retries)
    yield from _each("queue_messages", labels, "queue", depths)
    yield from _several(
        labels,
        shards_per_second=run.shards_per_second,
        busy_ratio=run.busy,
        eta_seconds=run.eta_seconds,
        median_shard_seconds=run.median_shard_seconds,
        consumer_restarts_total=run.restarts,
        dead_letters_total=run.dead_letters,
        backups_total=run.backups,
    )
    yield from _of_durations(run, labels)
    for consumer in run.consumers:
        yield from _of_consumer(consumer, labels)
    cards = Counter(gpu.uuid for consumer in _live(run.consumers) for gpu in consumer.gpus)
    yield from _each("gpu_consumers", labels, "gpu", cards)
    if run.fleet:
        yield from _of_fleet(run.fleet, labels)


def _first_names(amounts: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(amounts.items())[:MAX_COUNT_NAMES])


def _of_durations(run: RunStatus, labels: Labels) -> Iterator[MetricSample]:
    name = "shard_duration_seconds"
    for bound in (*DURATION_BUCKETS, inf):
        within = sum(shards for upper, shards in run.duration_buckets.items() if upper <= bound)
        yield MetricSample(name, within, labels | {"le": floatToGoString(bound)}, "_bucket")  # type: ignore[no-untyped-call]
    yield MetricSample(name, sum(run.duration_buckets.values()), labels, "_count")
    yield MetricSample(name, run.duration_sum, labels, "_sum")


def _of_consumer(consumer: ConsumerStatus, run_labels: Labels) -> Iterator[MetricSample]:
    labels = run_labels | {"consumer": label_value(consumer.id), "host": label_value(consumer.host)}
    yield from _each("consumer_state", labels, "state", {consumer.state: 1})
    yield from _several(
        labels,
        consumer_heartbeat_age_seconds=consumer.heartbeat_age,
        consumer_stale_after_seconds=consumer.stale_after,
        consumer_shard_seconds=consumer.shard_seconds,
        consumer_shard_progress_ratio=consumer.progress,
        consumer_disk_free_bytes=consumer.disk_free,
    )


def _live(consumers: Iterable[ConsumerStatus]) -> Iterator[ConsumerStatus]:
    return (consumer for consumer in consumers if consumer.state != ConsumerState.STALE)


def _of_cards(consumers: Iterable[ConsumerStatus]) -> Iterator[MetricSample]:
    """Yield one series for each card, however many consumers, containers and runs share it."""
    sightings: dict[str, list[tuple[ConsumerStatus, Gpu]]] = defaultdict(list)
    for consumer in _live(consumers):
        for gpu in consumer.gpus:
            sightings[gpu.uuid].append((consumer, gpu))
    for uuid, seen in sightings.items():
        _, gpu = min(seen, key=lambda pair: pair[0].heartbeat_age)
        # Containers name and number one card differently. A steady choice keeps its series unbroken.
        host, index = min((consumer.host, card.index) for consumer, card in seen)
        labels = {"gpu": label_value(uuid), "host": label_value(host)}
        identity = {"vendor": gpu.vendor, "model": gpu.name, "index": str(index), "driver": gpu.driver}
        yield MetricSample(
            "gpu_info", 1, labels | {key: label_value(text) for key, text in identity.items() if text}
        )
        yield from _several(
            labels,
            gpu_up=gpu.up,
            gpu_utilization_ratio=gpu.utilization,
            gpu_memory_used_bytes=gpu.memory_used,
            gpu_memory_total_bytes=gpu.memory_total,
            gpu_temperature_celsius=gpu.temperature,
            gpu_power_watts=gpu.power,
            gpu_power_limit_watts=gpu.power_limit,
            gpu_throttled=gpu.throttled,
            gpu_ecc_errors=gpu.ecc_errors,
        )


def _of_fleet(fleet: FleetReport, labels: Labels) -> Iterator[MetricSample]:
    machines = {
        "wanted": fleet.machines_wanted,
        "running": fleet.machines_running,
        "booting": fleet.machines_booting,
    }
    yield from _each("fleet_machines", labels, "state", machines)
    yield from _several(
        labels,
        fleet_report_timestamp_seconds=fleet.updated_at,
        spend_dollars=fleet.spend_dollars,
        spend_limit_dollars=fleet.max_spend_dollars,
        spend_forecast_dollars=fleet.forecast_dollars,
        spend_dollars_per_second=None if fleet.dollars_per_hour is None else fleet.dollars_per_hour / 3600,
    )
