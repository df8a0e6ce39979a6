"""The handler that relays shards to a RunPod serverless endpoint."""

import base64
import json
import os
import signal
from pathlib import Path

import pytest

import shardfleet
from consumers.runpod_endpoint import EndpointError, Relay
from shardfleet import PermanentError
from shardfleet.servers.services import variables_for
from shardfleet.storage import open_store
from shardfleet.testing import run_shard
from tests.support.fake_vendor import answer, lost_reply

RELAY = f"{Path(__file__).parents[2] / 'consumers/runpod_endpoint.py'}:Relay"


@pytest.fixture
def endpoint(runpod):
    return runpod.add_endpoint("shouter")


@pytest.fixture
def relay(endpoint, tmp_path):
    (tmp_path / "a.txt").write_text("hello")
    settings = {"endpoint": endpoint.id, "poll_seconds": 0.005}
    return lambda **params: run_shard(Relay, tmp_path / "a.txt", params=settings | params)


def test_a_consumer_killed_mid_job_leaves_one_submission(project, runpod, endpoint, tls_servers, monkeypatch):
    for name, value in variables_for(tls_servers).items():
        monkeypatch.setenv(name, value)
    (project.code / "a.txt").write_text("hello")
    endpoint.held = True
    flags = ["--handler", RELAY, "--param", f"endpoint={endpoint.id}", "--tuning", "poll_seconds=0.05"]
    flags += ["--input", str(project.code / "a.txt"), "--output", project.output, "--stale-after", "3"]
    run = project.start("run", *flags)
    run.until(lambda: runpod.calls(runpod.status_route), "the job to be polled")

    [victim] = shardfleet.status(project.output).consumers
    os.kill(victim.pid, signal.SIGKILL)
    run.until(lambda: len(runpod.calls(runpod.health_route)) == 2, "another consumer to load")
    endpoint.held = False
    said = run.ends_with(0)

    assert len(runpod.calls(runpod.submit_route)) == 1
    assert json.loads(Path(project.output, "a.txt").read_text())["text"] == "HELLO"
    receipt = json.loads(open_store(project.output).read("_shardfleet/receipts.jsonl"))
    assert (receipt["consumer"] != victim.id, receipt["counts"]) == (True, {"letters": 5})
    assert runpod.key not in said


def test_the_worker_gets_the_params_and_may_return_a_file(relay, endpoint):
    endpoint.worker = lambda request: {"file_base64": base64.b64encode(request["voice"].encode()).decode()}
    assert relay(voice="alto").output.read_bytes() == b"alto"


def test_a_throttled_submit_is_repeated_and_an_unanswered_one_is_not(relay, runpod, endpoint):
    runpod.inject(runpod.submit_route, answer(429, "slow down"), times=2)
    runpod.inject(runpod.status_route, answer(502, "Bad gateway"), times=2)
    assert relay().counts == {"letters": 5}
    assert len(endpoint.jobs) == 1

    runpod.inject(runpod.submit_route, lost_reply)
    with pytest.raises(EndpointError, match="did not answer"):
        relay()
    assert len(endpoint.jobs) == 2


def test_a_failed_job_gives_the_workers_error(relay, endpoint):
    endpoint.worker = lambda request: 1 / 0
    with pytest.raises(EndpointError, match="FAILED: division by zero"):
        relay()


def test_a_job_that_outstays_its_time_is_cancelled(relay, endpoint):
    endpoint.held = True
    with pytest.raises(EndpointError, match="was cancelled"):
        relay(job_seconds=0.01, queue_seconds=0.01)
    assert [job.status for job in endpoint.jobs.values()] == ["CANCELLED"]


def test_a_shard_too_large_to_send_fails_for_good(relay, endpoint, tmp_path):
    (tmp_path / "a.txt").write_bytes(bytes(8_000_000))
    with pytest.raises(PermanentError, match="10 MB"):
        relay()
    assert not endpoint.jobs


def test_a_wrong_endpoint_or_key_fails_at_load(endpoint, monkeypatch):
    with pytest.raises(ValueError, match="no endpoint"):
        Relay("absent")
    monkeypatch.setenv("RUNPOD_API_KEY", "wrong-key")
    with pytest.raises(EndpointError, match="Check RUNPOD_API_KEY"):
        Relay(endpoint.id)
