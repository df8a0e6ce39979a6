"""Schedules for pipelines, whose steps fan out, drop every row of some parts, fail, and are edited.

A schedule is a few rounds. Each makes an edit, publishes, and lets two hosts with a card each work under faults.
"""

import random
import time
import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

from shardfleet.api.checked_plans import checked_plans
from shardfleet.api.publish import publish_plans
from shardfleet.planning.choices import Choices
from shardfleet.queue.opening import open_broker
from shardfleet.queue.queues import Queues
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.backoff import patiently
from tests.chaos.faults import FAULTS
from tests.chaos.play import END_PATIENCE, Outcome, within
from tests.chaos.schedule import DISRUPTIVE, Fault
from tests.chaos.stage import Host, links_to
from tests.steps.job import STEPS, Job
from tests.support.cards import Cards
from tests.support.project import Project

_KINDS = (
    "amqp_cut", "redis_cut", "redis_pause", "redis_restart", "redis_flush", "queue_purge", "republish",
    "consumer_kill", "consumer_term", "handler_kill", "supervisor_kill", "supervisor_term", "partition", "total_loss",
)  # fmt: skip
EDITS = ("last_step", "first_step", "stricter", "drop_all", "mend", "insert", "delete", "bad_row")
_SHARDS_OF_A_STEP = 6


@dataclass(frozen=True)
class PipelineSchedule:
    seed: int
    rounds: tuple[tuple[str, tuple[Fault, ...]], ...]  # each an edit, and its faults
    shards = len(STEPS) * _SHARDS_OF_A_STEP

    @property
    def harmless(self):
        return all(fault.kind not in DISRUPTIVE for _, faults in self.rounds for fault in faults)

    def __str__(self):
        return "; ".join(" ".join([edit, *(fault.kind for fault in faults)]) for edit, faults in self.rounds)


def pipeline_schedule_for(seed):
    draw = random.Random(f"pipeline {seed}")

    def faults():
        kinds = draw.choices(_KINDS, k=draw.randint(0, 2))
        return tuple(
            Fault(kind, draw.uniform(0, 0.6), draw.choice((0.2, 1, 3)), draw.randrange(1000))
            for kind in kinds
        )

    edits = [draw.choice(("none", "none", "bad_row")), *draw.sample(EDITS, 2)]
    return PipelineSchedule(seed, tuple((edit, faults()) for edit in edits))


class PipelineStage(ExitStack):
    """It has what `faults` needs of a stage."""

    def __init__(self, schedule, folder, rabbit, redis):
        super().__init__()
        self.rabbit, self.redis = rabbit, redis
        self.urls = ServerUrls(rabbit.url, redis.url)
        self.project = Project(folder, self.urls)
        self.project.env["SHARDFLEET_SCRATCH"] = str(folder / "scratch")
        self.job = Job(
            self.project, 4 * _SHARDS_OF_A_STEP, stale_after=3, grace=1, max_attempts=4, orphans="delete"
        )
        for step in self.job.steps.values():
            step["tuning"] = {"seconds": 0.02}
        self.draw = random.Random(schedule.seed)
        self.injected = Counter()
        self.bad_word = None
        self.hosts = self.everyone = [self._host(number) for number in range(2)]
        self.callback(self.project.kill_everything)

    def _host(self, number):
        folder = self.project.folder / f".host-{number}"
        folder.mkdir()
        links = links_to(self.urls, self)
        return Host(self.project, ("consume", "run.toml"), *links, env=Cards(folder, 1).env)

    @property
    def progress(self):
        if all(host.command.poll() is not None for host in self.hosts):
            return 1
        return min(sum(1 for _ in self.project.out.glob("*/data/*")) / PipelineSchedule.shards, 0.99)

    @property
    def queues(self):
        return Queues(self.job.records(self.draw.choice(STEPS)).require_run().run_id)

    def publish(self, **choices):
        with checked_plans(self.project.run, Choices(**choices), import_handler=False) as plans:
            publish_plans(plans, self.urls)

    def delete_queues(self):
        with open_broker(self.urls) as broker:
            for step in STEPS:
                for name in Queues(self.job.records(step).require_run().run_id).arguments:
                    broker.delete(name)

    def edit(self, edit):
        """Make the edit. Returns the step, if any, in which it makes every row's result out of date."""
        job = self.job
        name = self.draw.choice(list(job.files))
        number = self.draw.choice(list(job.files[name]))
        word = f"fresh{self.draw.randrange(10**6)}"
        if edit == "last_step":
            job.relabel(f"{job.long}er")
        elif edit == "first_step":
            job.edit('row["text"]', 'row["text"].strip()')
        elif edit in ("stricter", "drop_all"):
            job.shortest += 1 if edit == "stricter" else 100
        elif edit in ("mend", "bad_row"):
            job.files[name][number] += f" {word}"
        elif edit == "insert":
            job.files[name] = {1000 + number: word} | job.files[name]
        elif edit == "delete":
            del job.files[name]
        if edit == "bad_row":
            self.bad_word = word
            job.marker("fail", "keep", word).touch()
        job.save()
        job.configure()
        return {"last_step": "label", "first_step": "chunk", "stricter": "keep", "drop_all": "keep"}.get(edit)

    def inject(self, fault):
        within(10, lambda: self.progress >= fault.at)
        if self.progress == 1:
            return
        if fault.kind == "republish":
            patiently(self.publish, 60, lambda error: None)
        elif fault.kind == "total_loss":
            self.project.kill_everything()
            self.redis.flush()
            self.delete_queues()
            for host in self.hosts:
                host.start()
        elif FAULTS[fault.kind][0](self, fault) is False:
            return
        self.injected[fault.kind] += 1

    def work(self, faults, **choices):
        self.publish(**choices)
        for host in self.hosts:
            host.start()
        for fault in faults:
            self.inject(fault)
        if not within(2 * END_PATIENCE, lambda: self.progress == 1):
            yield "run did not end", self.project.cli("status", "run.toml").stdout
        for host in self.hosts:
            if host.command.returncode != (4 if self.bad_word else 0):
                yield "consume failed", f"{host.command.log.name}: exit {host.command.returncode}"

    def play_round(self, edit, faults):
        job = self.job
        words_before = {step: self._words_for(step) for step in STEPS} if job.has_success else {}
        edited_step = self.edit(edit)
        self.injected[edit] += edit != "none"
        yield from self.work(faults, redo_changed=True)
        if self.bad_word:
            yield from self._only_descendants_are_held_back()
            job.marker("fail", "keep", self.bad_word).unlink()
            self.bad_word = None
            yield from self.work((), retry_failed=True)

        for step in STEPS:
            if job.rows(step) != job.expected(step):
                yield "wrong rows", step
        if not job.has_success:
            yield "wrong _SUCCESS", "absent"
        if job.project.notes("two models on a card"):
            yield "two models on a card", ""
        calls = Counter((row["step"], row["value"]) for row in job.news("call"))
        for (step, word), count in calls.items():
            is_new = step in (edited_step, "chunk") or word not in words_before.get(step, ())
            if not is_new:
                yield "needless call", (step, word)
            may_repeat = any(fault.kind in DISRUPTIVE for fault in faults) or (step, edit) == (
                "keep",
                "bad_row",
            )
            if count > 1 and not may_repeat:
                yield "repeated call", (step, word)

    def _words_for(self, step):
        source = "chunk" if step in ("chunk", "keep") else "keep"
        return {row["word"] for row in self.job.expected(source)}

    def _only_descendants_are_held_back(self):
        job = self.job
        [shard] = [job.records("keep").failure(key).shard for key in job.records("keep").failure_keys()]
        for step in STEPS[1:]:
            records = job.records(step)
            lacking = {
                one.id for one in records.shards() if f"data/{one.id}.parquet" not in records.outputs()
            }
            if lacking != {shard} or records.summary():
                yield "wrong shards held back", (step, lacking)
        if job.has_success:
            yield "wrong _SUCCESS", "present"


def play_pipeline(schedule, folder, rabbit, redis):
    started, violations = time.monotonic(), []
    with PipelineStage(schedule, folder, rabbit, redis) as stage:
        try:
            for edit, faults in schedule.rounds:
                violations += [] if violations else stage.play_round(edit, faults)
            violations += [
                ("traceback", log.name)
                for log in folder.glob("command-*")
                if has_our_traceback(log.read_text())
            ]
            stage.delete_queues()
        except Exception:
            violations.append(("harness", traceback.format_exc()))
    return Outcome(violations, +stage.injected, time.monotonic() - started)


def has_our_traceback(log):
    """Whether it has a traceback through shardfleet's own code."""
    return any(line.lstrip().startswith("File") and "src/shardfleet/" in line for line in log.splitlines())
