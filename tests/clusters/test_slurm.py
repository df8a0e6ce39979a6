"""`init slurm`, then `sbatch`, on a real Slurm with three nodes."""

import json
import os
import re
import signal
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from shardfleet.host.processes import is_alive
from shardfleet.servers.local.installer import ensure_servers_installed
from tests.support.hosts import record_of
from tests.support.installing import installed
from tests.support.waiting import wait_for

GATED = 'note("where", shard=shard.id, node=os.uname().nodename); print("at", shard.id); gate(shard=shard)'


class Slurm:
    def __init__(self, cluster, project, program):
        self.cluster, self.project, self.program = cluster, project, program

    def login(self, *words, **options):
        return self.cluster.do(
            "exec", *words, cwd=self.project.folder, env=self.project.environment(), **options
        )

    def shardfleet(self, *words):
        return self.login(self.program, *words)

    def submit(self, *options):
        return self.login("sbatch", "--parsable", *options).strip()

    def states(self, job):
        return self.login("squeue", "-h", "-r", "-t", "all", "-o", "%T", "-j", job).split()

    def await_states(self, job, *wanted):
        def reached():
            time.sleep(0.3)  # each look starts several programs
            return set(self.states(job)) <= set(wanted)

        wait_for(reached, f"job {job} to be {wanted}")

    def processes(self):
        """Of shardfleet and its servers, on any node."""
        found = []
        for process in psutil.Process(int((self.cluster.folder / "pid").read_text())).children(
            recursive=True
        ):
            with suppress(psutil.Error):
                if not process.name().startswith(("slurm", "munge", "sleep")) and is_alive(process):
                    found.append(process)
        return found

    def signal_node(self, node, number):
        own = self.cluster.do("node", node, "readlink", "/proc/self/ns/uts").strip()
        for process in self.processes():
            with suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/uts") == own:
                    process.send_signal(number)

    def serving_node(self, other_than=None):
        def find():
            record = record_of(self.project)
            return record and record.endpoint.ready and record.host != other_than and record.host

        return wait_for(find, "a node to serve")


@pytest.fixture
def slurm_with(start_cluster, project_on, tmp_path):
    def start(proctrack, shards, **keys):
        ensure_servers_installed(print)  # the nodes have no internet
        cluster = stack.enter_context(start_cluster("slurm-cluster.sh", "apt-get", PROCTRACK=proctrack))
        # Slurm is to choose addresses, and the nodes share one key as they would through a home folder.
        project.env = {
            "SHARDFLEET_ADDRESS": "",
            "SHARDFLEET_SECRET": "",
            "XDG_CONFIG_HOME": str(tmp_path / "config"),
        }
        names = project.setup(shards, GATED, **keys)
        slurm = Slurm(cluster, project, installed(tmp_path / "venv"))
        assert slurm.shardfleet("init", "slurm").endswith("sbatch run.sbatch\n")
        return slurm, names

    project = project_on(None)
    with ExitStack() as stack:
        yield start
    for log in project.folder.glob("*.log"):
        print(f"--- {log.name}\n{log.read_text()[-3000:]}")


def test_six_tasks_start_each_shard_once_and_afterok_waits_for_the_whole_run(slurm_with):
    slurm, shards = slurm_with("linuxproc", 120)
    project = slurm.project
    array = slurm.submit("--array=0-7", "--cpus-per-task=2", "run.sbatch")  # the last two find no room
    after = slurm.submit(f"--dependency=afterok:{array}", "--wrap", "ls out > after.txt")
    project.wait_starts(6)

    assert {row["node"] for row in project.notes("where")} == {"n1", "n2", "n3"}
    assert len(json.loads(slurm.shardfleet("status", "run.toml", "--json"))["consumers"]) == 6
    assert "at s0" in slurm.shardfleet("logs", "run.toml")
    assert "paused" in slurm.shardfleet("pause", "run.toml")
    assert "running" in slurm.shardfleet("resume", "run.toml")
    slurm.shardfleet("publish", "run.toml")
    assert slurm.states(after) == ["PENDING"]

    project.open_gate()
    slurm.await_states(after, "COMPLETED")
    assert slurm.states(array) == ["COMPLETED"] * 8
    assert "_SUCCESS" in (project.folder / "after.txt").read_text()
    project.assert_complete(shards)
    assert set(project.starts().values()) == {1}
    assert (project.folder / f"run-{array}_7.log").read_text().startswith("run: complete")
    wait_for(lambda: not slurm.processes(), "every process to end")


def test_the_serving_node_is_cut_off_then_frozen_then_killed(slurm_with):
    slurm, shards = slurm_with("linuxproc", 12, stale_after=6)
    project = slurm.project
    array = slurm.submit("--array=0-2", "run.sbatch")
    project.wait_starts(3)

    def all_joined():
        return (record := record_of(project)) and record.endpoint.peers == 2

    def log_texts():
        return "".join(log.read_text() for log in project.folder.glob("run-*.log"))

    first = slurm.serving_node()
    wait_for(all_joined, "all three to be in touch")
    slurm.login("ip", "link", "set", first, "down")
    second = slurm.serving_node(other_than=first)
    wait_for(
        lambda: f"servers on {second} (job" in log_texts(), "the node that is cut off to name the address"
    )
    assert "SHARDFLEET_ADDRESS" in log_texts()
    slurm.login("ip", "link", "set", first, "up")
    wait_for(all_joined, "it to come back")

    slurm.signal_node(second, signal.SIGSTOP)
    third = slurm.serving_node(other_than=second)
    slurm.signal_node(second, signal.SIGCONT)
    wait_for(all_joined, "it to come back")

    slurm.signal_node(third, signal.SIGKILL)
    slurm.serving_node(other_than=third)
    project.open_gate()
    slurm.await_states(array, "COMPLETED", "FAILED")
    assert sorted(slurm.states(array)) == ["COMPLETED", "COMPLETED", "FAILED"]
    project.assert_complete(shards)
    firsts = {row["shard"]: row["node"] for row in reversed(project.notes("where"))}
    assert {firsts[shard] for shard, count in project.starts().items() if count > 1} <= {first, second, third}
    assert {row["attempt"] for row in project.notes("start")} == {1}


@pytest.mark.parametrize("proctrack", ["linuxproc", "cgroup"])
def test_no_way_of_ending_a_job_charges_a_shard_or_leaves_a_process(slurm_with, proctrack):
    slurm, shards = slurm_with(proctrack, 4, grace=1, max_attempts=1)
    project = slurm.project

    def ended_by(state, *command):
        project.wait_starts(ended_by.starts)
        slurm.login(*command)
        slurm.await_states(job, state)
        wait_for(lambda: not slurm.processes(), "every process to end")
        assert record_of(project) is None, "it did not leave in good order"
        ended_by.starts = project.starts().total() + 1

    ended_by.starts = 1
    job = slurm.submit("--array=0", "run.sbatch")
    ended_by("PENDING", "scancel", "--signal=USR1", job)  # the warning of the time limit
    # Slurm refuses a job that starts again in the second in which its credential was revoked.
    slurm.login("scontrol", "update", f"JobId={job}", "StartTime=now+3")
    ended_by("PENDING", "scontrol", "requeue", job)
    slurm.login("scontrol", "update", f"JobId={job}", "StartTime=now+3")
    ended_by("CANCELLED", "scancel", job)

    project.open_gate()
    slurm.await_states(slurm.submit("--array=0", "run.sbatch"), "COMPLETED")
    project.assert_complete(shards)
    assert {row["attempt"] for row in project.notes("start")} == {1}


def test_a_warning_requeues_one_task_alone_and_a_stranger_gets_nothing_from_any_port(slurm_with):
    slurm, shards = slurm_with("linuxproc", 4, grace=1, max_attempts=1)
    project, cluster = slurm.project, slurm.cluster
    job = slurm.submit("--array=0-1", "run.sbatch")
    project.wait_starts(2)

    def answers_of(node, count):
        listening = cluster.do("node", node, "ss", "-Hltnp").splitlines()
        public = [line for line in listening if not re.search(r"127\.0\.0\.1:|\[::1\]|slurm|srun", line)]
        assert len(public) == count and not any("redis" in line for line in public)
        ports = [line.split()[3].rpartition(":")[2] for line in public]
        return slurm.login(sys.executable, Path(__file__).with_name("knock.py"), node, *ports)

    refusals = re.compile(r"b.(|HTTP/1.0 40[03] .*|<!DOCTYPE HTML>.*|-NOAUTH .*|-ERR .*|AMQP.*|\\x15.*).")
    assert all(map(refusals.fullmatch, answers_of(slurm.serving_node(), 3).splitlines()))

    # The last task's own id is the array's.
    slurm.login("scancel", "--signal=USR1", f"{job}_1")
    wait_for(lambda: slurm.states(f"{job}_1") == ["PENDING"], "it to be queued again")
    assert slurm.states(f"{job}_0") == ["RUNNING"]
    project.open_gate()
    slurm.await_states(f"{job}_0", "COMPLETED")
    assert "Restarts=0" in slurm.login("scontrol", "show", "job", f"{job}_0")
    project.assert_complete(shards)

    on_n3 = partial(cluster.do, "node", "n3", slurm.program, "services", env=project.environment())
    on_n3("up", "--public", "n3")
    answers = answers_of("n3", 2)
    on_n3("down")
    assert "-NOAUTH" in answers and all(map(refusals.fullmatch, answers.splitlines()))
