"""The page of a large run, in Chromium."""

import re
import shutil
import sys
import time
from collections.abc import Sequence
from functools import partial
from signal import SIGCONT, SIGSTOP
from typing import Any, NamedTuple

import httpx

from benchmarks.bench import PATIENCE, Bench, configure, launch, resume_when_loaded, seconds_for
from benchmarks.results import Result, Row
from tests.support.project import Command
from tests.support.waiting import wait_for

_LOOKS = 5


class Costs(NamedTuple):
    loads: list[float]
    megabytes: list[float]
    calls: list[float]


def measure(bench: Bench) -> Result:
    sizes, processes, each, seconds = bench.scaled(((20_000, 1_000_000), 10, 25, 80), ((200, 2000), 2, 5, 5))
    costs = {f"{size:,} shards": _costs(bench, size, processes, each, seconds) for size in sizes}
    small, large = costs.values()

    def figures(field: str) -> dict[str, list[float]]:
        return {name: getattr(cost, field) for name, cost in costs.items()}

    return Result(
        f"{processes * each} consumers, as threads of {processes} processes, work on shards that sleep for 5 s. "
        f"After {seconds} s, Chromium on the same cores loads the page {_LOOKS} times, the first time cold, until "
        "its first frame is drawn. Redis's commands, those inside scripts included, are counted over one refresh "
        "while the consumers are stopped.",
        [
            Row("Page load, s", figures("loads"), "each under 2", max(large.loads) < 2),
            Row("Report, MB", figures("megabytes"), "under 5", max(large.megabytes) < 5),
            Row("Redis commands of a refresh", figures("calls"), "do not grow", large.calls <= small.calls),
        ],
    )


def _costs(bench: Bench, count: int, processes: int, each: int, seconds: float) -> Costs:
    with bench.project() as project:
        configure(project, 5, num_shards=count)
        for command in ("publish", "pause"):
            project.cli(command, "run.toml", timeout=PATIENCE)
        program = [sys.executable, "-m", "benchmarks.programs.many_consumers", project.file, each]
        crowd = [launch(project, *program) for _ in range(processes)]
        resume_when_loaded(project, processes * each)
        time.sleep(seconds)
        ui = project.start("ui", "run.toml")
        address = wait_for(lambda: re.match(r"(http://\S+)\n", ui.text), "the address")[1]
        loads = _loads(address, processes * each)
        calls = _calls(bench, address, crowd)
        project.cli("report", "run.toml", "report.html")
        megabytes = (project.folder / "report.html").stat().st_size / 1e6
    bench.redis.flush()
    return Costs(loads, [megabytes], [calls])


def _loads(address: str, consumers: int) -> list[float]:
    from playwright.sync_api import sync_playwright

    def load(tab: Any) -> None:
        tab.goto(address)
        tab.evaluate("new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)))")

    loads = []
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        for _ in range(_LOOKS):
            with browser.new_page() as tab:
                loads.append(seconds_for(partial(load, tab)))
                if (drawn := tab.locator("svg.lane").count()) != consumers:
                    raise RuntimeError(f"The page has {drawn} of {consumers} consumers.")
            time.sleep(3)  # so that no load is served from the last one's look
    return loads


def _calls(bench: Bench, address: str, crowd: Sequence[Command]) -> float:
    for process in crowd:
        process.send_signal(SIGSTOP)
    time.sleep(2)
    with bench.redis.client() as client:

        def refresh() -> int:
            before = client.info("stats")["total_commands_processed"]
            httpx.get(address, trust_env=False).raise_for_status()
            return int(client.info("stats")["total_commands_processed"] - before - 1)

        calls = wait_for(refresh, "a refresh that is not served from the last look", PATIENCE)
    for process in crowd:
        process.send_signal(SIGCONT)
    return float(calls)
