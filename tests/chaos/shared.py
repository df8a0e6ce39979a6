"""Schedules for `run --share`, in which the faults aim at whichever host is serving."""

import random
import signal
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.chaos import handler, promises
from tests.chaos.play import END_PATIENCE, Outcome, within
from tests.chaos.schedule import Fault, Schedule
from tests.chaos.watcher import Watcher
from tests.support.hosts import Host, record_of
from tests.support.project import Project
from tests.support.waiting import wait_for


def _restart(host, fault):
    host.command.wait(60)
    time.sleep(fault.seconds / 2)
    host.start()


def _kill(host, fault):
    host.kill()
    _restart(host, fault)


def _signal_command(number):
    return lambda host, fault: (host.command.send_signal(number), _restart(host, fault))


def _freeze(only):
    def freeze(host, fault):
        host.send(signal.SIGSTOP, only)
        time.sleep(fault.seconds)
        host.send(signal.SIGCONT, only)

    return freeze


FAULTS = {
    "server_host_kill": _kill,
    "server_host_freeze": _freeze(""),
    "server_command_kill": _signal_command(signal.SIGKILL),
    "server_command_term": _signal_command(signal.SIGTERM),
    "server_command_usr1": _signal_command(signal.SIGUSR1),
    "server_redis_freeze": _freeze("redis"),
    "server_redis_kill": lambda host, fault: host.send(signal.SIGKILL, "redis"),
    "joiner_kill": _kill,
}


def shared_schedule_for(seed):
    draw = random.Random(f"shared {seed}")
    kinds = draw.choices([*FAULTS, "server_host_kill", "server_host_freeze"], k=draw.choice((1, 1, 2)))
    moments = sorted(round(draw.uniform(0.02, 0.7), 2) for _ in kinds)
    faults = [
        Fault(kind, at, draw.choice((1, 6, 8) if "freeze" in kind else (0.2, 2, 6)), draw.randrange(1000))
        for kind, at in zip(kinds, moments, strict=True)
    ]
    tiny = draw.random() < 0.3
    return Schedule(
        seed,
        tuple(faults),
        shards=draw.randint(300, 500) if tiny else draw.randint(20, 30),
        shard_seconds=0.02 if tiny else 0.4,
        long_seconds=draw.choice((0, 5)),
        hosts=draw.choice((2, 2, 3)),
        stale_after=4,
        folders=draw.random() < 0.3,
    )


class SharedStage:
    def __init__(self, schedule, folder):
        self.schedule, self.project = schedule, Project(folder, None)
        self.shards = self.project.inputs(schedule.shards)
        self.raise_once, self.raise_always = [], []
        self.injected, self.victims, self.hosts = Counter(), set(), []

    def begin(self):
        project, schedule = self.project, self.schedule
        project.env |= {
            "SHARDFLEET_SECRET": f"the secret of seed {schedule.seed}",
            "SHARDFLEET_ADDRESS": "127.0.0.1",
        }
        project.env["SHARDFLEET_SCRATCH"] = str(project.folder / "scratch")
        project.write("h.py", Path(handler.__file__).read_text())
        long = {self.shards[len(self.shards) // 3]: schedule.long_seconds} if schedule.long_seconds else {}
        params = {"folder": str(project.folder), "seconds": schedule.shard_seconds, "long_seconds": long}
        project.configure(
            handler="h.py:handle", writes="folder" if schedule.folders else "file", suffix=".txt",
            requires={"gpus": 0}, stale_after=schedule.stale_after, grace=1,
            params=params | {"raise_once": [], "raise_always": []},
        )  # fmt: skip
        project.out.mkdir()
        self.watcher = Watcher(project.out, None, schedule.shards)
        self.hosts = [Host(project, number, "--share") for number in range(schedule.hosts)]

    def inject(self, fault):
        def target():
            record = record_of(self.project)
            live = [host for host in self.hosts if host.command.poll() is None]
            wanted = [
                one for one in live if record and (one.command.pid == record.pid) != ("joiner" in fault.kind)
            ]
            return wanted and wanted[fault.pick % len(wanted)]

        def progress():
            return len(self.watcher.first_seen) / len(self.shards)

        wait_for(lambda: progress() >= fault.at, f"the moment for {fault.kind}", END_PATIENCE)
        if (host := within(20, lambda: progress() == 1 or target())) not in (True, False):
            self.victims.add(host.home)
            self.injected[fault.kind] += 1
            FAULTS[fault.kind](host, fault)

    def violations(self):
        if not within(END_PATIENCE, lambda: all(host.command.poll() is not None for host in self.hosts)):
            yield "run did not end", f"{len(self.watcher.first_seen)} of {len(self.shards)} outputs"
            return
        self.watcher.look()
        outputs = {name: handler.bytes_of(self.project.out / name) for name in self.project.outputs()}
        yield from promises.one_whole_output_per_shard(self, outputs)
        yield from promises.right_thing_is_blamed(self)
        yield from promises.numbers_were_measured(self, outputs, None)
        if not (self.project.out / "_SUCCESS").exists():
            yield "wrong _SUCCESS", "absent"
        for host in self.hosts:
            if host.command.returncode != 0:
                yield "run failed", f"{host.command.log.name}: exit {host.command.returncode}"
            if not within(30, lambda host=host: not host.processes()):
                yield "process left", [process.cmdline() for process in host.processes()]
        for log in self.project.folder.glob("command-*.log"):
            if "Traceback" in log.read_text():
                yield "traceback", log.name
        safe = Counter(row["shard"] for row in self.project.notes("start") if row["home"] not in self.victims)
        if repeated := [shard for shard, count in safe.items() if count > 1]:
            yield "healthy host's shard repeated", repeated


def play_shared(schedule, folder):
    started, stage, violations = time.monotonic(), SharedStage(schedule, folder), []
    try:
        stage.begin()
        with stage.watcher:
            for fault in schedule.faults:
                stage.inject(fault)
            violations += stage.violations()
        violations += stage.watcher.violations.items()
    except Exception:
        violations.append(("harness", traceback.format_exc()))
    for host in stage.hosts:
        with suppress(AssertionError):
            host.kill()
    return Outcome(violations, stage.injected + Counter(schedule.conditions), time.monotonic() - started)
