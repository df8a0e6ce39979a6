"""The processor time that a shard costs, against the last release."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from statistics import median

import psutil

from benchmarks.bench import PATIENCE, Bench, configure, outputs_in, publish_paused
from benchmarks.results import Result, Row
from tests.support.project import Command, Project
from tests.support.release import RELEASE

CONSUMERS = 2
LIMIT = 1.1
SLEEP = 0.05


def measure(bench: Bench) -> Result:
    tiny, slow = bench.scaled((4000, 200), (3000, 60))
    return Result(
        f"User and system time of `consume` and all that it starts, with {CONSUMERS} consumers and without the "
        f"servers, between two marks in mid-run that are about {tiny:,} tiny shards or {slow} sleeping ones apart. "
        f"Today's code and the release, commit {RELEASE}, each do a run of their own at the same time. "
        "The verdict is on the median of the rounds' ratios.",
        [
            _row(bench, "CPU per batched 1 KB shard, ms", 0, tiny),
            _row(bench, f"CPU per {SLEEP * 1000:.0f} ms shard, ms", SLEEP, slow),
        ],
    )


def _row(bench: Bench, name: str, seconds: float, count: int) -> Row:
    codes = {"shardfleet": {}, "release": bench.release()}
    rounds = []
    for _ in range(bench.repeats):
        rounds.append(_side_by_side(bench, codes, seconds, count))
        codes = dict(reversed(codes.items()))
    ratios = [one["shardfleet"] / one["release"] for one in rounds]
    return Row(
        name,
        {who: [one[who] for one in rounds] for who in rounds[0]},
        f"at most {LIMIT} times the release's",
        median(ratios) <= LIMIT,
        f"{median(ratios):.2f} times the release's ({min(ratios):.2f} to {max(ratios):.2f})",
    )


class _Side:
    """A paused run with its consumers started."""

    def __init__(self, project: Project, seconds: float, shards: int) -> None:
        self.project = project
        configure(project, seconds, num_shards=shards, consumers=CONSUMERS)
        publish_paused(project)
        self.command: Command = project.consume()

    def loaded(self) -> bool:
        return len(self.project.notes("loaded")) >= CONSUMERS

    def done(self) -> int:
        return len(outputs_in(self.project.out))

    def mark(self) -> tuple[int, float]:
        """Its outputs and its CPU seconds so far."""
        root = psutil.Process(self.command.pid)
        tree = [root, *root.children(recursive=True)]
        return self.done(), sum(map(_cpu_seconds, tree))


def _side_by_side(
    bench: Bench, codes: Mapping[str, Mapping[str, str]], seconds: float, count: int
) -> dict[str, float]:
    """Milliseconds per shard. A shared core's speed drifts by far more than LIMIT, so both use the same seconds."""
    shards = 3 * count  # one may get going a heartbeat before the other, and neither may reach its end
    with ExitStack() as stack:
        sides = []
        for code in codes.values():
            project = stack.enter_context(bench.project())
            project.env |= code
            sides.append(_Side(project, seconds, shards))
        _until(sides, lambda: all(side.loaded() for side in sides))
        for command in [side.project.start("resume", "run.toml") for side in sides]:
            command.finish()
        _until(sides, lambda: all(side.done() >= count // 8 for side in sides))  # batches have grown
        first = [side.mark() for side in sides]
        _until(
            sides,
            lambda: any(side.done() >= done + count for side, (done, _) in zip(sides, first, strict=True)),
        )
        last = [side.mark() for side in sides]
        if any(done == shards for done, _ in last):
            raise RuntimeError("A run ended before the second mark. Give this case more shards.")
    return {
        who: 1000 * (cpu - first_cpu) / (done - first_done)
        for who, (first_done, first_cpu), (done, cpu) in zip(codes, first, last, strict=True)
    }


def _until(sides: list[_Side], reached: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not reached():
        for side in sides:
            if side.command.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"`consume` did not reach a mark:\n{side.command.text}")
        time.sleep(0.2)


def _cpu_seconds(process: psutil.Process) -> float:
    """Its own, and that of its children that have ended."""
    times = process.cpu_times()
    # Linux's id for a process's CPU clock, which counts nanoseconds where `cpu_times` counts hundredths.
    own = time.clock_gettime(~process.pid << 3 | 2)
    return own + times.children_user + times.children_system
