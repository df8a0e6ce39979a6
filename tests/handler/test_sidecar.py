"""A real server beside the handler."""

import os
import signal
import sys

import pytest

from shardfleet import ShardfleetError
from shardfleet.consumer.edges.handler_process import check_handler
from tests.support.waiting import wait_for

SERVER = [sys.executable, "-m", "http.server", "{port}", "--bind", "127.0.0.1", "--directory", "{folder}"]
FETCH = """
    from urllib.request import ProxyHandler, build_opener
    if shard.id == "s002.txt":
        gate()
    with build_opener(ProxyHandler({})).open(f"{os.environ['SHARDFLEET_SIDECAR_URL']}/{shard.id}") as answer:
        assert answer.read() == shard.input.read_bytes()
"""


def set_up(project, shards, command=SERVER, **keys):
    return project.setup(
        shards, FETCH, sidecar={"command": command, "ready": "/s000.txt"}, params={"folder": "in"}, **keys
    )


def sidecars(project):
    return [process for process in project.processes() if "http.server" in process.cmdline()]


@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_sidecar_that_is_killed_is_replaced_and_no_shard_pays(project, concurrency):
    shards = set_up(project, 6, max_attempts=1, concurrency=concurrency)
    project.publish()
    consumer = project.consume()
    wait_for(lambda: "s002.txt" in project.starts(), "the third shard")
    [server] = sidecars(project)
    assert not any(
        "_URL" in name and "SIDECAR" not in name for name in server.environ() if "SHARDFLEET" in name
    )
    os.kill(server.pid, signal.SIGKILL)
    project.open_gate()
    consumer.finish()
    project.assert_complete(shards)
    assert {row["attempt"] for row in project.notes("start")} == {1}
    assert len({row["pid"] for row in project.notes("start")}) == 2
    assert not project.processes()


def test_try_starts_the_sidecar_and_ends_it(project):
    set_up(project, 1)
    assert "Wrote" in project.cli("try", "run.toml").stdout
    assert not project.processes()


def test_a_sidecar_that_cannot_start_is_named_with_its_last_words(project):
    set_up(project, 1, [sys.executable, "-c", "raise SystemExit('no such model')", "{port}", "{folder}"])
    text = project.cli("run", "run.toml", expect=2).stderr
    assert "The sidecar exited with status 1" in text and "no such model" in text
    assert not project.out.exists()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["no-such-server", "{port}"], "`no-such-server` was not found"),
        ([sys.executable, "{folder}"], "must listen on {port}"),
        ([sys.executable, "{port}", "{fodler}"], "Did you mean {folder}?"),
        ([sys.executable, "{port}"], "does not accept `folder`"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(project_on, command, words):
    project = project_on(None)
    set_up(project, 1, command)
    with pytest.raises(ShardfleetError) as caught:
        check_handler(project.run)
    assert words in str(caught.value) and caught.value.exit_status == 2
