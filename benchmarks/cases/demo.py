"""The embedding demo, which really computes, against a plain loop."""

import sys
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.bench import PATIENCE, ROOT, Bench, commit_times, launch
from benchmarks.results import Result, Row

RUN_FILE = ROOT / "producers/embed.toml"


def measure(bench: Bench) -> Result:
    count, rows = bench.scaled((24, 125), (4, 30))
    texts = bench.folder / "texts"
    with bench.project() as project:
        options = ["--folder", texts, "--shards", count, "--rows", rows]
        launch(project, sys.executable, ROOT / "demo/make_shards.py", *options).finish(timeout=PATIENCE)
    seconds = bench.interleaved(
        {"shardfleet": partial(_shardfleet, bench, texts), "plain loop": partial(_plain_loop, bench, texts)}
    )
    extra = median(seconds["shardfleet"]) / median(seconds["plain loop"]) - 1
    return Result(
        f"`shardfleet run producers/embed.toml` on {count} shards of {rows} texts, against the same handler in a "
        "loop with no fsync, timed from the first output to the last. The model really runs.",
        [Row("Embedding, once started, s", seconds, "within 3%", extra <= 0.03, f"{extra:+.1%}")],
    )


def _first_to_last(folder: Path) -> float:
    times = commit_times(folder)
    return times[-1] - times[0]


def _shardfleet(bench: Bench, texts: Path) -> float:
    with bench.project() as project:
        project.cli("run", RUN_FILE, "--input", texts, "--output", project.out, timeout=PATIENCE)
        return _first_to_last(project.out)


def _plain_loop(bench: Bench, texts: Path) -> float:
    with bench.project() as project:
        words = [sys.executable, "-m", "benchmarks.programs.plain_loop", RUN_FILE, texts, project.out]
        launch(project, *words).finish(timeout=PATIENCE)
        return _first_to_last(project.out)
