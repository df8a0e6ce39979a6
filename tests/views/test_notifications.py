"""SHARDFLEET_NOTIFY, with a real Apprise and a server that the test starts."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.waiting import wait_for


@pytest.fixture
def messages(project):
    received = []

    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        project.env["SHARDFLEET_NOTIFY"] = f"json://127.0.0.1:{server.server_port}/a-secret-token"
        yield received
        server.shutdown()


def settled(project, messages):
    wait_for(lambda: not project.processes(), "every sender to end")
    return messages


@pytest.mark.slow
def test_one_message_for_each_ending_however_many_watch(project, messages):
    project.setup(3, 'gate(); assert shard.id != "s001.txt" or (HERE / "mended").exists()', max_attempts=1)
    project.publish()
    watchers = [project.consume("--exit-status"), project.start("publish", "run.toml", "--wait")]
    wait_for(lambda: "Queued" in watchers[1].text, "the publisher to follow")
    project.open_gate()
    for watcher in watchers:
        watcher.finish(4)
    [message] = settled(project, messages)
    assert message["title"] == "shardfleet: run is failed"
    assert "2/3 shards done, 1 failed" in message["message"] and "s001.txt" in message["message"]

    project.write("mended", "")
    for _ in range(2):
        project.cli("run", "run.toml", "--retry-failed")
    assert [one["title"] for one in settled(project, messages)[1:]] == ["shardfleet: run is complete"]


def test_a_blocked_run_is_told_without_the_address(project, messages):
    project.setup(12, 'raise RuntimeError(os.environ["SHARDFLEET_NOTIFY"])')
    project.cli("run", "run.toml", expect=5)
    [message] = settled(project, messages)
    assert message["title"].endswith("blocked") and "RuntimeError" in message["message"]
    assert "a-secret-token" not in message["message"]


@pytest.mark.slow
def test_a_run_ends_while_the_endpoint_still_hangs(project):
    shards = project.setup(1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"json://127.0.0.1:{silent.getsockname()[1]}/?rto=25"
        project.cli("run", "run.toml", env={"SHARDFLEET_NOTIFY": address})
        silent.settimeout(60)
        with silent.accept()[0] as connection:
            assert connection.recv(4) == b"POST" and project.processes()
    project.assert_complete(shards)


def test_doctor_checks_the_addresses_and_quotes_none(project):
    said = project.cli("doctor", env={"SHARDFLEET_NOTIFY": "nosuch://a-secret-token"}, expect=2)
    assert "not an Apprise URL" in said.stdout and "a-secret-token" not in said.stdout + said.stderr
