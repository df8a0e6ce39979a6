"""The processor time that a shard costs."""

import time
from collections.abc import Callable

import psutil

from benchmarks.bench import PATIENCE, Bench, configure, outputs_in, publish_paused
from benchmarks.results import Result, Row
from tests.support.project import Command

CONSUMERS = 2
SLEEP = 0.05


def measure(bench: Bench) -> Result:
    tiny, slow = bench.scaled((4000, 200), (3000, 60))
    return Result(
        f"User and system time of `consume` and all that it starts, with {CONSUMERS} consumers and without the "
        f"servers, between two marks in mid-run that are about {tiny:,} tiny shards or {slow} sleeping ones apart.",
        [
            _row(bench, "CPU per batched 1 KB shard, ms", 0, tiny),
            _row(bench, f"CPU per {SLEEP * 1000:.0f} ms shard, ms", SLEEP, slow),
        ],
    )


def _row(bench: Bench, name: str, seconds: float, count: int) -> Row:
    return Row(
        name, {"shardfleet": [_milliseconds_per_shard(bench, seconds, count) for _ in range(bench.repeats)]}
    )


def _milliseconds_per_shard(bench: Bench, seconds: float, count: int) -> float:
    shards = 3 * count  # the run must not reach its end
    with bench.project() as project:

        def done() -> int:
            return len(outputs_in(project.out))

        configure(project, seconds, num_shards=shards, consumers=CONSUMERS)
        publish_paused(project)
        command = project.consume()
        _until(command, lambda: len(project.notes("loaded")) >= CONSUMERS)
        project.cli("resume", "run.toml")
        _until(command, lambda: done() >= count // 8)  # batches have grown
        first_done, first_cpu = done(), _cpu_of_tree(command)
        _until(command, lambda: done() >= first_done + count)
        last_done, last_cpu = done(), _cpu_of_tree(command)
    if last_done == shards:
        raise RuntimeError("The run ended before the second mark. Give this case more shards.")
    return 1000 * (last_cpu - first_cpu) / (last_done - first_done)


def _until(command: Command, reached: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not reached():
        if command.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"`consume` did not reach a mark:\n{command.text}")
        time.sleep(0.2)


def _cpu_of_tree(command: Command) -> float:
    root = psutil.Process(command.pid)
    return sum(map(_cpu_seconds, [root, *root.children(recursive=True)]))


def _cpu_seconds(process: psutil.Process) -> float:
    """Its own, and that of its children that have ended."""
    times = process.cpu_times()
    # Linux's id for a process's CPU clock, which counts nanoseconds where `cpu_times` counts hundredths.
    own = time.clock_gettime(~process.pid << 3 | 2)
    return own + times.children_user + times.children_system
