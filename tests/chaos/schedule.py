"""A workload and its faults, drawn from a seed."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

# After these, the design allows no shard to start twice.
HARMLESS = (
    "amqp_cut", "amqp_blackhole", "redis_cut", "redis_blackhole",
    "redis_pause", "redis_restart", "redis_crash", "redis_flush", "redis_rollback",
    "queue_delete", "queue_purge", "duplicates", "malformed", "republish", "monitor_kill",
)  # fmt: skip
BROKER_RESTARTS = ("broker_term", "broker_kill")  # harmless too, and slow
DISRUPTIVE = (
    "consumer_kill", "consumer_term", "consumer_freeze", "handler_kill", "handler_term", "handler_freeze",
    "supervisor_kill", "supervisor_term", "supervisor_freeze", "partition", "output_vanish", "total_loss",
)  # fmt: skip
LEDGER_LOSSES = {"redis_crash", "redis_flush", "redis_rollback", "total_loss"}
MESSAGE_LOSSES = {"queue_delete", "queue_purge", "total_loss"}
HANDLER_DEATHS = {"handler_kill"}


class Fault(NamedTuple):
    kind: str
    at: float  # the share of outputs that exist when it strikes
    seconds: float = 1.0  # until it is undone
    pick: int = 0  # chooses the victim


@dataclass(frozen=True)
class Schedule:
    seed: int
    faults: tuple[Fault, ...]
    shards: int = 16
    shard_seconds: float = 0.3
    long_seconds: float = 0  # for one shard, when set
    raise_once: tuple[int, ...] = ()
    raise_always: tuple[int, ...] = ()
    hosts: int = 2  # supervisors, which have two consumers between them
    monitor: bool = True
    backups: bool = False
    stale_after: float = 3
    concurrency: int = 1
    as_tasks: bool = False
    folders: bool = False

    @property
    def kinds(self):
        return {fault.kind for fault in self.faults}

    @property
    def harmless(self):
        return self.kinds.isdisjoint(DISRUPTIVE) and not self.backups

    @property
    def handler_deaths(self):
        return sum(fault.kind in HANDLER_DEATHS for fault in self.faults)

    @property
    def max_attempts(self):
        """A shard that raises once must survive meeting every handler death too."""
        return 2 + self.handler_deaths

    @property
    def conditions(self):
        """Faults that last for the whole run."""
        present = {
            "monitor_absent": not self.monitor,
            "raise_once": self.raise_once,
            "raise_always": self.raise_always,
            "folders": self.folders,
            "threads": self.concurrency > 1 and not self.as_tasks,
            "tasks": self.concurrency > 1 and self.as_tasks,
        }
        return [name for name, value in present.items() if value]

    def __str__(self):
        faults = [f"{fault.kind}@{fault.at:.0%}/{fault.seconds:g}s" for fault in self.faults]
        return f"{self.shards} shards of {self.shard_seconds:g}s; {' '.join(faults + self.conditions)}"


def without_rabbit(schedule):
    """The same schedule for a queue in Redis, where restarting the broker restarts the ledger too."""
    twins = {"broker_term": "redis_restart", "broker_kill": "redis_crash"}
    faults = tuple(fault._replace(kind=twins.get(fault.kind, fault.kind)) for fault in schedule.faults)
    return replace(schedule, faults=faults)


def schedule_for(seed):
    draw = random.Random(seed)
    harmless, tiny, monitor = draw.random() < 0.4, draw.random() < 0.4, draw.random() < 0.7
    menu = [kind for kind in HARMLESS if monitor or kind != "monitor_kill"]
    kinds = draw.choices(menu if harmless else [*menu, *DISRUPTIVE * 2], k=draw.randint(2, 4))
    if draw.random() < 0.12:
        kinds[draw.randrange(len(kinds))] = draw.choice(BROKER_RESTARTS)
    moments = sorted(round(draw.uniform(0.02, 0.9), 2) for _ in kinds)
    shards = draw.randint(400, 800) if tiny else draw.randint(12, 20)
    # Three bad shards in a row on one seat would rightly cast doubt on the seat.
    once, always = draw.sample(range(shards), 2)
    schedule = Schedule(
        seed=seed,
        faults=tuple(
            Fault(kind, at, draw.choice((0.2, 0.5, 1, 2, 4, 6)), draw.randrange(1000))
            for kind, at in zip(kinds, moments, strict=True)
        ),
        shards=shards,
        shard_seconds=0.002 if tiny else draw.choice((0.2, 0.3, 0.5)),
        long_seconds=draw.choice((0, 0, 5)),
        raise_once=(once,) if draw.random() < 0.4 else (),
        raise_always=(always,) if draw.random() < 0.25 else (),
        hosts=2 if "partition" in kinds else draw.choice((1, 2)),
        monitor=monitor,
        backups=not harmless and draw.random() < 0.6,
        stale_after=3 if harmless else draw.choice((2, 3)),
    )
    concurrency = draw.choice((1, 1, 2, 4))
    more = 1 if tiny else concurrency  # so that the run lasts as long
    as_tasks, folders = draw.random() < 0.5, draw.random() < 0.4
    return replace(
        schedule, shards=shards * more, concurrency=concurrency, as_tasks=as_tasks, folders=folders
    )
