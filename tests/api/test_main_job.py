"""Publish, consume, commit, ack: the ordinary day."""

import hashlib
import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import shardfleet
from shardfleet.queue.base import Outgoing
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.message import MAX_MESSAGE_BYTES
from shardfleet.queue.opening import open_broker
from shardfleet.queue.queues import Queues
from shardfleet.servers.services import variables_for
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]


def dead_letters(project):
    """(reason, body) of each, read with a client of our own."""
    with open_broker(project.urls) as broker:
        connection, queue, found = broker.connect(), Queues(project.run_id).dead, []
        channel = connection.channel()
        for _ in range(broker.depth(queue)):
            found.append(
                connection.call(
                    lambda reply: channel.basic_get(
                        queue, lambda _, __, head, body: reply((head.headers["x-shardfleet-reason"], body))
                    )
                )
            )
        return found


@pytest.mark.every_version
def test_flags_alone_complete_a_run_and_leave_nothing_behind(project):
    shards = project.setup(5)
    result = project.cli("run", "--handler", "h.py:f", "--input", "in/*.txt", "--output", "out")

    project.assert_complete(shards)
    assert "5/5 shards done" in result.stdout and "rows 5" in result.stdout
    receipt = project.receipts()["s000.txt"]
    assert receipt["sha256"] == hashlib.sha256(b"made s000.txt").hexdigest()
    assert receipt["bytes"] == 13 and receipt["consumer"] and receipt["code_hash"] and receipt["gpu"] is None
    assert not list((project.out / "_shardfleet/tmp").iterdir())
    wait_for(lambda: not project.processes(), "every process to end", 5)
    queues = Queues(project.run_id)
    with open_broker(project.urls) as broker, Ledger(project.urls) as ledger:
        assert broker.missing(queues) == list(queues.arguments)
        keys = ledger.command("KEYS", f"shardfleet:{project.run_id}:*")
        assert keys and all(ledger.command("TTL", key) != -1 for key in keys)


@pytest.mark.slow
def test_consumers_share_a_run_under_two_paths(project, tmp_path):
    shards = project.inputs(12)
    project.module("""
        class Model:
            def __init__(self, size, batch):
                note("built", size=size, batch=batch)
            def __call__(self, shard):
                note("start", shard=shard.id)
                gate()
                finish(shard)
    """)
    project.configure(handler="h.py:Model", params={"size": "007"}, tuning={"batch": 2})
    (tmp_path / "elsewhere").symlink_to(project.folder)
    early = project.consume()
    wait_for(lambda: "No run has been published" in early.text, "the consumer to wait")
    published = subprocess.run(
        [sys.executable, ROOT / "producers/publish.py", project.file],
        env=project.environment(), capture_output=True, text=True, check=True,
    )  # fmt: skip
    assert "Queued 12 shards on amqp://" in published.stdout and "***" in published.stdout
    assert "Queued 0 shards" in project.cli("publish", "run.toml").stdout
    late = project.start("consume", tmp_path / "elsewhere/run.toml", "--consumers", 2)

    project.wait_starts(3)
    project.wait_status(lambda status: sum(bool(one.shard) for one in status.consumers) == 3, "three shards")
    status = json.loads(project.cli("status", "out", "--json").stdout)
    assert status["shards"] == {"total": 12, "done": 0, "running": 3, "queued": 9, "failed": 0, "held": 0}
    assert {"id", "host", "pid", "state", "shard", "gpus"} <= status["consumers"][0].keys()
    assert all("run" in psutil.Process(one["pid"]).cmdline() for one in status["consumers"])
    project.open_gate()
    early.finish(), late.finish()

    project.assert_complete(shards)
    assert set(project.starts().values()) == {1}
    assert [(row["size"], row["batch"]) for row in project.notes("built")] == [("007", 2)] * 3


def test_many_tiny_shards_are_each_handled_once(project):
    project.handler()
    project.configure(input=None, num_shards=1500, consumers=2)
    project.cli("run", "run.toml")
    project.assert_complete([f"shard_{n:05}" for n in range(1500)])
    assert set(project.starts().values()) == {1}
    assert project.status().counts == {"rows": 1500}


@pytest.mark.every_version
def test_a_command_gets_names_as_text(project):
    names = ["a b.txt", "$(touch pwned); é.txt", "{output}.txt"]
    for name in names:
        project.write(f"in/{name}", name)
    script = 'printf "%s %s " "$3" "$4" > "$2"; cat "$1" - >> "$2"'
    command = ["sh", "-c", script, "sh", "{input}", "{output}", "{id}", "{level}"]
    project.configure(handler=None, command=command, params={"level": 7}, suffix=".out")
    project.cli("run", "run.toml")
    for name in names:
        assert (project.out / name.replace(".txt", ".out")).read_text() == f"{name} 7 {name}"
    assert not (project.folder / "pwned").exists()


def test_a_failing_shard_is_parked_and_retry_completes_the_run(project):
    body = """
        if shard.id == "s001.txt":
            print("about to divide")
            1 / 0
    """
    shards = project.setup(4, body, retry_delay=0.25)
    project.cli("run", "run.toml", expect=4)

    tries = [row for row in project.notes("start") if row["shard"] == "s001.txt"]
    assert [row["attempt"] for row in tries] == [1, 2, 3]
    assert tries[1]["at"] - tries[0]["at"] >= 0.25 and tries[2]["at"] - tries[1]["at"] >= 0.5
    assert len(project.outputs()) == 3 and not (project.out / "_SUCCESS").exists()
    [(reason, _)] = dead_letters(project)
    assert "ZeroDivisionError" in reason and "about to divide" in reason
    no_servers = {"SHARDFLEET_AMQP_URL": "", "SHARDFLEET_REDIS_URL": ""}
    for env in ({}, no_servers):
        shown = project.cli("status", "out", env=env).stdout
        assert "Traceback" in shown and "1 / 0" in shown and "3 attempts" in shown and "3/4" in shown
    assert "about to divide" in project.cli("logs", "out", "s001.txt").stdout

    project.handler()
    assert "Requeued 1 failed shard" in project.cli("retry", "out").stdout
    assert "h.py:f differs" in project.consume().finish(expect=2)
    project.cli("publish", "run.toml", "--keep-changed")
    project.consume().finish()
    project.assert_complete(shards)
    assert len({row["code_hash"] for row in project.receipts().values()}) == 2


@pytest.mark.slow
def test_checks_missing_outputs_and_permanent_errors(project):
    body = """
        import shardfleet
        shard.count(tokens=150 if shard.id == "s000.txt" else 50, seconds=1)
        if shard.id == "s001.txt":
            return
        if shard.id == "s002.txt":
            raise shardfleet.PermanentError("not audio")
    """
    project.setup(4, body, max_attempts=2, checks={"tokens / seconds": [45, 55]})
    project.cli("run", "run.toml", expect=4)
    status = project.status()
    assert [(one.cause, one.attempts) for one in status.failures] == [
        ("check", 2),
        ("no_output", 2),
        ("permanent", 1),
    ]
    assert "measured 150" in status.failures[0].error
    assert project.outputs() == ["s003.txt"]
    assert status.counts == {"tokens": 50, "seconds": 1, "rows": 1}


def test_invalid_messages_are_dead_lettered_with_their_reason(project):
    import msgpack

    shards = project.setup(2, 'if shard.id == "s001.txt": gate()')
    run_id = project.publish().run_id
    good = {"v": 1, "run": run_id, "id": "s000.txt", "inputs": [], "fields": {}, "generation": 0}
    bodies = {
        b"\xc1 not msgpack": "malformed",
        msgpack.packb([1, 2]): "malformed",
        b"x" * (MAX_MESSAGE_BYTES + 1): "oversized",
        msgpack.packb(good | {"v": 2}): "newer format",
        msgpack.packb(good | {"id": "../escape"}): "leaves the output folder",
        msgpack.packb(good | {"inputs": [["../h.py", 1, "1", None]]}): "leaves the input folder",
        msgpack.packb(good | {"run": "another"}): "another run",
    }
    stranger = msgpack.packb(good | {"id": "stranger"})
    with open_broker(project.urls) as broker:
        queues = Queues(run_id)
        list(broker.publish(Outgoing(queues.work, body) for body in [*bodies, stranger]))
        consumer = project.consume("--consumers", 2)
        wait_for(lambda: broker.depth(queues.dead) == len(bodies) + 1, "the dead letters")
    project.open_gate()
    consumer.finish()

    project.assert_complete(shards)
    reasons = {body: reason for reason, body in dead_letters(project)}
    assert all(words in reasons[body] for body, words in bodies.items()) and "no shard" in reasons[stranger]


@pytest.mark.slow
def test_limit_holds_the_rest_back(project):
    shards = project.setup(6)
    consumer = project.consume()
    assert "2/6 shards done, 4 held back" in project.cli("publish", "run.toml", "--limit", 2, "--wait").stdout
    assert project.outputs() == shards[:2]
    project.cli("publish", "run.toml", "--wait")
    consumer.finish()
    project.assert_complete(shards)


@pytest.mark.every_version
def test_the_python_api(project, monkeypatch):
    shards = project.setup(3)
    for name, value in variables_for(project.urls).items():
        monkeypatch.setenv(name, value)
    run = shardfleet.Run(handler=f"{project.folder}/h.py:f", input=project.folder / "in", output=project.out)
    assert shardfleet.status(run).state == "unpublished"
    assert shardfleet.publish(run).shards.queued == 3
    result = shardfleet.execute(run)
    assert (result.state, result.counts, result["shards"]["done"]) == ("complete", {"rows": 3}, 3)
    assert shardfleet.status(project.out).state == "complete"
    project.assert_complete(shards)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_hands_back_and_charges_nothing(project, number):
    shards = project.setup(3, 'if shard.id == "s001.txt": gate()', grace=0.2)
    command = project.start("run", "run.toml")
    project.wait_starts(2)
    os.killpg(command.pid, number)
    assert "Traceback" not in command.finish(130)
    wait_for(lambda: not project.processes(), "every process to end", 5)

    project.open_gate()
    project.cli("run", "run.toml")
    project.assert_complete(shards)
    assert project.starts() == {"s000.txt": 1, "s001.txt": 2, "s002.txt": 1}
    assert {row["attempt"] for row in project.notes("start")} == {1}


@pytest.mark.every_version
def test_sigterm_lets_the_running_shard_finish_within_grace(project):
    project.setup(3, "gate()", grace=60)
    project.publish()
    consumer = project.consume()
    project.wait_starts(1)
    consumer.terminate()
    project.wait_status(lambda status: status.consumers[0].state == "stopping", "the consumer to be stopping")
    project.open_gate()
    consumer.finish(expect=130)
    assert project.outputs() == ["s000.txt"] and len(project.starts()) == 1


def test_nothing_outlives_a_killed_command(project):
    body = """
        import subprocess
        subprocess.Popen(["sleep", "600"])
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        note("spawned")
        gate()
    """
    project.setup(1, body)
    command = project.start("run", "run.toml")
    wait_for(lambda: project.notes("spawned"), "the handler's children")
    command.kill()
    wait_for(lambda: not project.processes(), "every process to end", 20)
    assert project.outputs() == []


@pytest.mark.every_version
def test_a_terminal_gets_a_bar_that_names_cannot_steer(project):
    project.setup(3, 'shard.progress(1, 2)\nif shard.id == "s002.txt": gate()', name="[red]x\x1b]0;title\x07")
    ours, theirs = pty.openpty()
    command = subprocess.Popen(
        [sys.executable, "-m", "shardfleet", "run", project.file],
        env=project.environment({"TERM": "xterm", "COLUMNS": "120"}), stdout=theirs, stderr=theirs,
    )  # fmt: skip
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
            if b"ETA" in screen:
                project.open_gate()
    os.close(ours)
    assert command.wait() == 0
    assert "━".encode() in screen and b"shards/" in screen and b"[red]x" in screen
    assert b"\x1b]0;title" not in screen


@pytest.mark.slow
def test_forever_serves_one_run_after_another(project):
    import shutil

    shards = project.setup(2)
    consumer = project.consume("--forever")
    for version in ("1", "2"):
        shutil.rmtree(project.out, ignore_errors=True)
        project.configure(recipe_version=version)
        project.publish()
        project.wait_status(lambda status: status.ended and not status.consumers, "the run to end")
        project.assert_complete(shards)
    consumer.terminate()
    consumer.finish()
