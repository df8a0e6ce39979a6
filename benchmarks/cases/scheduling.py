"""Whether shards reach the consumers that are free for them."""

from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks.bench import (
    PATIENCE,
    Bench,
    commit_times,
    configure,
    first_start,
    publish_paused,
    resume_when_loaded,
)
from benchmarks.results import Result, Row
from tests.support.waiting import wait_for

SLOWDOWN = 20
SHARD_SECONDS = 1.0


class Finish(NamedTuple):
    times_ideal: float
    backup_seconds: float
    backup_percent: float


def measure_straggler(bench: Bench) -> Result:
    consumers, each, slowdown = bench.scaled((8, 10, SLOWDOWN), (3, 4, 10))
    trial = partial(_with_a_straggler, bench, consumers, consumers * each, slowdown)
    finishes = bench.interleaved({"shardfleet": partial(trial, True), "backups off": partial(trial, False)})
    ratios = {name: [finish.times_ideal for finish in trials] for name, trials in finishes.items()}
    raced = finishes["shardfleet"]
    return Result(
        f"{consumers} loaded consumers, one {slowdown} times slower, and {consumers * each} shards, timed from "
        "the first start to the last commit. The ideal divides the work by their summed speeds. Sleeping for "
        f"{SHARD_SECONDS:g} s stands in for GPU time.",
        [
            Row(
                "Time with one slow consumer, over the ideal",
                ratios,
                "1.3 or less",
                median(ratios["shardfleet"]) <= 1.3,
            ),
            Row(
                "Handler time spent on backups",
                {
                    "seconds": [finish.backup_seconds for finish in raced],
                    "% of all handler time": [finish.backup_percent for finish in raced],
                },
            ),
        ],
    )


def _with_a_straggler(bench: Bench, consumers: int, count: int, slowdown: int, backups: bool) -> Finish:
    with bench.project() as project:
        configure(project, SHARD_SECONDS, slowdown, num_shards=count, consumers=consumers, backups=backups)
        publish_paused(project)
        command = project.consume()
        resume_when_loaded(project, consumers)
        command.finish(timeout=PATIENCE)
        status = project.status()
        ideal = count * SHARD_SECONDS / (consumers - 1 + 1 / slowdown)
        return Finish(
            (commit_times(project.out)[-1] - first_start(project)) / ideal,
            status.backup_seconds,
            100 * status.backup_seconds / status.phase_seconds["handle"],
        )


def measure_latecomers(bench: Bench) -> Result:
    count, seconds = bench.scaled((6, 60.0), (3, 30.0))
    idle = bench.interleaved({"shardfleet": partial(_longest_idle, bench, count, seconds)})
    return Result(
        f"{count} long shards. One consumer starts its first and prefetches; then {count - 1} more join. The "
        f"figure is the longest time from a loaded handler to its first shard. Sleeping for {seconds:g} s "
        "stands in for GPU time.",
        [Row("Longest idle while a shard waits, s", idle, "2 or less", median(idle["shardfleet"]) <= 2)],
    )


def _longest_idle(bench: Bench, count: int, seconds: float) -> float:
    with bench.project() as project:
        configure(project, seconds, num_shards=count)
        project.cli("publish", "run.toml")
        project.consume()
        project.wait_starts(1)
        project.consume("--consumers", count - 1)
        wait_for(lambda: len(project.starts()) == count, "every shard to start", PATIENCE)
        starts = project.notes("start")
        started = {row["pid"]: row["at"] for row in reversed(starts)}
        # One that got no shard was idle for as long as any waited.
        return float(
            max(started.get(row["pid"], starts[-1]["at"]) - row["at"] for row in project.notes("loaded"))
        )
