"""How soon a pool starts a run, and what its waiting runs cost a host."""

import time
from statistics import median
from typing import Any, NamedTuple

import psutil

from benchmarks.bench import Bench
from benchmarks.results import Result, Row
from tests.pool.team import Team

_ROWS = """
def f(row):
    import tiny
    note("start", job=JOB)
    time.sleep(SECONDS)
    return {"version": tiny.VERSION}
"""
_SHARD_SECONDS = 1.0
_ROWS_IN_A_SHARD = 10
_WATCHED = 5.0  # seconds


class PoolTimes(NamedTuple):
    after_the_command: float
    with_the_command: float
    on_a_busy_card: float
    in_a_crowd: float
    crowded_cpu: float


def measure(bench: Bench) -> Result:
    crowd = bench.scaled(50, 3)
    trials = bench.interleaved({"shardfleet": lambda: _trial(bench, crowd)})["shardfleet"]
    idle = {
        "from the command's end": [one.after_the_command for one in trials],
        "from its start": [one.with_the_command for one in trials],
    }
    busy = {
        "alone": [one.on_a_busy_card for one in trials],
        f"with {crowd} runs in line": [one.in_a_crowd for one in trials],
    }
    return Result(
        "One host with a stand-in card, and row handlers that load at once and have a dependency, whose environment "
        f"is built. The run that has to give way has shards of {_SHARD_SECONDS:g} s. The publish locks afresh, from "
        "a folder of wheels.",
        [
            Row(
                "From a publish to the first call, s", idle, "3 or less", max(map(median, idle.values())) <= 3
            ),
            Row("The same from the command's end, for a higher priority on a busy card, s", busy),
            Row(
                f"The host's own share of a core with {crowd} runs in line, %",
                {"shardfleet": [one.crowded_cpu for one in trials]},
            ),
        ],
    )


def _trial(bench: Bench, crowd: int) -> PoolTimes:
    with bench.project() as project:
        team = Team(project)
        team.packages.wheel("tiny", "1")
        project.env["SHARDFLEET_SECRET"] = "the benchmark's own secret"
        for name, rows in (("few", 1), ("many", 10_000)):
            project.write(f"{name}.jsonl", '{"n": 1}\n' * rows)
        host = psutil.Process(team.host(env=team.cards(1).env).pid)

        _first_call(team, "warm")
        after_the_command, with_the_command = _first_call(team, "new")
        long = _job(team, "long", "many", _SHARD_SECONDS / _ROWS_IN_A_SHARD)
        project.cli("publish", long.file)
        long.wait_starts(_ROWS_IN_A_SHARD)
        on_a_busy_card, _ = _first_call(team, "urgent", priority=1)

        for number in range(crowd):
            project.cli("publish", _job(team, f"waiting{number}", "few", 0, priority=-1).file)
        host.cpu_percent()
        time.sleep(_WATCHED)
        crowded_cpu = host.cpu_percent()
        in_a_crowd, _ = _first_call(team, "urgent_too", priority=1)
        return PoolTimes(after_the_command, with_the_command, on_a_busy_card, in_a_crowd, crowded_cpu)


def _job(team: Any, name: str, table: str, row_seconds: float, priority: int = 0) -> Any:
    return team.job(
        name,
        _ROWS.replace("SECONDS", str(row_seconds)),
        each="row",
        input=f"../{table}.jsonl",
        rows={"per_shard": _ROWS_IN_A_SHARD, "reuse": False},
        dependencies=["tiny"],
        priority=priority,
    )


def _first_call(team: Any, name: str, priority: int = 0) -> tuple[float, float]:
    """Seconds from the end of the publish, and from its start."""
    job = _job(team, name, "few", 0, priority)
    began = time.time()
    team.project.cli("publish", job.file)
    ended = time.time()
    job.wait_end()
    called = job.notes()[0]["at"]
    return called - ended, called - began
