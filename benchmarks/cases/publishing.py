"""Filling the queue, with every message confirmed."""

from functools import partial
from statistics import median

from benchmarks.bench import PATIENCE, Bench, configure, seconds_for
from benchmarks.peers.drivers import PEERS, Peer
from benchmarks.results import Result, Row


def measure(bench: Bench) -> Result:
    ours, theirs = bench.scaled((100_000, 3000), (5000, 200))
    rates = bench.interleaved(
        {
            "shardfleet": partial(_shardfleet, bench, ours),
            **{name: partial(_peer, bench, peer, theirs) for name, peer in PEERS.items()},
        }
    )
    ratio = median(rates["shardfleet"]) / max(median(rates[name]) for name in PEERS)
    return Result(
        f"The whole `shardfleet publish` command for {ours:,} shards, with its start-up, shard list and ledger, "
        f"against only the loop in which a connected peer sends {theirs:,} tasks. No consumer runs.",
        [
            Row(
                "Confirmed messages a second",
                rates,
                "ten times the faster peer",
                ratio >= 10,
                f"{ratio:.1f} times",
            )
        ],
    )


def _shardfleet(bench: Bench, count: int) -> float:
    bench.redis.flush()
    with bench.project() as project:
        configure(project, 0, num_shards=count)
        return count / seconds_for(lambda: project.cli("publish", "run.toml", timeout=PATIENCE))


def _peer(bench: Bench, kind: type[Peer], count: int) -> float:
    with bench.project() as project, kind(project) as peer:
        return peer.publish(count)
