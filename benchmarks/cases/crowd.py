"""The reference fleet's size, on one machine."""

import math
import re
import sys
import time

from benchmarks.bench import (
    PATIENCE,
    Bench,
    Metrics,
    commit_times,
    configure,
    first_start,
    launch,
    outputs_in,
    publish_paused,
    resume_when_loaded,
)
from benchmarks.results import Result, Row

_SCRAPE_INTERVAL = 5
_STALE_GAUGE = re.compile(r'^shardfleet_consumers\{.*state="stale".*\} (\S+)$', re.MULTILINE)


def measure(bench: Bench) -> Result:
    processes, each, count, seconds = bench.scaled((10, 25, 4350, 5), (2, 5, 40, 2))
    consumers, scrapes, shown_stale = processes * each, [], 0.0
    with bench.project() as project:
        configure(project, seconds, num_shards=count)
        publish_paused(project)
        metrics = Metrics(project)
        for _ in range(processes):
            launch(project, sys.executable, "-m", "benchmarks.programs.many_consumers", project.file, each)
        resume_when_loaded(project, consumers)
        deadline = time.monotonic() + PATIENCE
        while len(outputs_in(project.out)) < count:
            if (started := time.monotonic()) > deadline:
                raise TimeoutError(f"The run has not ended: {project.status().shards}")
            page = metrics.scrape()
            scrapes.append(time.monotonic() - started)
            shown_stale = max([shown_stale, *map(float, _STALE_GAUGE.findall(page))])
            time.sleep(_SCRAPE_INTERVAL)
        ideal = math.ceil(count / consumers) * seconds
        percent = 100 * ideal / (commit_times(project.out)[-1] - first_start(project))
        stale = max(shown_stale, metrics.command.text.count(" is stale"))
    return Result(
        f"{consumers} consumers, as threads of {processes} processes, each with its own connections and "
        f"handler process, and {count:,} shards, timed from the first start to the last commit. The ideal is "
        f"whole rounds with no gaps. A monitor is scraped every {_SCRAPE_INTERVAL} s. Sleeping for {seconds} s "
        "stands in for GPU time.",
        [
            Row("Share of the ideal rate, %", {"shardfleet": [percent]}, "95 or more", percent >= 95),
            Row("False stale verdicts", {"shardfleet": [stale]}, "none", stale == 0),
            Row("Scrape, s", {"shardfleet": scrapes}, "each within 1", max(scrapes) <= 1),
        ],
    )
