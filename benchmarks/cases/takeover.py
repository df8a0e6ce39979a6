"""What hosts that share a run lose when the one with the servers goes."""

import signal
from collections import Counter
from itertools import pairwise

from benchmarks.bench import PATIENCE, Bench
from benchmarks.results import Result, Row
from tests.support.hosts import Host, serving
from tests.support.waiting import wait_for

_MARGIN = 20
_SHARD_SECONDS = 2
_HANDLER = f'note("where", shard=shard.id, home=os.environ["SHARDFLEET_HOME"]); time.sleep({_SHARD_SECONDS})'


def measure(bench: Bench) -> Result:
    hosts, stale_after = bench.scaled((8, 30), (2, 6))
    trials = {fault: _trial(bench, fault, hosts, stale_after) for fault in ("killed", "frozen")}
    lost = {fault: [seconds] for fault, (seconds, _) in trials.items()}
    repeats = {fault: [count] for fault, (_, count) in trials.items()}
    most = stale_after + _MARGIN
    return Result(
        f"{hosts} hosts start `run --share` in the same second, on shards that sleep for "
        f"{_SHARD_SECONDS} s, with stale_after = {stale_after}. Once all are at work, every process of the serving "
        "host is killed, or frozen until the others are at work again. The loss is any other host's longest pause.",
        [
            Row("Time lost, s", lost, f"at most {most}", max(map(max, lost.values())) <= most),
            Row("Other hosts' shards repeated", repeats, "none", not any(map(any, repeats.values()))),
        ],
    )


def _trial(bench: Bench, fault: str, count: int, stale_after: int) -> tuple[float, float]:
    with bench.project() as project:
        project.urls = None
        project.env |= {"SHARDFLEET_SECRET": "the benchmark's own secret", "SHARDFLEET_ADDRESS": "127.0.0.1"}
        shards = project.setup(20 * count, _HANDLER, stale_after=stale_after)
        hosts = [Host(project, number, "--share") for number in range(count)]
        try:
            wait_for(
                lambda: len({row["home"] for row in project.notes("where")}) == count, "all to work", PATIENCE
            )
            server, before = serving(project, hosts), len(project.notes("where"))
            others = [host for host in hosts if host is not server]
            server.send(signal.SIGSTOP)
            if fault == "killed":
                # Its command stays frozen, or the others, being on this machine, would see at once that it has gone.
                for process in server.processes():
                    if process.pid != server.command.pid:
                        process.kill()
            wait_for(lambda: len(project.notes("where")) > before + 3 * count, "work to go on", PATIENCE)
            server.send(signal.SIGCONT if fault == "frozen" else signal.SIGKILL)
            for host in hosts if fault == "frozen" else others:
                host.command.finish(timeout=PATIENCE)
        finally:
            for host in hosts:
                host.kill()
        project.assert_complete(shards)
        rows = [row for row in project.notes("where") if row["home"] != server.home]
        pauses = [
            later["at"] - earlier["at"] - _SHARD_SECONDS
            for host in others
            for earlier, later in pairwise(row for row in rows if row["home"] == host.home)
        ]
        project.file.unlink()  # it has no queues on the benchmark's servers
    return max(pauses), sum(starts - 1 for starts in Counter(row["shard"] for row in rows).values())
