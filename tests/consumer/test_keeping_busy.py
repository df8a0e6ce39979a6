"""No consumer idles while a shard waits, and stragglers are raced."""

import pytest

from shardfleet.host.processes import is_running
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def test_late_consumers_take_the_shards_that_wait_behind_a_busy_one(project):
    shards = project.setup(3, "gate()")
    project.publish()
    first = project.consume()
    project.wait_status(lambda status: status.consumers and status.consumers[0].holding == 2, "look-ahead")
    others = project.consume("--consumers", 2)
    assert len({row["consumer"] for row in project.wait_starts(3)}) == 3
    project.open_gate()
    first.finish(), others.finish()
    project.assert_complete(shards)
    assert set(project.starts().values()) == {1}


def test_a_shard_that_was_handed_back_does_not_wait_behind_a_busy_consumer(project):
    project.setup(2, "gate()", grace=0)
    project.publish()
    preempted = project.consume()
    project.wait_starts(1)
    project.consume()
    project.wait_starts(2)
    preempted.terminate()
    preempted.finish(expect=130)
    project.wait_status(lambda status: status.consumers[0].holding == 2, "it to wait behind the other")
    project.consume()
    assert project.wait_starts(3)[2]["shard"] == "s000.txt"


def test_a_long_shard_inside_a_batch_of_tiny_ones_holds_up_no_other(project):
    project.handler('if shard.id == "shard_00150": gate()')
    project.configure(input=None, num_shards=300)
    project.publish()
    first = project.consume()
    wait_for(lambda: "shard_00150" in project.starts(), "the long shard")
    second = project.consume()
    status = project.wait_status(lambda status: status.shards.done == 299, "all the others")
    assert status.shards.running == 1
    project.open_gate()
    first.finish(), second.finish()
    assert set(project.starts().values()) == {1}


def test_a_backup_wins_and_the_straggler_is_stopped(project):
    body = """
        if os.environ.get("SLOW"):
            gate()
    """
    shards = project.setup(8, body, backups=True)
    project.publish()
    slow = project.consume(env={"SLOW": "1"})
    [straggler] = project.wait_starts(1)
    project.consume().finish()
    slow.finish()
    project.assert_complete(shards)
    assert not is_running(straggler["pid"])
    assert project.starts()["s000.txt"] == 2 and project.status().backups == 1


def test_largest_inputs_go_first(project):
    project.setup(0)
    for name, size in {"a.txt": 1, "b.txt": 300, "c.txt": 20}.items():
        project.write(f"in/{name}", "x" * size)
    project.cli("run", "run.toml")
    assert [row["shard"] for row in project.notes("start")] == ["b.txt", "c.txt", "a.txt"]
