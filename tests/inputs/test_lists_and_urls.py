"""Braces, lists that span stores, and manifests that lie elsewhere or are not plain text."""

import datetime
import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardfleet.api.question import require_possible
from shardfleet.output.records import records_of
from shardfleet.planning.plan import Plan
from shardfleet.spec.errors import UsageError
from tests.inputs.helpers import ids_in, jobs_in, make_files, run_in


def test_braces_expand_unless_a_name_really_has_them(tmp_path):
    make_files(
        tmp_path, *(f"in/t-{n:02}.tar" for n in range(12)), "in/en/a.jpg", "in/fr/b.jpg", "in/de/x/c.jpg"
    )
    assert ids_in(tmp_path, input="in/t-{08..10}.tar") == ["t-08.tar", "t-09.tar", "t-10.tar"]
    assert ids_in(tmp_path, input="in/{en,fr}/*.{jpg,png}") == ["en/a.jpg", "fr/b.jpg"]
    assert ids_in(tmp_path, input="in/{en,de/x}") == ["en/a.jpg", "de/x/c.jpg"]
    make_files(tmp_path, "in/t-{08..10}.tar", "in/{id}.tar", "in/{a,b.tar")
    for name in ("t-{08..10}.tar", "{id}.tar", "{a,b.tar"):
        assert ids_in(tmp_path, input=f"in/{name}") == [name]


def test_a_name_that_braces_spell_out_must_exist(tmp_path):
    make_files(tmp_path, "in/1.tar", "in/3.tar")
    run = run_in(tmp_path, input="in/{1..3}.tar")
    with Plan(run, records_of(run)) as plan, pytest.raises(UsageError, match=r"1 name with no file: 2\.tar"):
        require_possible(plan)
    with pytest.raises(UsageError, match="over 1,000,000 names"):
        ids_in(tmp_path, input="in/{0..99999999999}.tar")


def test_a_list_may_span_stores(tmp_path, site, sftp):
    make_files(tmp_path, "in/a.txt")
    make_files(sftp.files, "spanned/a.txt")
    site.files["x/a b.txt"] = b"web"
    given = ["in", f"{site.url}/x/a%20b.txt", f"{sftp.url}/spanned/*.txt"]
    assert ids_in(tmp_path, input=given) == [
        "local/a.txt", f"127.0.0.1_{site.server_port}/a b.txt", f"127.0.0.1_{sftp.port}/a.txt",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/*.tar", "cannot be searched"),
        ("/", "no single file"),
        ("/{a,b}.tar", "answers 404"),
        ("/folder", "is a folder"),
    ],
)
def test_a_url_that_names_no_file_is_refused(tmp_path, site, path, advice):
    site.files["folder/a.tar"] = b""
    with pytest.raises(UsageError, match=advice):
        ids_in(tmp_path, input=site.url + path)


@pytest.mark.slow
def test_many_urls_are_published_with_few_requests(tmp_path, site):
    site.files["00000.jpg"] = b"x"
    assert len(ids_in(tmp_path, input=f"{site.url}/{{00000..99999}}.jpg")) == 100_000
    assert len(site.requests) < 100
    site.requests.clear()
    (tmp_path / "urls.txt").write_text("".join(f"{site.url}/{n}.jpg\n" for n in range(3000)))
    assert len(ids_in(tmp_path, manifest="urls.txt")) == 3000 and not site.requests


@pytest.mark.parametrize(
    "path", ["/etc/hostname", "~/notes", "file:///etc/hostname", "local:///etc/hostname"]
)
def test_a_manifest_from_a_url_cannot_name_local_files(tmp_path, site, path):
    site.files["rows.csv"] = f"id,input\na,{path}\n".encode()
    with pytest.raises(UsageError, match="line 2: a manifest from a URL cannot name"):
        ids_in(tmp_path, manifest=f"{site.url}/rows.csv")


def test_a_manifest_may_be_compressed_or_parquet(tmp_path):
    text = b"id;speaker\n007;Ann\n"
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(text))
    (tmp_path / "rows.csv.zst").write_bytes(pa.compress(text, "zstd", asbytes=True))
    pq.write_table(pa.table({"id": ["007"], "speaker": ["Ann"]}), tmp_path / "rows.parquet")
    for name in ("rows.csv.gz", "rows.csv.zst", "rows.parquet"):
        assert [job.fields for job in jobs_in(tmp_path, manifest=name)] == [{"id": "007", "speaker": "Ann"}]
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-6])
        with pytest.raises(UsageError, match="cut short"):
            jobs_in(tmp_path, manifest=name)
    pq.write_table(pa.table({"n": [7], "day": [datetime.date(2024, 1, 2)]}), tmp_path / "typed.parquet")
    (job,) = jobs_in(tmp_path, manifest="typed.parquet", table={"id": "{n}"})
    assert (job.id, job.fields) == ("7", {"n": 7, "day": "2024-01-02"})
