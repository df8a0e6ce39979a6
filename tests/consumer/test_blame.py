"""Bad shards, bad hosts and bad recipes are told apart."""

import os
import signal

import psutil
import pytest

from shardfleet.host.processes import is_running
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def test_four_kinds_of_bad_shard_among_forty(project):
    body = """
        if shard.id == "s005.txt":
            raise ValueError("bad header")
        if shard.id == "s015.txt":
            import ctypes
            ctypes.string_at(0)
        if shard.id == "s025.txt":
            import subprocess
            note("child", child=subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
            shard.progress(1)
            time.sleep(600)  # hangs here
        if shard.id == "s035.txt":
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
    """
    shards = project.setup(40, body, consumers=2, max_attempts=2, stall_timeout=1)
    project.cli("run", "run.toml", expect=4)

    status = project.status()
    failures = {failure.shard: failure for failure in status.failures}
    assert {shard: failure.cause for shard, failure in failures.items()} == {
        "s005.txt": "exception", "s015.txt": "crash", "s025.txt": "stall", "s035.txt": "lost",
    }  # fmt: skip
    assert "SIGSEGV" in failures["s015.txt"].error and "string_at" in failures["s015.txt"].log
    assert 'h.py", line' in failures["s025.txt"].log
    assert project.outputs() == [shard for shard in shards if shard not in failures]
    assert status.counts == {"rows": 36}
    assert {row["attempt"] for row in project.notes("start") if row["shard"] not in failures} == {1}
    assert not any(is_running(row["child"]) for row in project.notes("child"))


def test_a_slow_shard_that_advances_is_left_alone_until_shard_timeout(project):
    body = """
        for step in range(25 if shard.id == "s000.txt" else 10**6):
            shard.progress(step)
            time.sleep(0.1)
    """
    project.setup(2, body, consumers=2, max_attempts=1, stall_timeout=1.5, shard_timeout=5)
    project.cli("run", "run.toml", expect=4)
    assert project.outputs() == ["s000.txt"]
    assert [failure.cause for failure in project.status().failures] == ["timeout"]


@pytest.mark.exhaustive
def test_twenty_five_graceful_restarts_charge_nothing(project):
    shards = project.setup(1, "gate()", grace=0, max_attempts=1)
    project.publish()
    consumer = project.consume()
    for restart in range(25):
        os.kill(project.wait_starts(restart + 1)[-1]["consumer"], signal.SIGTERM)
    project.wait_starts(26)
    project.open_gate()
    consumer.finish()
    project.assert_complete(shards)
    assert {row["attempt"] for row in project.notes("start")} == {1}
    assert project.status().retries == {"handed_back": 25}


def test_a_bad_host_is_quarantined_and_no_healthy_shard_is_parked(project):
    body = """
        if os.environ.get("BAD"):
            time.sleep(0.01)
            raise RuntimeError("bad card")
        gate("healthy")
        if shard.id == "s039.txt":
            gate()
    """
    shards = project.setup(40, body, max_attempts=1)
    project.publish()
    healthy = project.consume("--consumers", 4)
    project.wait_starts(4)
    bad = project.consume(env={"BAD": "1"})
    project.wait_starts(4 + 6)
    project.open_gate("healthy")

    def quarantined(status):
        return [one for one in status.consumers if one.state == "quarantined"]

    [first] = quarantined(project.wait_status(quarantined, "a quarantine"))
    assert psutil.Process(first.pid).ppid() == bad.pid and "bad card" in first.detail
    bad.terminate()
    bad.finish(expect=130)
    bad = project.consume(env={"BAD": "1"})
    [second] = quarantined(project.wait_status(quarantined, "the quarantine to hold"))
    assert second.id != first.id and second.failed == 0
    assert "quarantine" in project.cli("status", "out").stdout
    project.open_gate()
    healthy.finish(), bad.finish()
    project.assert_complete(shards)


def test_a_handler_that_fails_everywhere_stops_the_run_and_a_fix_resumes_it(project):
    project.handler('raise KeyError("wrong column")')
    project.configure(input=None, num_shards=4350, consumers=2, retry_delay=5)
    text = project.cli("run", "run.toml", expect=5).stdout
    assert "blocked" in text and "KeyError: 'wrong column'" in text and "Traceback" in text
    assert len(project.starts()) < 100

    project.handler()
    project.cli("run", "run.toml")
    assert project.status().shards.done == 4350
    assert {row["attempt"] for row in project.receipts().values()} == {1}


def test_a_cluster_of_bad_files_at_the_start_does_not_stop_one_consumer(project):
    shards = project.setup(40, 'assert shard.id >= "s015.txt"', max_attempts=2)
    project.cli("run", "run.toml", expect=4)
    assert project.outputs() == shards[15:]
    assert project.status().shards.failed == 15


def test_a_flaky_handler_blames_neither_recipe_nor_host(project):
    shards = project.setup(24, "assert shard.attempt > 1", consumers=2, retry_delay=1)
    project.cli("run", "run.toml")
    project.assert_complete(shards)
    assert "quarantine" not in {event.kind for event in project.status().events}


def test_a_retry_goes_to_another_consumer(project):
    body = """
        if shard.id == "s000.txt" and shard.attempt == 1:
            gate()
            raise OSError
    """
    project.setup(1, body, consumers=2)
    command = project.start("run", "run.toml")
    project.wait_status(
        lambda s: sorted(one.state for one in s.consumers) == ["busy", "idle"], "both consumers"
    )
    project.open_gate()
    command.finish()
    assert len({row["consumer"] for row in project.notes("start")}) == 2


def test_pause_resume_and_cancel(project):
    project.setup(4, "print('working on', shard.id)\ngate(shard.id)")
    command = project.start("run", "run.toml")
    project.wait_starts(1)
    assert "paused" in project.cli("pause", "out").stdout
    project.open_gate("s000.txt")
    status = project.wait_status(lambda s: s.shards.done == 1 and s.consumers[0].holding == 0, "the pause")
    assert status.state == "paused" and len(project.starts()) == 1

    project.cli("resume", "out")
    project.wait_starts(2)
    watcher = project.start("status", "out", "--watch")
    wait_for(lambda: "running" in watcher.text, "a first status")
    project.cli("cancel", "out")
    assert "cancelled" in command.finish(5) and "cancelled" in watcher.finish()
    assert "working on s000.txt" in project.cli("logs", "out", status.consumers[0].id).stdout
    project.cli("run", "run.toml", expect=5)
    assert project.outputs() == ["s000.txt"] and len(project.starts()) == 2


def test_an_engine_that_dies_in_a_living_process_costs_no_shard_an_attempt(project):
    body = """
        calls = globals()["calls"] = globals().get("calls", 0) + 1
        if calls > 8:
            raise RuntimeError("the engine is dead")
    """
    shards = project.setup(20, body, max_attempts=1)
    project.publish()
    project.consume().finish()
    project.assert_complete(shards)


def test_sixty_corrupt_inputs_among_300_do_not_reload_the_model(project):
    project.setup(
        300, 'assert int(shard.id[1:4]) % 10 not in (3, 4), f"{shard.input} is corrupt"', max_attempts=2
    )
    project.publish()
    project.consume().finish(expect=4)
    assert project.status().shards.failed == 60 and len(project.outputs()) == 240
    assert len({row["pid"] for row in project.notes("start")}) == 1


def test_an_output_from_working_code_does_not_vouch_for_broken_code(project):
    project.handler()
    project.configure(input=None, num_shards=2000)
    project.publish(limit=1)
    working = project.consume()
    project.wait_status(lambda status: status.state == "partial", "one output")
    working.terminate(), working.finish(expect=130)

    project.handler('raise KeyError("wrong column")')
    assert "KeyError: 'wrong column'" in project.cli("run", "run.toml", "--keep-changed", expect=5).stdout
    assert len(project.starts()) < 100
