"""Synthetic runs, for tests of what is done with a reading."""

from shardfleet.spec.fleet_report import FleetReport
from shardfleet.spec.gpu import Gpu
from shardfleet.spec.pool import PoolHostReport, PoolStanding, Ticket
from shardfleet.spec.status import ConsumerStatus, RunStatus, ShardTally
from shardfleet.spec.steps import StepPlace
from shardfleet.views.metrics.exporter import Reading

GIB = 1024**3
HOSTILE = 'a"b\\n\nup 1\r\x1b[2J\x1b]0;x\x07\x9b\u202e[/bold]<b>{{ x }}é'
TERMINAL_CONTROLS = "\r\x1b\x07\x9b\u202e"


def card(uuid="GPU-0", **changes):
    readings = {
        "name": "Synthetic GPU",
        "driver": "999.0",
        "utilization": 0.9,
        "memory_total": 24 * GIB,
        "memory_used": GIB,
        "temperature": 70,
        "power": 300,
        "power_limit": 450,
        "throttled": False,
        "ecc_errors": 0,
    }
    return Gpu(**{"uuid": uuid, "index": 0, "vendor": "nvidia", **readings, **changes})


def consumer(number=0, **changes):
    busy = {
        "id": f"c{number}",
        "host": f"h{number}",
        "pid": 1,
        "state": "busy",
        "shard": "s",
        "shard_seconds": 20,
        "progress": 0.5,
        "gpus": [card(f"GPU-{number}")],
        "rates": {"rows": 2.0},
        "disk_free": 100 * GIB,
        "heartbeat_age": 2,
    }
    return ConsumerStatus(**busy | changes)


def fleet(**changes):
    report = {
        "provider": "vast",
        "updated_at": 0,
        "machines_wanted": 2,
        "machines_running": 2,
        "machines_booting": 0,
        "spend_dollars": 10,
        "max_spend_dollars": 100,
        "dollars_per_hour": 0.9,
        "forecast_dollars": 50,
    }
    return FleetReport(**report | changes)


def run(done=10, **changes):
    """A healthy run in which everything that can be known is."""
    status = {
        "run_id": "r1",
        "name": "speech",
        "output": "out",
        "state": "running",
        "shards": ShardTally(total=1000, done=done, running=2, queued=998 - done),
        "counts": {"rows": done},
        "rates": {"rows": 4.0},
        "shards_per_second": 0.03,
        "eta_seconds": 900,
        "median_shard_seconds": 60,
        "consumers": [consumer(0), consumer(1)],
        "fleet": fleet(),
        "retries": {"crash": 1},
        "phase_seconds": {"handle": 60.0 * done},
        "step": StepPlace(name="encode", position=0),
        "busy": 0.9,
        "bottleneck": "handler",
        "slot_seconds": {"handler": 54.0 * done, "fetch": 6.0 * done},
        "duration_buckets": {60: done},
        "duration_sum": 60.0 * done,
    }
    return RunStatus(**status | changes)


def ticket(name, pool="gpus", priority=0, owner="someone", published_at=0):
    return Ticket(
        pool=pool,
        output=name,
        snapshot="",
        runs={name: name},
        priority=priority,
        owner=owner,
        published_at=published_at,
    )


def pooled(name, **changes):
    """A run in a pool, which has work and no consumer. `changes` are for its ticket or its status."""
    of_the_ticket = {key: changes.pop(key) for key in changes.keys() & Ticket.model_fields.keys()}
    given = ticket(name, **of_the_ticket)
    standing = PoolStanding(name=given.pool, owner=given.owner, priority=given.priority)
    status = {
        "run_id": name,
        "name": name,
        "output": name,
        "state": "running",
        "shards": ShardTally(total=9, queued=9),
    }
    return RunStatus(**status | changes, ticket=given, pool=standing)


def pool_reading(wait, *others):
    waiting = pooled("waiting")
    waiting.pool.wait = wait
    host = PoolHostReport(pool="gpus", fingerprint="", python=(3, 11), cards=1, consumers=1)
    return Reading(True, True, [waiting, *others], runs_unread=0, pool_hosts=[host])
