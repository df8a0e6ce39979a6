"""Buckets and checkpoints, through whole runs."""

import shutil

import pytest

from shardfleet.storage import open_store
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

UNITS = """
    units = json.loads(shard.checkpoint.read_text()) if shard.checkpoint else []
    note("resume", at_unit=len(units))
    for unit in range(len(units), 100):
        if unit == 73 and os.environ.get("DOOMED"):
            note("doomed")
            gate("never")
        if unit == 73 and (HERE / "broken").exists():
            raise ValueError
        units.append(unit)
        shard.count(units=1)
        if len(units) % 10 == 0:
            (shard.scratch / "state").write_text(json.dumps(units))
            shard.save_checkpoint(shard.scratch / "state")
    shard.output.write_text(json.dumps(units))
    return
"""


def resumed_at(project):
    return [row["at_unit"] for row in project.notes("resume")]


def test_another_consumer_resumes_from_the_last_checkpoint(project, place):
    project.setup(1, UNITS, output=f"{place}/out")
    project.publish()
    project.consume(env={"DOOMED": "1", "SHARDFLEET_SCRATCH": str(project.folder / "its-disk")})
    wait_for(lambda: project.notes("doomed"), "unit 73")
    project.kill_everything()
    shutil.rmtree(project.folder / "its-disk")

    project.consume().finish()
    store = project.records.store
    assert resumed_at(project) == [0, 70]
    assert store.read("s000.txt") == str(list(range(100))).encode()
    assert project.status().counts == {"units": 100}
    assert not list(store.list("_shardfleet/checkpoints"))


def test_the_last_attempt_and_edited_code_start_without_a_checkpoint(project):
    project.setup(1, UNITS)
    broken = project.write("broken", "")
    project.cli("run", "run.toml", expect=4)
    assert resumed_at(project) == [0, 70, 0]
    broken.unlink()
    project.handler(UNITS + "    edited = True\n")
    project.cli("publish", "run.toml")
    project.consume().finish()
    assert resumed_at(project)[3:] == [0]


def test_a_bucket_to_bucket_run_downloads_while_the_handler_works(project, bucket):
    source = open_store(f"{bucket}/in")
    shards = [f"en/é {n}.txt" for n in range(4)]
    for name in shards:
        source.write(name, name.encode())
    project.handler("assert shard.input.read_text() == shard.id\ngate()")
    project.configure(input=f"{bucket}/in/**/*.txt", output=f"{bucket}/out")
    scratch = project.folder / "scratch"
    command = project.start("run", "run.toml", env={"SHARDFLEET_SCRATCH": str(scratch)})
    project.wait_starts(1)
    wait_for(lambda: len(list(scratch.rglob("é *.txt"))) == 2, "the next download")
    project.open_gate()
    command.finish()
    project.assert_complete(shards)
    assert not list(scratch.iterdir())
    assert "4 outputs verified" in project.cli("verify", f"{bucket}/out").stdout


def test_a_failed_upload_is_neither_acked_nor_recomputed(project, bucket, minio):
    shards = project.setup(1, "gate()", output=f"{bucket}/out", max_attempts=1)
    project.publish()
    with Proxy(minio.env["AWS_ENDPOINT_URL"]) as link:
        consumer = project.consume(env={"AWS_ENDPOINT_URL": link.url})
        project.wait_starts(1)
        link.cut()
        project.open_gate()
        status = project.wait_status(lambda s: s.consumers[0].state == "waiting", "the commit to be retried")
        assert status.consumers[0].holding == 1 and status.shards.done == 0
        link.restore()
        consumer.finish()
    project.assert_complete(shards)
    assert project.starts() == {"s000.txt": 1}


def test_wrong_credentials_give_a_clear_error_with_no_secret(project, bucket):
    project.setup(1, output=f"{bucket}/out")
    text = project.cli("run", "run.toml", env={"AWS_SECRET_ACCESS_KEY": "open-sesame"}, expect=3).stderr
    assert "AWS_" in text and "open-sesame" not in text and "Traceback" not in text
