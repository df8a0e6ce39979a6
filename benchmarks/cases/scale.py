"""How publishing, resuming and looking grow with the number of shards."""

import time
from contextlib import suppress
from itertools import islice
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.bench import PATIENCE, Bench, Metrics, configure, delete_queues, seconds_for
from benchmarks.results import Result, Row
from shardfleet.spec.shard_spec import Naming
from tests.support.project import Project

_LOOKS = 5
_TOLERANCE = 1.5  # for "linear" and "does not grow"
_NOISE_SECONDS = 0.02


class Costs(NamedTuple):
    publish: list[float]
    resume: list[float]
    megabytes: list[float]
    status: list[float]
    scrape: list[float]


def measure(bench: Bench) -> Result:
    sizes = bench.scaled((100_000, 1_000_000), (1000, 10_000))
    costs = {f"{size:,} shards": _costs(bench, size) for size in sizes}

    def growth(measure: str, field: str, allowed: float, target: str) -> Row:
        figures = {name: getattr(cost, field) for name, cost in costs.items()}
        small, large = map(median, figures.values())
        met = large <= small * allowed * _TOLERANCE + _NOISE_SECONDS
        return Row(measure, figures, target, met, f"{large / small:.1f} times")

    more = sizes[1] / sizes[0]
    memory = {name: cost.megabytes for name, cost in costs.items()}
    return Result(
        "The run has `num_shards`, so no input folder is listed. Resume is `publish` after the queues "
        "and Redis are lost, with half of the outputs present as empty files to adopt. Memory is sampled every "
        f"20 ms over both commands. A time may exceed its target's growth by a factor of {_TOLERANCE:g}.",
        [
            growth("`publish`, s", "publish", more, "linear"),
            growth("Resume, s", "resume", more, "linear"),
            Row("Producer's peak RSS, MB", memory, "under 500", max(map(max, memory.values())) < 500),
            growth("`status`, s", "status", 1, "does not grow"),
            growth("Scrape, s", "scrape", 1, "does not grow"),
        ],
    )


def _costs(bench: Bench, count: int) -> Costs:
    with bench.project() as project:
        configure(project, 0, num_shards=count)
        publish, first_peak = _publish(project)
        delete_queues(bench.urls, project.run_id)
        bench.redis.flush()
        for job in islice(project.records.shards(), count // 2):
            (project.out / job.output_name(Naming())).write_bytes(b"")
        resume, second_peak = _publish(project, "--keep-changed")
        if (shards := project.status().shards).done != count // 2:
            raise RuntimeError(f"Resuming found {shards}.")
        status = [seconds_for(lambda: project.cli("status", "run.toml")) for _ in range(_LOOKS)]
        metrics = Metrics(project)
        scrapes = [seconds_for(metrics.scrape) for _ in range(_LOOKS)]
    bench.redis.flush()
    return Costs([publish], [resume], [max(first_peak, second_peak) / 1e6], status, scrapes)


def _publish(project: Project, *flags: str) -> tuple[float, int]:
    """Its seconds and its peak resident bytes. The kernel's own peak would include ours, from the fork."""
    started, peak = time.monotonic(), 0
    command = project.start("publish", "run.toml", *flags)
    process = psutil.Process(command.pid)
    while command.poll() is None and time.monotonic() - started < PATIENCE:
        time.sleep(0.02)
        with suppress(psutil.Error):
            peak = max(peak, process.memory_info().rss)
    command.finish(timeout=0)
    return time.monotonic() - started, peak
