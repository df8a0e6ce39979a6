"""Runs whose inputs are on the Hub, which limits requests, gates repositories and moves branches."""

import pytest

from tests.rows.helpers import rows_in
from tests.support.hub import REPOSITORY, TOKEN, Hub

pytest.importorskip("huggingface_hub")

INPUT = f"hf://datasets/{REPOSITORY}/*.jsonl"
FILES = {"a.jsonl": b'{"n": 1}\n', "b.jsonl": b'{"n": 2}\n'}
COPY = "def f(shard): shard.output.write_bytes(shard.input.read_bytes())"


@pytest.fixture
def hub(project):
    with Hub(project.folder / "hf") as hub:
        hub.commit(FILES)
        project.env |= hub.env
        project.module(COPY)
        project.configure(input=INPUT, fetch={"timeout": 2, "retries": 0}, max_attempts=1)
        yield hub


@pytest.mark.slow
@pytest.mark.parametrize("each", ["shard", "row"])
def test_a_rate_limit_is_waited_out_and_status_says_so(project, hub, each):
    if each == "row":
        project.module("def f(row): return {}")
        project.configure(each="row")
    project.cli("publish", "run.toml")
    hub.limit("resolvers", 10)  # longer than a download may be silent
    consumer = project.consume()
    project.wait_status(
        lambda status: any(one.state == "waiting" and "rate limit" in one.detail for one in status.consumers),
        "the reason",
    )
    consumer.finish()
    assert {receipt["attempt"] for receipt in project.records.final_receipts()} == {1}
    assert 1 <= hub.refused <= len(FILES)
    if each == "row":
        assert rows_in(project.out / "data") == [{"n": 1}, {"n": 2}]


def test_a_publish_waits_too_and_consumers_read_the_commit_that_it_saw(project, hub):
    hub.limit("api", 3)
    said = project.cli("publish", "run.toml").stderr
    assert "rate limit" in said and hub.refused
    published, hub.requests = hub.head, []
    hub.commit(dict.fromkeys(FILES, b'{"n": 9}\n'))
    project.consume().finish()
    assert {name: (project.out / name).read_bytes() for name in FILES} == FILES
    assert all(published in path for path in hub.requests if REPOSITORY in path)

    project.cli("run", "run.toml", "--redo-changed")
    assert (project.out / "a.jsonl").read_bytes() == b'{"n": 9}\n'


def test_a_gated_repository_is_refused_at_once_with_the_fix(project, hub):
    hub.gated = True
    said = project.cli("run", "run.toml", expect=3).stderr
    assert "gated" in said and "HF_TOKEN" in said and "Traceback" not in said
    assert not project.out.exists()
    project.cli("run", "run.toml", env={"HF_TOKEN": TOKEN})
