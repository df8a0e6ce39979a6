"""Filling the queue, with every message confirmed."""

from functools import partial
from statistics import median

from benchmarks.bench import PATIENCE, Bench, configure, seconds_for
from benchmarks.peers.drivers import PEERS, Peer
from benchmarks.results import Result, Row
from shardfleet.api.checked_plans import checked_plans
from shardfleet.api.publish import publish_plan

_WHOLE = "shardfleet, whole command"


def measure(bench: Bench) -> Result:
    ours, theirs = bench.scaled((100_000, 3000), (5000, 200))
    rates = bench.interleaved(
        {
            "shardfleet": partial(_queueing, bench, ours),
            _WHOLE: partial(_whole_command, bench, ours),
            **{name: partial(_peer, bench, peer, theirs) for name, peer in PEERS.items()},
        }
    )
    peer_rate = max(median(rates[name]) for name in PEERS)
    ratio, whole = (median(rates[name]) / peer_rate for name in ("shardfleet", _WHOLE))
    return Result(
        f"Queueing {ours:,} listed shards, with connecting, the shard list, the queues and the ledger, against "
        f"the loop in which a connected peer sends {theirs:,} tasks. The whole command adds Python's start, the "
        "listing and the handler's check. No consumer runs.",
        [
            Row(
                "Confirmed messages a second",
                rates,
                "ten times the faster peer",
                ratio >= 10,
                f"{ratio:.1f} times; the whole command, {whole:.1f} times",
            )
        ],
    )


def _queueing(bench: Bench, count: int) -> float:
    bench.redis.flush()
    with bench.project() as project:
        configure(project, 0, num_shards=count)
        with checked_plans(project.run) as plans:
            return count / seconds_for(lambda: publish_plan(plans.first, bench.urls))


def _whole_command(bench: Bench, count: int) -> float:
    bench.redis.flush()
    with bench.project() as project:
        configure(project, 0, num_shards=count)
        return count / seconds_for(lambda: project.cli("publish", "run.toml", timeout=PATIENCE))


def _peer(bench: Bench, kind: type[Peer], count: int) -> float:
    with bench.project() as project, kind(project) as peer:
        return peer.publish(count)
