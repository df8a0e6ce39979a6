"""What a broker restart and a frozen worker cost each system. They only sleep, so they run side by side."""

import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.bench import PATIENCE, Bench, await_outputs, configure, publish_paused, resume_when_loaded
from benchmarks.peers.drivers import PEERS
from benchmarks.results import Result, Row
from tests.support.project import Command, Project
from tests.support.servers import RabbitNode
from tests.support.waiting import wait_for

SYSTEMS = ("shardfleet", *PEERS)
WORKERS = 2
_QUICK_SILENCE = 6  # replaces each system's default, for a smoke test
_SETTLE = 3  # with no handler running for this long, no repeat is still to come


class Cost(NamedTuple):
    repeated: float
    delay: float


def measure(bench: Bench) -> Result:
    seconds, heartbeats = bench.scaled((15, "default"), (8, "shortened"))
    with RabbitNode(bench.folder / "rabbit-to-restart") as rabbit, ThreadPoolExecutor() as pool:
        frozen = {name: pool.submit(_handover_seconds, bench, name) for name in SYSTEMS}
        restart = _restart(replace(bench, rabbit=rabbit), seconds)
        handover = {name: [future.result()] for name, future in frozen.items()}
    repeated = {name: [restart[name].repeated] for name in SYSTEMS}
    delay = {name: [restart[name].delay] for name in SYSTEMS}
    return Result(
        f"Two workers of one task at a time. Restart: four {seconds} s tasks, with the broker stopped by SIGTERM "
        "and started again during the first two; the delay is how much later the last task ends than with no "
        f"fault. Freeze: SIGSTOP to every process of a busy worker, with {heartbeats} heartbeats, until its "
        "task starts elsewhere. Sleeping stands in for GPU time.",
        [
            Row(
                "Broker restart: handler seconds repeated", repeated, "none", not any(repeated["shardfleet"])
            ),
            _against_peers("Broker restart: seconds of delay", delay),
            _against_peers("Frozen worker: seconds to hand over", handover),
        ],
    )


def _against_peers(measure: str, figures: dict[str, list[float]]) -> Row:
    best = min(median(figures[name]) for name in PEERS)
    return Row(measure, figures, "a fifth of the better peer's", median(figures["shardfleet"]) <= best / 5)


@contextmanager
def _working(
    bench: Bench, system: str, count: int, seconds: float, silence: int | None = None
) -> Iterator[tuple[Project, list[Command]]]:
    with bench.project() as project:
        if system in PEERS:
            # RabbitMQ drops a link after three silent heartbeats.
            with PEERS[system](project, silence and silence // 3) as peer:
                peer.publish(count, seconds)
                yield project, [peer.start_for_one_gpu() for _ in range(WORKERS)]
            return
        configure(project, seconds, num_shards=count, stale_after=silence)
        publish_paused(project)
        workers = [project.consume() for _ in range(WORKERS)]
        resume_when_loaded(project, WORKERS)
        yield project, workers


def _handover_seconds(bench: Bench, system: str) -> float:
    with _working(bench, system, 1, 60, bench.scaled(None, _QUICK_SILENCE)) as (project, workers):
        (start,) = project.wait_starts(1)
        families = [
            [root, *root.children(recursive=True)] for root in (psutil.Process(w.pid) for w in workers)
        ]
        (family,) = (family for family in families if start["pid"] in [member.pid for member in family])
        for member in family:
            member.send_signal(signal.SIGSTOP)
        frozen_at = time.time()
        again = wait_for(lambda: project.notes("start")[1:], f"{system} to hand the task over", PATIENCE)
        return float(again[0]["at"] - frozen_at)


def _restart(bench: Bench, seconds: float) -> dict[str, Cost]:
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        projects = {
            name: stack.enter_context(_working(bench, name, 2 * WORKERS, seconds))[0] for name in SYSTEMS
        }
        for project in projects.values():
            project.wait_starts(WORKERS)
        bench.rabbit.restart()
        return dict(zip(projects, pool.map(partial(_cost, seconds=seconds), projects.values()), strict=True))


def _cost(project: Project, seconds: float) -> Cost:
    def settled() -> bool:
        ends = project.notes("end")
        return len(ends) == len(project.notes("start")) and time.time() - ends[-1]["at"] > _SETTLE

    await_outputs(project.out, 2 * WORKERS)
    wait_for(settled, "repeats to end", PATIENCE)
    ends = project.notes("end")
    firsts = list({row["shard"]: row for row in reversed(ends)}.values())
    undisturbed_end = project.notes("start")[WORKERS - 1]["at"] + 2 * seconds
    return Cost(
        sum(row["seconds"] for row in ends if row not in firsts),
        max(row["at"] for row in firsts) - undisturbed_end,
    )
