"""Mending a handler and trying again, in one command."""

import signal

import pytest

from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.queues import Queues
from shardfleet.storage import open_store
from tests.support.fuse import COMMAND, FUSE
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.slow

TAGGED = "def f(shard, tag, batch=1): shard.output.write_text(tag)"


def test_limit_and_retry_failed(project):
    shards = project.setup(4, 'assert shard.id != "s001.txt" or (HERE / "mended").exists()', max_attempts=1)
    assert "partial" in project.cli("run", "run.toml", "--limit", "1").stdout
    assert project.outputs() == ["s000.txt"] and not (project.out / "_SUCCESS").exists()
    project.cli("run", "run.toml", "--limit", "2", expect=4)
    summary = project.cli("run", "run.toml", expect=4).stdout
    project.write("mended", "")
    project.follow(summary)
    project.assert_complete(shards)


def test_a_run_with_no_outputs_takes_another_recipe(project):
    project.inputs(2)
    project.module('def f(shard, tag): assert tag == "right"; shard.output.write_text(tag)')
    project.configure(params={"tag": "wrong"}, max_attempts=1)
    project.cli("run", "run.toml", expect=4)
    project.cli("run", "run.toml", "--param", "tag=right")
    assert set(project.contents().values()) == {"right"}


def test_overwrite_deletes_only_what_shardfleet_made(project, place):
    project.inputs(3)
    project.module(TAGGED)
    project.configure(params={"tag": "old"}, tuning={"batch": 8}, output=f"{place}/out")
    store = open_store(f"{place}/out")
    store.prepare()
    theirs = {"README.md": "mine", "plots/loss.png": "mine", "s001.txt": "adopted"}
    for name, text in theirs.items():
        store.write(name, text.encode())
    assert "deletes only what it made" in project.cli("run", "run.toml", "--redo-changed", expect=2).stderr
    project.follow(project.cli("run", "run.toml", expect=2).stderr)
    receipt = project.receipts()["s000.txt"]
    assert (receipt["tuning"], receipt["gpu_model"]) == ({"batch": 8}, None)

    project.cli("run", "run.toml", "--param", "tag=a b", "--suffix", ".out", "--overwrite")
    assert project.contents() == theirs | {f"s00{n}.out": "a b" for n in range(3)}


def test_a_kill_at_any_step_of_overwrite_leaves_no_success_and_no_mix(project, place):
    project.inputs(2)
    project.module(TAGGED)
    project.configure(params={"tag": "0"}, output=f"{place}/out")
    project.cli("run", "run.toml")
    for step in range(2, 40, 3):
        before = project.contents()
        project.configure(params={"tag": str(step)})
        command = project.script(FUSE + COMMAND, step, "run", "run.toml", "--overwrite")
        if command.wait(PATIENCE) == 0:
            break
        assert command.returncode == -signal.SIGKILL, command.text
        project.kill_everything()
        project.break_lock()
        tag = project.records.require_run().recipe["params"]["tag"]
        assert set(project.contents().values()) <= {tag} and project.records.summary() is None
        assert project.contents().items() <= before.items() or tag == str(step)
    else:
        pytest.fail("The command never ran to its end.")
    assert step > 8 and set(project.contents().values()) == {str(step)}


def test_after_ctrl_c_the_run_is_incomplete_and_the_next_command_has_its_own_events(project):
    project.setup(2, "gate(shard=shard)", grace=0)
    command = project.start("run", "run.toml")
    project.wait_starts(1)
    project.cli("pause", "out")
    project.cli("resume", "out")
    assert project.status().events
    command.send_signal(signal.SIGINT)
    command.finish(expect=130)
    earlier = project.status().events
    assert "incomplete" in project.cli("status", "out").stdout

    project.open_gate()
    project.cli("run", "run.toml")
    assert not [event for event in project.status().events if event in earlier]


def test_an_abandoned_runs_keys_and_queues_expire(project):
    project.setup(2)
    run_id = project.publish().run_id
    with Ledger(project.urls) as server:
        keys = server.command("KEYS", f"shardfleet:{run_id}:*")
        assert keys and all(0 < server.command("TTL", key) <= 8 * 86400 for key in keys)
    assert all(arguments["x-expires"] > 0 for arguments in Queues(run_id).arguments.values())


def test_hints_for_small_slips(project):
    project.setup(1, checks={"errors": [0, 0]})
    assert "count(errors=0)" in project.cli("try", "run.toml", expect=4).stderr
    project.configure(handler=None, checks=None, command=["sort", "{input}", ">", "{output}"])
    assert "no shell" in project.cli("try", "run.toml", expect=2).stderr


def test_a_progress_bar_does_not_flood_the_terminal(project):
    project.setup(1, "from tqdm import tqdm\nfor _ in tqdm(range(500), mininterval=0, miniters=1): pass")
    text = project.cli("run", "run.toml").stderr
    assert "500/500" in text and text.count("/500") < 10
