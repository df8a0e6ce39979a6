"""Whole runs that read from web servers, SFTP and another store's buckets."""

import hashlib
import io
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardfleet.storage import open_store
from tests.support.proxy import Proxy
from tests.support.servers import Minio

pytestmark = pytest.mark.slow

HASH = "shard.output.write_text(__import__('hashlib').sha256(shard.input.read_bytes()).hexdigest()); return"
COPY = "shard.output.write_bytes(shard.input.read_bytes()); return"


def test_a_server_with_every_fault_gives_whole_files_and_a_404_fails_one_shard(project, site):
    site.files |= {f"train-{n:03}.tar": os.urandom(200_000) for n in range(20) if n != 7}
    for number, name in enumerate(site.files):
        site.faults[name] += [["cut", "cut"], ["busy"], ["cut", "no-ranges"], ["stall"], []][number % 5]
    project.setup(0, HASH, input=f"{site.url}/train-{{000..019}}.tar", fetch={"timeout": 1})
    summary = project.cli("run", "run.toml", expect=4).stdout
    assert project.contents() == {name: hashlib.sha256(data).hexdigest() for name, data in site.files.items()}
    assert set(project.starts().values()) == {1} and not any(site.faults.values())
    assert [one.shard for one in project.status().failures] == ["train-007.tar"] and "404" in summary

    site.files["train-007.tar"] = b"at last"
    project.follow(summary)
    site.files["train-003.tar"] = b"replaced"
    assert "1 output has changed: train-003.tar" in project.cli("run", "run.toml", expect=2).stderr


def stored_files(project):
    return {
        str(path.relative_to(project.out)): path.read_bytes()
        for path in project.out.rglob("*")
        if path.is_file()
    }


def test_a_signature_stays_secret_and_a_new_one_changes_nothing(project, site):
    site.files, site.signature = {"a.txt": b"A", "b.txt": b"B"}, "Expires=1&Signature=first-secret"
    project.setup(0, COPY)
    first = project.cli(
        "run", "run.toml", "--limit", "1", "--input", f"{site.url}/{{a,b}}.txt?{site.signature}"
    )
    site.signature = "Expires=2&Signature=second-secret"
    second = project.cli("run", "run.toml", "--input", f"{site.url}/{{a,b}}.txt?{site.signature}")
    assert project.contents() == {"a.txt": "A", "b.txt": "B"} and set(project.starts().values()) == {1}
    assert "-secret" not in first.stdout + first.stderr + second.stdout + second.stderr
    assert not [name for name, data in stored_files(project).items() if b"-secret" in data]


def test_a_manifests_signed_rows_are_queued_again_with_their_new_signatures(project, site):
    def sign(secret):
        site.signature = f"token={secret}"
        project.write(
            "rows.csv", "url\n" + "".join(f"{site.url}/{name}?token={secret}\n" for name in site.files)
        )

    site.files = {f"{name}.txt": name.encode() for name in "abc"}
    body = f"print(shard.fields)\nassert shard.id != 'c.txt', shard.fields\n{COPY}"
    project.setup(0, body, input=None, manifest="rows.csv", table={"file": "{url}"}, max_attempts=1)
    sign("first-secret")
    project.cli("run", "run.toml", "--limit", "1")
    project.publish()
    sign("second-secret")
    result = project.cli("run", "run.toml", expect=4)
    assert project.contents() == {"a.txt": "a", "b.txt": "b"} and project.starts()["a.txt"] == 1
    assert "-secret" not in result.stdout + result.stderr and "?***" in result.stdout
    assert [name for name, data in stored_files(project).items() if b"-secret" in data] == [
        "_shardfleet/shards.jsonl"
    ]


def test_a_manifest_on_sftp_names_files_beside_it_and_a_dead_one_fails_its_shard(project, sftp, site):
    (folder := sftp.files / "beside").mkdir()
    (folder / "a.txt").write_text("A")
    (folder / "rows.csv").write_text(f"input\na.txt\ngone.txt\n{site.url}/b.txt\n")
    site.files["b.txt"] = b"B"
    project.setup(0, COPY, input=None, manifest=f"{sftp.url}/beside/rows.csv", max_attempts=1)
    result = project.cli("run", "run.toml", expect=4)
    assert project.contents() == {"a.txt": "A", "b.txt": "B"}
    assert [one.shard for one in project.status().failures] == ["gone.txt"]
    everything = (result.stdout + result.stderr).encode() + b"".join(stored_files(project).values())
    assert sftp.password.encode() not in everything


def test_rows_come_from_tables_on_the_web_and_name_files_beside_them(project, site):
    parquet = io.BytesIO()
    pq.write_table(pa.table({"name": ["a.txt", str(project.file), "b c.txt"]}), parquet)
    site.files = {"d/0.parquet": parquet.getvalue(), "d/a.txt": b"A", "d/b c.txt": b"B"}
    site.faults["d/0.parquet"] += ["cut", "", "cut"]
    project.module("def f(row): return {'text': row['file'].read_text()}")
    keys = {"table": {"file": "{name}"}, "rows": {"max_failed_rows": 1, "per_shard": 3}, "max_attempts": 1}
    project.configure(input=f"{site.url}/d/{{0..1}}.parquet", each="row", **keys)
    project.cli("run", "run.toml", expect=4)
    assert pq.read_table(project.out / "data")["text"].to_pylist() == ["A", "B"]
    shard, row = map(json.loads, project.cli("failures", "out", "--json").stdout.splitlines())
    assert "1.parquet answers 404" in shard["error"] and "from a URL cannot name" in row["error"]


def test_inputs_and_outputs_may_have_different_keys_or_none(project, bucket, tmp_path):
    with Minio(tmp_path / "source") as source:
        name, client = bucket.removeprefix("s3://"), source.client()
        client.create_bucket(Bucket=name)  # the same name as the output's
        client.put_object(Bucket=name, Key="data/a.txt", Body=b"A")
        project.setup(0, COPY, input=f"{bucket}/data", output=f"{bucket}/data")
        own = {f"SHARDFLEET_INPUT_{variable}": value for variable, value in source.env.items()}
        project.cli("run", "run.toml", env=own)
        assert project.contents() == {"a.txt": "A"}

        public = {
            "SHARDFLEET_INPUT_AWS_ENDPOINT_URL": source.url,
            "SHARDFLEET_INPUT_AWS_NO_SIGN_REQUEST": "yes",
        }
        project.configure(output=f"{bucket}/second")
        assert "access is denied" in project.cli("run", "run.toml", env=public, expect=3).stderr
        reads = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
        reads["Resource"] = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
        client.put_bucket_policy(
            Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [reads]})
        )
        project.cli("run", "run.toml", env=public)
        assert open_store(bucket).read("second/a.txt") == b"A"


def test_a_server_that_is_away_is_an_outage_and_a_dead_url_leaves_an_orphan(project, site):
    site.files = {f"{n}.txt": b"x" for n in range(3)}
    with Proxy(site.url) as link:
        project.setup(0, COPY, input=f"{link.url}/{{0..2}}.txt", fetch={"retries": 0}, max_attempts=1)
        project.publish()
        link.cut()
        consumer = project.consume()
        project.wait_status(lambda now: any(one.state == "waiting" for one in now.consumers), "the outage")
        link.restore()
        consumer.finish()
        assert len(project.outputs()) == 3 and not project.status().retries

        del site.files["1.txt"]
        assert "are gone: 1.txt" in project.cli("run", "run.toml", expect=2).stderr
        assert "inputs are gone: 1.txt" in project.cli("run", "run.toml", "--orphans", "keep").stdout
        assert "could not be remade" in project.cli("redo", "run.toml", "1.txt", expect=2).stderr
