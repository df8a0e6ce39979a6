"""The last release's own code begins a run, or shares one, and today's code sees it through."""

import json
from pathlib import Path

import pytest

import shardfleet
from shardfleet.broker.client import Broker
from shardfleet.broker.queues import Queues
from tests.support.release import release_or_skip
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

TODAY = {"PYTHONPATH": str(Path(shardfleet.__file__).parents[1])}

# A handler process is started by its consumer, so it has that consumer's code.
NOTE_THE_CODE = """
import shardfleet
note("ran", shard=shard.id, attempt=shard.attempt, code=str(Path(shardfleet.__file__).parents[1]))
"""

FAIL_ONE_AND_CHECKPOINT_ONE = """
if shard.id == "s001.txt" and shard.attempt == 1:
    raise RuntimeError("the first attempt fails")
if shard.checkpoint:
    note("resumed", shard=shard.id, saved=shard.checkpoint.read_text())
    shard.output.write_text(f"made {shard.id}")  # its row was counted before the checkpoint
    return
if shard.id == "s003.txt":
    shard.count(rows=1)
    (shard.scratch / "state").write_text("half")
    shard.save_checkpoint(shard.scratch / "state")
    note("saved")
    gate("never")
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return release_or_skip(tmp_path_factory.mktemp("release"))


def attempts_by(project, code):
    rows = project.notes("ran")
    return sorted((row["shard"], row["attempt"]) for row in rows if row["code"] == code["PYTHONPATH"])


def waiting_messages(project):
    with Broker(project.urls) as broker:
        depths = broker.depths(Queues(project.run_id))
    return depths["work"] + depths["delayed"]


def assert_sound(project, shards):
    project.assert_complete(shards)
    status = json.loads(project.cli("status", "out", "--json", env=TODAY).stdout)
    assert (status["state"], status["counts"], status["dead_letters"]) == (
        "complete",
        {"rows": len(shards)},
        0,
    )
    assert status["shards"]["done"] == status["shards"]["total"] == len(shards)
    assert project.cli("verify", "out", env=TODAY).stdout == f"{len(shards)} outputs verified\n"


def test_plain_consume_finishes_a_run_that_the_release_left_half_done(project, release):
    # The retry joins the back of the queue, so the one consumer stops at s003 before it gets there.
    shards = project.setup(
        8, NOTE_THE_CODE + FAIL_ONE_AND_CHECKPOINT_ONE, consumers=1, retry_delay=1, grace=0
    )
    project.cli("publish", "run.toml", env=release)
    old = project.consume(env=release)
    wait_for(lambda: project.notes("saved"), "the checkpoint")
    project.wait_status(lambda status: status.shards.done == 2 and status.retries, "two outputs and a charge")
    old.terminate()
    old.finish()

    assert attempts_by(project, release) == [(shard, 1) for shard in shards[:4]]
    assert project.outputs() == ["s000.txt", "s002.txt"]
    assert project.status().retries == {"exception": 1, "handed_back": 1}
    wait_for(lambda: waiting_messages(project) == 6, "the release's six messages to wait in the queues")

    project.consume(env=TODAY).finish()

    assert attempts_by(project, TODAY) == [("s001.txt", 2), *((shard, 1) for shard in shards[3:])]
    assert [(row["shard"], row["saved"]) for row in project.notes("resumed")] == [("s003.txt", "half")]
    assert project.status().retries == {"exception": 1, "handed_back": 1}
    assert_sound(project, shards)


@pytest.mark.parametrize("publisher", ["release", "today"])
def test_the_release_and_today_share_a_run(project, release, publisher):
    shards = project.setup(8, NOTE_THE_CODE + "gate()", consumers=1)
    project.cli("publish", "run.toml", env=release if publisher == "release" else TODAY)
    commands = [project.consume(env=code) for code in (release, TODAY)]
    wait_for(lambda: attempts_by(project, release) and attempts_by(project, TODAY), "each to start a shard")
    project.wait_status(
        lambda status: sum(bool(one.shard) for one in status.consumers) == 2, "both to say so"
    )

    status = json.loads(project.cli("status", "out", "--json", env=TODAY).stdout)
    assert {(one["pid"], one["shard"], one["state"]) for one in status["consumers"]} == {
        (row["consumer"], row["shard"], "busy") for row in project.notes("ran")
    }
    text = project.cli("status", "out", env=TODAY).stdout
    assert all(one["id"] in text for one in status["consumers"])

    project.open_gate()
    for command in commands:
        command.finish()
    assert sorted(attempts_by(project, release) + attempts_by(project, TODAY)) == [(one, 1) for one in shards]
    assert len({receipt["consumer"] for receipt in project.receipts().values()}) == 2
    assert_sound(project, shards)


def test_a_manifest_that_the_release_began_keeps_its_naming_rule(project, release):
    project.setup(0, input=None, manifest="rows.csv", suffix=".json")
    project.write("rows.csv", "id\ntalk.v1.2\n")
    project.cli("run", "run.toml", env=release)
    project.write("rows.csv", "id\ntalk.v1.2\nsong.v3.4\n")
    project.cli("run", "run.toml")
    assert project.outputs() == ["song.v3.json", "talk.v1.json"] and set(project.starts().values()) == {1}
    project.cli("run", "run.toml", "--overwrite")
    assert project.outputs() == ["song.v3.4.json", "talk.v1.2.json"]
