"""From the ledger's raw answer to a RunStatus."""

import json
import statistics
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from shardfleet.spec.busy import verdict
from shardfleet.spec.failure import Failure
from shardfleet.spec.fleet_report import FleetReport
from shardfleet.spec.pool import Hindrance, PoolStanding, Ticket
from shardfleet.spec.receipt import add_counts
from shardfleet.spec.status import (
    ENDED,
    ConsumerState,
    ConsumerStatus,
    MachineTally,
    RunEvent,
    RunState,
    RunStatus,
    ShardTally,
)
from shardfleet.spec.steps import StepPlace


def samples_from(rows: Iterable[str]) -> list[tuple[float, int]]:
    return [(float(seconds), int(size)) for seconds, size in map(str.split, rows)]


def ticket_from(text: str) -> Ticket | None:
    """One that cannot be read must not stop a pool."""
    try:
        return Ticket.model_validate_json(text)
    except ValidationError:
        return None


def status_from(run_id: str, raw: dict[str, Any]) -> RunStatus | None:
    meta = raw["meta"]
    now = raw["now"]
    if "state" not in meta or "name" not in meta:
        return None
    ended = meta["state"] in ENDED
    stale = set(raw["stale"])
    consumers = [
        _consumer_status(record, (now - int(raw["beat_times"][name])) / 1000, name in stale)
        for name, record in sorted(raw["consumers"].items())
    ]
    live = [consumer for consumer in consumers if consumer.id not in stale]
    shards = _tally(raw, {consumer.id for consumer in live})
    rates: dict[str, float] = {}
    recent: dict[str, float] = {}
    if not ended:
        for consumer in live:
            add_counts(rates, consumer.rates)
            add_counts(recent, consumer.slot_shares)
    pace = _pace(raw, live) if meta["state"] == RunState.RUNNING and live else None
    left = shards.queued + shards.running - _under_way(live)
    eta_seconds: float | None = None
    if meta["state"] == RunState.COMPLETE:
        eta_seconds = 0
    elif pace:
        eta_seconds = max(left, 0) / pace
    samples = samples_from(raw["samples"])
    stats = {name: float(value) for name, value in raw["stats"].items()}
    slot_seconds = _with_prefix("phase:slot:", stats)
    phases = {name: seconds for name, seconds in _with_prefix("phase:", stats).items() if ":" not in name}
    busy, bottleneck = verdict(recent or slot_seconds)
    lent = {host: json.loads(row) for host, row in raw["lent"].items()}
    lent_at = int(meta.get("state_at", now)) if ended else now
    is_abandoned = "left" in meta and meta["state"] == RunState.RUNNING and not live
    status = RunStatus(
        run_id=run_id,
        name=meta["name"],
        output=meta.get("output", ""),
        state=RunState.INCOMPLETE if is_abandoned else meta["state"],
        reason=meta.get("reason"),
        shards=shards,
        counts={name: _amount(float(value)) for name, value in sorted(raw["counts"].items())},
        rates=rates,
        shards_per_second=pace,
        eta_seconds=eta_seconds,
        median_shard_seconds=statistics.median(seconds for seconds, _ in samples) if samples else None,
        busy=busy,
        bottleneck=bottleneck,
        slot_seconds=slot_seconds,
        consumers=live if ended else consumers,
        failures=sorted(map(Failure.model_validate_json, raw["failures"]), key=lambda failure: failure.shard),
        events=[RunEvent.model_validate_json(event) for event in raw["events"]],
        machines={name: MachineTally.model_validate_json(row) for name, row in raw["machines"].items()},
        fleet=FleetReport.model_validate_json(meta["fleet"]) if "fleet" in meta else None,
        retries={cause: int(count) for cause, count in _with_prefix("retries:", stats).items()},
        restarts=int(stats.get("restarts", 0)),
        dead_letters=int(stats.get("dead_letters", 0)),
        backups=int(stats.get("backups", 0)),
        backup_seconds=phases.pop("backup", 0),
        phase_seconds=phases,
        duration_buckets={
            float(bound): int(count) for bound, count in _with_prefix("duration:", stats).items()
        },
        duration_sum=stats.get("duration_sum", 0),
        step=StepPlace.model_validate_json(meta["step"]) if "step" in meta else None,
        is_list_open="list_open" in meta,
        lease_holders={lease.rpartition(" ")[0] for lease in raw["leases"]},
        lent={host: seats for host, (seats, _, until) in lent.items() if until > now},
        seats=max(sum(most for _, most, until in lent.values() if until > lent_at), 1),
    )
    if "ticket" in meta:
        _take_pool(status, raw)
    if "spend" in meta:
        status.take_spend(json.loads(meta["spend"]) or {})
    return status


def _take_pool(status: RunStatus, raw: dict[str, Any]) -> None:
    status.ticket = ticket = ticket_from(raw["meta"]["ticket"])
    if ticket:
        status.pool = PoolStanding(name=ticket.pool, owner=ticket.owner, priority=ticket.priority)
    for host, row in raw["hindered"].items():
        kind, text, until = json.loads(row)
        if until > raw["now"]:
            status.hindrances[host] = Hindrance(kind=kind, text=text)


def _under_way(live: list[ConsumerStatus]) -> float:
    """Sum the finished fractions of the shards that are running."""
    return sum(sum(consumer.shard_progress.values()) for consumer in live)


def _consumer_status(record: str, age: float, stale: bool) -> ConsumerStatus:
    consumer = ConsumerStatus.model_validate_json(record)
    consumer.heartbeat_age = max(age, 0)
    if stale:
        # Its last readings are no longer measurements of the present.
        consumer.state = ConsumerState.STALE
        consumer.disk_free = None
        consumer.rates = {}
        consumer.shard_progress = {}
        consumer.slot_shares = {}
        consumer.shard_seconds = consumer.progress = consumer.detail = None
        identity = {"uuid", "index", "vendor", "name", "up"}
        consumer.gpus = [type(gpu)(**gpu.model_dump(include=identity)) for gpu in consumer.gpus]
    return consumer


def _tally(raw: dict[str, Any], live: set[str]) -> ShardTally:
    done = raw["done"]
    failed = raw["failed"]
    held = int(raw["meta"].get("held", 0))
    total = max(raw["listed"], int(raw["meta"].get("total", 0)))
    left = max(total - done - failed - held, 0)
    holders = [lease.rpartition(" ")[0] for lease in raw["leases"]]  # a lease is "consumer token"
    running = min(sum(1 for holder in holders if holder in live), left)
    return ShardTally(
        total=total, done=done, running=running, queued=left - running, failed=failed, held=held
    )


def _pace(raw: dict[str, Any], live: list[ConsumerStatus]) -> float | None:
    """Shards a second: from recent commits, or before the first from the progress that handlers report."""
    if "pace" in raw:
        since, done_then = map(int, raw["pace"].split())
        if raw["done"] > done_then and raw["now"] > since:
            under_way = _under_way(live)
            return float((raw["done"] - done_then + under_way) * 1000 / (raw["now"] - since))
    return sum(_under_way([one]) / one.shard_seconds for one in live if one.shard_seconds) or None


def _with_prefix(prefix: str, stats: dict[str, float]) -> dict[str, float]:
    return {
        name.removeprefix(prefix): value for name, value in sorted(stats.items()) if name.startswith(prefix)
    }


def _amount(value: float) -> int | float:
    return int(value) if value.is_integer() else value
