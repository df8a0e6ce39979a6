"""Data that a release wrote opens in every later one. The folders here are never edited; a new format adds one."""

import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import shardfleet
from shardfleet import ShardfleetError
from shardfleet.output.host_record import HostRecords
from shardfleet.output.records import Records
from shardfleet.queue import message
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.connection import FORMAT
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.shared.secret import Secret
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.spec.timeline import spans_of
from shardfleet.storage import open_store
from shardfleet.views.failures import failures_of
from shardfleet.views.status import stored_status

V1 = Path(__file__).parent / "v1"
V2 = Path(__file__).parent / "v2"
V3 = Path(__file__).parent / "v3"


@pytest.fixture
def old_run(project_on, servers, own_redis):
    """Two shards are done, one has failed with a checkpoint, and one was queued again by `redo`."""
    project = project_on(ServerUrls(servers.amqp, own_redis.url))
    shutil.copytree(V1 / "project", project.folder, dirs_exist_ok=True)
    with own_redis.client() as client:
        for name, (kind, value) in json.loads((V1 / "ledger.json").read_text()).items():
            key = f"shardfleet:{project.run_id}:{name}"
            match kind:
                case "hash":
                    client.hset(key, mapping=value)
                case "zset":
                    client.zadd(key, value)
                case "set":
                    client.sadd(key, *value)
                case "list":
                    client.rpush(key, *value)
    return project


@pytest.mark.every_version
def test_version_1_opens_whole_and_resumes(old_run):
    for status in (stored_status(old_run.records), old_run.status()):
        assert (status.shards.done, status.shards.failed, status.shards.queued) == (2, 1, 1)
        assert status.counts == {"rows": 2} and status.failures[0].cause == "no_output"
    job = message.decode(old_run.run_id, (V1 / "message.msgpack").read_bytes())
    assert job == ShardSpec("shard_00002", (), {"index": 2, "num_shards": 4}, generation=1)

    old_run.cli("retry", "out")
    old_run.cli("run", "run.toml", env={"MENDED": "1"})
    assert (old_run.out / "shard_00001.txt").read_text() == "shard_00001 resumed"
    assert old_run.status().counts == {"rows": 4}
    assert "4 outputs verified" in old_run.cli("verify", "out").stdout


def test_version_2_opens_whole_and_resumes(project_on, servers, own_redis):
    """A run of rows. One shard is done and has left a row out; the other has failed with a checkpoint."""
    project = project_on(ServerUrls(servers.amqp, own_redis.url))
    shutil.copytree(V2 / "project", project.folder, dirs_exist_ok=True)
    published = int(next(project.records.shards()).inputs[0].version)
    os.utime(project.folder / "in.jsonl", ns=(published, published))
    failed = [(one.shard, one.row) for one in failures_of(project.run)]
    assert failed == [("part-00000001", None), ("part-00000000", "in.jsonl, line 4")]

    project.records.clear_failures(project.records.failure_keys())
    project.cli("run", "run.toml", env={"MENDED": "1"})
    rows = pq.read_table(project.out / "data").to_pylist()
    assert [(row["n"], row["mended"]) for row in rows] == [(n, n >= 15) for n in range(20) if n != 3]
    assert project.status().counts == {"rows_in": 20, "rows_out": 19, "rows_failed": 1}


def test_version_2_whose_shards_wait_for_types_goes_on_from_their_checkpoints(project_on, servers, own_redis):
    """Two shards gave only nulls, and were kept as checkpoints. The third had not ended."""
    project = project_on(ServerUrls(servers.amqp, own_redis.url))
    shutil.copytree(V2 / "waiting", project.folder, dirs_exist_ok=True)
    published = int(next(project.records.shards()).inputs[0].version)
    os.utime(project.folder / "in.jsonl", ns=(published, published))
    project.cli("run", "run.toml", env={"MENDED": "1"})
    rows = pq.read_table(project.out / "data").to_pylist()
    assert [(row["score"], row["mended"]) for row in rows] == [(None, False)] * 4 + [(0.5, True)] * 2


@pytest.mark.every_version
def test_version_2_has_its_parts_widened(project_on, servers, own_redis):
    project = project_on(ServerUrls(servers.amqp, own_redis.url))
    shutil.copytree(V2 / "project", project.folder, dirs_exist_ok=True)
    published = int(next(project.records.shards()).inputs[0].version)
    os.utime(project.folder / "in.jsonl", ns=(published, published))
    with (project.folder / "h.py").open("a") as handler:
        handler.write("\n\ndef f(row):\n    return {'n': row['n'] + 0.5}\n")
    project.cli("run", "run.toml", "--keep-changed", "--retry-failed")
    wanted = [n for n in range(10) if n != 3] + [n + 0.5 for n in range(10, 20)]
    assert pq.read_table(project.out / "data")["n"].to_pylist() == wanted
    assert "2 outputs verified" in project.cli("verify", "out").stdout


def test_version_2_with_folders_opens_whole_and_resumes(project, place):
    """A manifest's run that ended within `max_failed`."""
    sample, store = V2 / "folders", open_store(f"{place}/out")
    shutil.copytree(sample, project.folder, dirs_exist_ok=True)
    stored = open_store(str(sample / ("bucket" if store.remote else "disk")))
    store.prepare()
    for entry in stored.list():
        store.write(entry.name, stored.read(entry.name))
    status = stored_status(Records(store))
    assert (status.state, status.counts) == ("complete_with_failures", {"rows": 1})

    project.cli("run", "run.toml", "--output", store.location, "--retry-failed", env={"MENDED": "1"})
    assert (store.read("talk.v1.2/text"), store.read("bad/text")) == (b"talk.v1.2", b"bad")
    assert "2 outputs verified" in project.cli("verify", store.location).stdout


def test_version_2_has_its_code_known_by_its_bytes_and_from_then_on_by_its_tree(
    project_on, servers, own_redis
):
    project = project_on(ServerUrls(servers.amqp, own_redis.url))
    shutil.copytree(V2 / "project", project.folder, dirs_exist_ok=True)
    published = int(next(project.records.shards()).inputs[0].version)
    os.utime(project.folder / "in.jsonl", ns=(published, published))
    source = (project.folder / "h.py").read_text()
    project.write("h.py", f"# a comment\n{source}")
    assert shardfleet.plan(project.run).asks
    project.write("h.py", source)
    project.publish()
    project.write("h.py", f"# a comment\n{source}")
    assert project.records.require_run().format == 3 and not shardfleet.plan(project.run).asks


@pytest.mark.every_version
def test_version_3_opens_whole_and_goes_on_with_its_previous_rows(project_on, servers, own_redis):
    """Two rows were edited and one appended. One part has been remade, and another waits among the previous ones."""
    project = project_on(ServerUrls(servers.amqp, own_redis.url))
    shutil.copytree(V3 / "project", project.folder, dirs_exist_ok=True)
    plan = shardfleet.plan(project.run)
    assert (plan.rows.reused, plan.rows.to_run, plan.asks) == (11, 2, False)
    project.cli("run", "run.toml", env={"LATER": "1"})
    rows = pq.read_table(project.out / "data").to_pylist()
    assert [row["text"] for row in rows] == [f"n={n}" for n in (0, 1, 2, 4, 50, 6, 7, 8, 9, 100, 11, 12)]
    assert [row["n"] for row in rows if row["later"]] == [100, 12]
    project.write("prompt.txt", "m=")
    assert shardfleet.plan(project.run).reasons[0] == "The code has changed: prompt.txt."


def test_a_newer_ledger_is_refused(old_run):
    with Ledger(old_run.urls) as server:
        ledger = RunLedger(server, old_run.run_id)
        server.command("HSET", ledger.key("meta"), "format", FORMAT + 1)
        with pytest.raises(ShardfleetError, match="Upgrade shardfleet"):
            ledger.status()


def test_a_host_record_keeps_its_signature_and_a_timeline_opens():
    store = open_store(str(V2 / "records"))
    record = HostRecords(store).newest()
    assert Secret("the sample's own secret").has_signed(record) and record.endpoint.ports["amqp"] == 20001
    timeline = Records(store).timeline()
    assert [span.done for span in spans_of(timeline.lanes[0])] == [2] and timeline.slowest == [("a.txt", 1.5)]


def test_version_1_keeps_cutting_a_manifests_ids_at_their_last_dot(project_on, servers, own_redis):
    project = project_on(ServerUrls(servers.amqp, own_redis.url))
    shutil.copytree(V1 / "names", project.folder, dirs_exist_ok=True)
    made = (project.out / "talk.v1.json").stat()
    project.write("rows.csv", "id\ntalk.v1.2\nsong.v3.4\n")
    project.cli("run", "run.toml")
    assert project.outputs() == ["song.v3.json", "talk.v1.json"]
    assert (project.out / "talk.v1.json").stat().st_ino == made.st_ino
    project.cli("run", "run.toml", "--overwrite")
    assert project.outputs() == ["song.v3.4.json", "talk.v1.2.json"]
