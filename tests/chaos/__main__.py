"""Play seeded fault schedules against real processes and servers, and check the promises after each.

A seed fixes the workload and the faults, but not the timing: a rare race may need several plays of its seed.
"""

import argparse
import logging
import shutil
import sys
import tempfile
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.chaos.pipelines import PipelineSchedule, pipeline_schedule_for, play_pipeline
from tests.chaos.play import play
from tests.chaos.pools import PoolSchedule, play_pool, pool_schedule_for
from tests.chaos.schedule import schedule_for, without_rabbit
from tests.chaos.shared import play_shared, shared_schedule_for
from tests.support.servers import RabbitNode, RedisServer

_SERVERS = {"rabbit": {"rabbit": RabbitNode, "redis": RedisServer}, "redis": {"redis": RedisServer}}


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--schedules", type=int, default=200, help="how many (default: 200)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seed", type=int, action="append", help="play only this one; may be repeated")
    parser.add_argument("--lanes", type=int, default=5, help="schedules at once, each on servers of its own")
    parser.add_argument(
        "--shared", action="store_true", help="play `run --share`, with faults on the serving host"
    )
    parser.add_argument("--pipelines", action="store_true", help="play runs with [steps], and edit them")
    parser.add_argument("--pools", action="store_true", help="play a pool, with three runs at once")
    parser.add_argument("--queue", choices=("rabbit", "redis"), default="rabbit", help="where the queue is")
    return parser.parse_args()


def play_in_lane(waiting, root, lane, options):
    shared = options.shared
    outcomes = []
    with ExitStack() as stack:
        kinds = {} if shared else _SERVERS[options.queue]
        servers = [stack.enter_context(kind(root / f"{name}-{lane}")) for name, kind in kinds.items()]
        while True:
            try:
                number, schedule = waiting.popleft()
            except IndexError:
                break
            folder = root / f"{number:03}-seed-{schedule.seed}"
            outcome = play_shared(schedule, folder) if shared else play_on(servers, schedule, folder)
            outcomes.append((schedule, outcome))
            report(schedule, outcome, folder)
            if outcome.violations:
                for log in (log for server in servers for log in server.folder.glob("*.log")):
                    shutil.copy(log, folder / f"{log.parent.name}.log")
            else:
                shutil.rmtree(folder)
    for server in servers:
        shutil.rmtree(server.folder)
    return outcomes


def play_on(servers, schedule, folder):
    for server in servers:
        server.start()
    broker, redis = servers[0], servers[-1]
    redis.flush()
    if isinstance(schedule, PoolSchedule):
        return play_pool(schedule, folder, broker, redis)
    if isinstance(schedule, PipelineSchedule):
        return play_pipeline(schedule, folder, broker, redis)
    return play(without_rabbit(schedule) if broker is redis else schedule, folder, broker, redis)


def report(schedule, outcome, folder):
    verdict = "FAILED" if outcome.violations else "ok"
    lines = [f"seed {schedule.seed:<4} {verdict:<6} {outcome.seconds:3.0f}s  {schedule}"]
    if outcome.violations:
        lines += [f"    {kind}: {str(detail)[-1500:]}" for kind, detail in outcome.violations]
        lines += [f"    logs: {folder}", f"    again: add --seed {schedule.seed}"]
    print("\n".join(lines), flush=True)


def print_tally(outcomes, seconds):
    faults = sum((outcome.injected for _, outcome in outcomes), Counter())
    violations = Counter(kind for _, outcome in outcomes for kind, _ in outcome.violations)
    harmless = sum(schedule.harmless for schedule, _ in outcomes)
    shards = sum(schedule.shards for schedule, _ in outcomes)
    print(f"\n{len(outcomes)} schedules ({harmless} allowed no repeat), {shards:,} shards, {seconds:.0f}s")
    for title, counts in (("faults", faults), ("violations", violations)):
        print(f"{counts.total()} {title}")
        for kind, count in sorted(counts.items()):
            print(f"  {count:4} {kind}")
    if failed := sorted(schedule.seed for schedule, outcome in outcomes if outcome.violations):
        print("Failed seeds:", *failed)


def main():
    options, started = parse_options(), time.monotonic()
    logging.getLogger("shardfleet").setLevel(logging.ERROR)
    seeds = options.seed or range(options.first_seed, options.first_seed + options.schedules)
    kinds = {"shared": shared_schedule_for, "pipelines": pipeline_schedule_for, "pools": pool_schedule_for}
    draw = next((draw for kind, draw in kinds.items() if getattr(options, kind)), schedule_for)
    waiting = deque(enumerate(map(draw, seeds)))
    root = Path(tempfile.mkdtemp(prefix="shardfleet-chaos-"))
    with ThreadPoolExecutor(options.lanes) as pool:
        count = min(options.lanes, len(waiting))
        lanes = [pool.submit(play_in_lane, waiting, root, lane, options) for lane in range(count)]
        try:
            outcomes = [outcome for lane in lanes for outcome in lane.result()]
        finally:
            waiting.clear()  # after Ctrl-C, lanes finish their schedule and stop their servers
    print_tally(outcomes, time.monotonic() - started)
    if any(outcome.violations for _, outcome in outcomes):
        return 1
    shutil.rmtree(root)
    return 0


if __name__ == "__main__":
    sys.exit(main())
