"""Tiny durable shards, where the cost per shard is all that there is."""

import sys
from functools import partial
from statistics import median

from benchmarks.bench import PATIENCE, Bench, await_outputs, commit_times, configure, launch, outputs_in
from benchmarks.peers.drivers import PEERS, Peer
from benchmarks.results import Result, Row
from benchmarks.workload import PAYLOAD
from tests.support.project import Project

PROCESSES = 2


def measure(bench: Bench) -> Result:
    count = bench.scaled(5000, 300)
    rates = bench.interleaved(
        {
            "shardfleet": partial(_shardfleet, bench, count),
            **{name: partial(_peer, bench, peer, count) for name, peer in PEERS.items()},
            "no queue": partial(_no_queue, bench, count, threads=1),
            "no queue, 8 threads": partial(_no_queue, bench, count, threads=8),
        }
    )
    celery, dramatiq = (median(rates["shardfleet"]) / median(rates[name]) for name in ("Celery", "Dramatiq"))
    return Result(
        f"{count:,} outputs of 1 KB, each fsynced with its folder before the ack, by two worker processes from "
        "a filled queue, timed from the first write to the last commit. Celery: prefork, multiplier 32. "
        "Dramatiq: 8 threads a process, prefetch 256. Both use classic queues; shardfleet uses a quorum queue.",
        [
            Row(
                "Durable 1 KB shards a second",
                rates,
                "twice Celery, and 2.5 times Dramatiq",
                celery >= 2 and dramatiq >= 2.5,
                f"{celery:.2f} times Celery, {dramatiq:.2f} times Dramatiq",
            )
        ],
    )


def _rate(project: Project, count: int) -> float:
    await_outputs(project.out, count)
    written = [(project.out / name).stat() for name in outputs_in(project.out)]
    if {found.st_size for found in written} != {len(PAYLOAD)}:
        raise RuntimeError(f"{project.out} holds outputs of the wrong size.")
    return count / (commit_times(project.out)[-1] - min(found.st_mtime for found in written))


def _shardfleet(bench: Bench, count: int) -> float:
    with bench.project() as project:
        configure(project, 0, num_shards=count, consumers=PROCESSES)
        project.cli("publish", "run.toml")
        project.consume().finish(timeout=PATIENCE)
        return _rate(project, count)


def _peer(bench: Bench, kind: type[Peer], count: int) -> float:
    with bench.project() as project, kind(project) as peer:
        peer.publish(count)
        peer.start_fastest(PROCESSES)
        return _rate(project, count)


def _no_queue(bench: Bench, count: int, threads: int) -> float:
    with bench.project() as project:
        project.out.mkdir()
        words = [
            sys.executable,
            "-m",
            "benchmarks.programs.no_queue",
            project.folder,
            count,
            PROCESSES,
            threads,
        ]
        launch(project, *words).finish(timeout=PATIENCE)
        return _rate(project, count)
