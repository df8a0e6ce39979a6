import pytest

from shardfleet.spec.errors import UsageError
from shardfleet.storage import open_store
from shardfleet.storage.parallel import ordered_map
from tests.inputs.helpers import ids_in, input_root, jobs_in, run_in
from tests.storage.http_proxy import HttpProxy


def put(bucket, *names):
    store = open_store(bucket)
    list(ordered_map(lambda name: store.write(name, b"x\n"), names, 8))


def test_globs_prefixes_and_single_objects(bucket, tmp_path):
    put(bucket, "in[1]/a.txt", "in[1]/en/b.txt", "in[1]/en/c.wav", "in[1]/out/a.txt", "in[1]/_SUCCESS")
    root = f"{bucket}/in[1]"
    assert ids_in(tmp_path, input=f"{root}/**/*.txt", output=f"{root}/out") == ["a.txt", "en/b.txt"]
    assert ids_in(tmp_path, input=f"{root}/en") == ["b.txt", "c.wav"]
    assert ids_in(tmp_path, input=f"{root}/a.txt") == ["a.txt"]
    assert input_root(run_in(tmp_path, input=f"{root}/a.txt")) == root
    assert input_root(run_in(tmp_path, input=bucket)) == bucket
    with pytest.raises(UsageError, match="holds no files"):
        jobs_in(tmp_path, input=f"{bucket}/elsewhere/*.txt")


def test_an_object_is_split_like_a_file(bucket, tmp_path):
    (tmp_path / "big.txt").write_bytes(
        b"".join(b"%d\n" % n for n in range(50_000)) + b"x" * 200_000 + b"\nend"
    )
    open_store(bucket).write("big.txt", tmp_path / "big.txt")
    remote, local = (jobs_in(tmp_path, input=path, split=100_000) for path in (bucket, "big.txt"))
    assert [(job.id, job.size) for job in remote] == [(job.id, job.size) for job in local]


def test_a_manifest_does_not_cost_a_request_a_row(bucket, minio, monkeypatch, tmp_path):
    names = [*(f"clips/{number}.wav" for number in range(80)), "other/last.wav"]
    put(bucket, *names)
    open_store(bucket).write("m.txt", "\n".join(names).encode())
    with HttpProxy(minio.url, monkeypatch) as proxy:
        jobs = jobs_in(tmp_path, manifest=f"{bucket}/m.txt")
    assert [job.inputs[0].path for job in jobs] == names
    assert jobs[0].inputs[0][:3] == open_store(bucket).stat(names[0])
    assert len(proxy.requests) < 10


def test_a_local_manifest_names_the_line_of_a_missing_object(bucket, tmp_path):
    put(bucket, "a.wav")
    (tmp_path / "m.txt").write_text(f"{bucket}/a.wav\n{bucket}/b.wav\n")
    with pytest.raises(UsageError, match=r"line 2: the input s3://.*/b\.wav does not exist"):
        jobs_in(tmp_path, manifest="m.txt")
