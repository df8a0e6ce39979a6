"""A real server beside the handler."""

import os
import signal
import sys
import textwrap
from contextlib import closing

import pytest

from shardfleet import ShardfleetError
from shardfleet.consumer.handler_check import check_handler
from shardfleet.usercode import sidecar
from shardfleet.usercode.setup import SidecarSetup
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


SLOW_HEALTH = """
    import http.server, os, pathlib, sys, threading, time

    class Health(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if pathlib.Path("ill").exists():
                time.sleep(4) if sys.argv[2] == "late" else threading.Event().wait()
            self.send_response(503 if pathlib.Path("ill").exists() else 200)
            self.end_headers()

    pathlib.Path("threads").write_text(os.environ.get("OMP_NUM_THREADS", "its own choice"))
    http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Health).serve_forever()
"""


@pytest.mark.parametrize(
    ("illness", "silence", "reason"), [("late", 60, "answers 503"), ("silent", 0.5, "has not answered")]
)
def test_a_late_refusal_and_a_lasting_silence_are_noticed(tmp_path, monkeypatch, illness, silence, reason):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    monkeypatch.setenv(sidecar.URL_VARIABLE, "")
    monkeypatch.setattr(sidecar, "_BAD_PROBES", 1)
    command = [sys.executable, "-c", textwrap.dedent(SLOW_HEALTH), "{port}", illness]
    reasons = []
    with closing(
        sidecar.SidecarProcess(SidecarSetup(command, "/", silence, ["OMP_NUM_THREADS"]), {})
    ) as server:
        assert server.await_ready() is None
        (tmp_path / "ill").touch()
        server.watch(reasons.append)
        assert reason in wait_for(lambda: reasons, "the verdict")[0]
    assert (tmp_path / "threads").read_text() == "its own choice"
