"""Schedules for a pool. Three hosts with a card each serve shards, rows and a pipeline, which are published once.

Nobody publishes again, and no monitor runs, so whatever the servers lose has to be brought back by the hosts.
"""

import random
import shutil
import time
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import psutil

from shardfleet.output.pipeline import served_records
from shardfleet.queue.opening import open_broker
from shardfleet.queue.queues import Queues
from shardfleet.queue.urls import ServerUrls
from tests.chaos.faults import FAULTS
from tests.chaos.pipelines import has_our_traceback
from tests.chaos.play import END_PATIENCE, Outcome, within
from tests.chaos.schedule import DISRUPTIVE, Fault
from tests.chaos.stage import Host, links_to
from tests.pool.team import Team
from tests.support.project import Project

_KINDS = (
    "amqp_cut", "redis_cut", "redis_pause", "redis_restart", "redis_flush", "redis_rollback", "queue_delete",
    "consumer_kill", "handler_kill", "supervisor_kill", "supervisor_term", "partition",
    "servers_lost", "servers_lost", "host_lost", "host_lost", "total_loss",
)  # fmt: skip
_SHARDS = 12
_ROWS = 3 * _SHARDS

_OF_SHARDS = """
def f(shard):
    import tiny
    note("call", job=JOB, item=shard.id, attempt=shard.attempt)
    time.sleep(0.6)
    shard.output.write_text(f"{shard.id} {tiny.VERSION}")
"""
_OF_ROWS = """
def f(row):
    import tiny
    note("call", job=JOB, item=f"{row['n']} {row.get('seen', '')}", attempt=1)
    time.sleep(0.15)
    return {"seen": row.get("seen", "") + tiny.VERSION}
"""


@dataclass(frozen=True)
class PoolSchedule:
    seed: int
    priorities: tuple[int, int, int]
    faults: tuple[Fault, ...]
    shards = 4 * _SHARDS

    @property
    def harmless(self):
        return all(fault.kind not in (*DISRUPTIVE, "host_lost") for fault in self.faults)

    def __str__(self):
        return f"priorities {self.priorities}: {' '.join(fault.kind for fault in self.faults)}"


def pool_schedule_for(seed):
    draw = random.Random(f"pool {seed}")
    moments = sorted(draw.uniform(0.02, 0.8) for _ in range(draw.randint(2, 4)))
    faults = [
        Fault(draw.choice(_KINDS), at, draw.choice((0.2, 1, 3)), draw.randrange(1000)) for at in moments
    ]
    return PoolSchedule(seed, tuple(draw.choices((0, 0, 1), k=3)), tuple(faults))


class PoolStage(ExitStack):
    """It has what `faults` needs of a stage."""

    def __init__(self, schedule, folder, rabbit, redis):
        super().__init__()
        self.rabbit, self.redis = rabbit, redis
        self.urls = ServerUrls(rabbit.url, redis.url)
        self.project = Project(folder, self.urls)
        self.project.env |= {"SHARDFLEET_SECRET": "the schedules' own secret", "TMPDIR": str(folder)}
        self.team = Team(self.project)
        self.draw = random.Random(schedule.seed)
        self.injected = Counter()
        self.hosts = self.everyone = [self._host(number) for number in range(3)]
        self.callback(self.project.kill_everything)
        self.jobs = self._jobs(schedule.priorities)

    def _host(self, number):
        variables = self.team.cards(1).env | {"XDG_CACHE_HOME": str(self.team.cache / str(number))}
        words = ("consume", "--pool", self.team.pool)
        return Host(self.project, words, *links_to(self.urls, self), env=variables)

    def _jobs(self, priorities):
        for version in "123":
            self.team.packages.wheel("tiny", version)
        self.project.write("rows.jsonl", "".join(f'{{"n": {number}}}\n' for number in range(_ROWS)))
        rows = {"each": "row", "suffix": ".jsonl", "input": "../rows.jsonl", "rows": {"per_shard": 3}}
        steps = {"a": {"handler": "h.py:f"}, "b": {"handler": "h.py:f"}}
        kinds = {
            "shards": (_OF_SHARDS, {"num_shards": _SHARDS}),
            "rows": (_OF_ROWS, rows),
            "pipeline": (_OF_ROWS, rows | {"steps": steps}),
        }
        patience = {"stale_after": 3, "grace": 1, "max_attempts": 6}
        return [
            self.team.job(
                name, source, dependencies=[f"tiny=={at + 1}"], priority=priorities[at], **keys, **patience
            )
            for at, (name, (source, keys)) in enumerate(kinds.items())
        ]

    @property
    def progress(self):
        if all((job.out / "_SUCCESS").exists() for job in self.jobs):
            return 1
        return min(len(self.project.notes("call")) / (_SHARDS + 3 * _ROWS), 0.99)

    def _all_queues(self):
        return [
            Queues(step.require_run().run_id) for job in self.jobs for step in served_records(job.records)
        ]

    @property
    def queues(self):
        return self.draw.choice(self._all_queues())

    def lose_servers(self):
        self.redis.flush()
        with open_broker(self.urls) as broker:
            for name in (name for queues in self._all_queues() for name in queues.arguments):
                broker.delete(name)

    def lose_host(self, number):
        """With its disk, as when a pod is replaced."""
        host = self.hosts[number]
        with suppress(psutil.Error):
            root = psutil.Process(host.command.pid)
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.Error):
                    process.kill()
        host.command.wait()
        shutil.rmtree(self.team.cache / str(number), ignore_errors=True)
        host.start()

    def inject(self, fault):
        within(30, lambda: self.progress >= fault.at)
        if self.progress == 1:
            return
        if fault.kind in ("servers_lost", "total_loss", "redis_flush", "redis_rollback"):
            # The promise holds while some host has seen the ticket.
            within(30, lambda: self.progress == 1 or self._are_all_remembered())
        if fault.kind == "servers_lost":
            self.lose_servers()
        elif fault.kind == "host_lost":
            self.lose_host(fault.pick % len(self.hosts))
        elif fault.kind == "total_loss":
            self.project.kill_everything()
            self.lose_servers()
            for host in self.hosts:
                host.start()
        elif FAULTS[fault.kind][0](self, fault) is False:
            return
        self.injected[fault.kind] += 1

    def _are_all_remembered(self):
        files = Counter(file.name for file in self.team.cache.glob("*/shardfleet/pool/tickets/*/*.json"))
        open_jobs = [job for job in self.jobs if not (job.out / "_SUCCESS").exists()]
        return sum(count == len(self.hosts) for count in files.values()) >= len(open_jobs)

    def play(self, schedule):
        for host in self.hosts:
            host.start()
        for job in self.jobs:
            self.project.cli("publish", job.file)
            shutil.rmtree(job.folder)
        for fault in schedule.faults:
            self.inject(fault)
        if not within(2 * END_PATIENCE, lambda: self.progress == 1):
            yield "runs did not end", self.project.cli("status").stdout
            return
        yield from self._check(schedule)

    def _check(self, schedule):
        shards, rows, pipeline = self.jobs
        made = sorted(shards.records.store.read(name).decode() for name in shards.records.outputs())
        if made != [f"shard_{number:05} 1" for number in range(_SHARDS)]:
            yield "wrong outputs", made
        for found, seen in ((rows.rows(), "2"), (pipeline.rows("b"), "33")):
            if found != [{"n": number, "seen": seen} for number in range(_ROWS)]:
                yield "wrong rows", found
        calls = shards.notes("call")
        if schedule.harmless and (len(calls) > _SHARDS or any(call["attempt"] > 1 for call in calls)):
            yield "repeated shard", calls
        for host in self.hosts:
            if host.command.poll() is not None:
                yield "host ended", host.command.log.name


def play_pool(schedule, folder, rabbit, redis):
    started, violations = time.monotonic(), []
    with PoolStage(schedule, folder, rabbit, redis) as stage:
        try:
            violations += stage.play(schedule)
            violations += [
                ("traceback", log.name)
                for log in folder.glob("command-*")
                if has_our_traceback(log.read_text())
            ]
        except Exception:
            violations.append(("harness", traceback.format_exc()))
    return Outcome(violations, stage.injected, time.monotonic() - started)
