"""A run on one machine needs only Redis."""

import json
from pathlib import Path

import pytest

from shardfleet.servers.local.servers import LocalServers
from tests.support.waiting import wait_for

SECOND_WAITS = 'if shard.id == "s001.txt": gate()'
NO_PROCESSES = """
import atexit
from shardfleet.cli.app import main

def refuse(event, arguments):
    assert event != "subprocess.Popen", arguments

sys.addaudithook(refuse)
atexit.register(lambda: print("Imported:", sorted({"redis", "pika", "rich"} & set(sys.modules))))
main()
"""


@pytest.fixture
def plain(project_on, tmp_path):
    """A project with no servers named or up."""
    project = project_on(None)
    project.env["SHARDFLEET_HOME"] = str(tmp_path / "home")
    yield project
    project.kill_everything()
    local_servers(project).stop(force=True)


def local_servers(project):
    return LocalServers(Path(project.env["SHARDFLEET_HOME"]))


def status(project):
    return json.loads(project.cli("status", "out", "--json").stdout)


def test_other_commands_reach_a_plain_run_and_none_starts_rabbitmq(plain):
    shards = plain.setup(6, SECOND_WAITS, consumers=1)
    first = plain.start("run", "run.toml")
    plain.wait_starts(2)
    assert status(plain)["state"] == "running"

    plain.cli("pause", "out")
    assert status(plain)["state"] == "paused"
    helpers = [plain.start("consume", "run.toml"), plain.start("run", "run.toml")]
    wait_for(lambda: len(status(plain)["consumers"]) == 3, "both to join")
    plain.cli("resume", "out")
    wait_for(lambda: len(plain.outputs()) == 5, "the others to take the rest")
    assert not local_servers(plain).running_state().has_rabbit

    plain.open_gate()
    for command in (first, *helpers):
        command.finish()
    plain.assert_complete(shards)
    assert set(plain.starts().values()) == {1}
    assert local_servers(plain).running_state() is None


@pytest.mark.parametrize("first_on", ["rabbit", "redis"])
def test_a_run_killed_on_one_queue_goes_on_with_the_other(project, first_on):
    """On one Redis, so the ledger of the first is still there."""
    queues = [project.urls, project.urls.with_the_queue_in_redis()]
    before, after = queues if first_on == "rabbit" else reversed(queues)
    shards = project.setup(4, SECOND_WAITS, consumers=1, stale_after=2)
    project.urls = before
    project.start("run", "run.toml")
    project.wait_starts(2)
    wait_for(project.outputs, "the first output")
    project.kill_everything()

    project.urls = after
    project.open_gate()
    project.cli("run", "run.toml")
    project.assert_complete(shards)
    assert project.starts() == {"s000.txt": 1, "s001.txt": 2, "s002.txt": 1, "s003.txt": 1}


@pytest.mark.slow
def test_rabbitmq_can_be_added_beside_a_plain_run(plain):
    shards = plain.setup(3, SECOND_WAITS, consumers=1)
    command = plain.start("run", "run.toml")
    plain.wait_starts(2)

    plain.cli("services", "up")
    assert local_servers(plain).running_state().rabbit_answers()
    assert status(plain)["state"] == "running"
    plain.open_gate()
    command.finish()
    plain.assert_complete(shards)
    assert set(plain.starts().values()) == {1}


def test_a_small_job_has_few_parts_as_planned_and_repeating_it_starts_nothing(plain):
    plain.write("in.jsonl", '{"number": 1}\n' * 1000)
    plain.module('def f(row):\n    return {"double": 2 * row["number"]}')
    plain.configure(input="in.jsonl", each="row", requires={"gpus": 0})
    assert json.loads(plain.cli("plan", "run.toml", "--json").stdout)["shards"]["make"] == 12
    plain.cli("run", "run.toml")
    assert len(plain.outputs()) == 12

    again = plain.script(NO_PROCESSES, "run", "run.toml").finish()
    assert "12/12 shards done" in again
    assert "Imported: []" in again
