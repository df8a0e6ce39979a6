"""Servers that misbehave, drivers that are missing, and the Hub."""

import os
import sys

import httpx
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from shardfleet.spec.errors import NeedsUserError, StoreError, UsageError
from shardfleet.spec.row_keys import FetchKeys
from shardfleet.storage.readers import Readers
from shardfleet.storage.sources import folder_at
from shardfleet.text import locations
from tests.inputs.helpers import jobs_in

DATA = os.urandom(300_000)
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def fetched(url, folder, **settings):
    reader, name = Readers(FetchKeys(**settings)).find(url)
    reader.download(name, folder / "copy")
    return (folder / "copy").read_bytes()


@pytest.mark.parametrize(
    "faults",
    [
        ["cut"] * 6,
        ["cut", "no-ranges cut", "no-ranges"],
        ["stall"],
        ["no-length cut"],
        ["gzip"],
        ["gzip cut-gzip", "gzip", "gzip"],
    ],
    ids=" then ".join,
)
def test_a_download_ends_whole(site, tmp_path, faults):
    site.files["a"] = DATA
    site.faults["a"] += faults
    assert fetched(f"{site.url}/a", tmp_path, timeout=1) == DATA and not site.faults["a"]


def test_a_download_resumes_where_it_broke_and_waits_as_it_is_asked(site, tmp_path):
    site.files["a"] = DATA
    site.faults["a"] += ["cut", "busy"]
    assert fetched(f"{site.url}/a", tmp_path) == DATA
    assert [request.range for request in site.requests] == [None, "bytes=150000-", "bytes=150000-"]
    assert site.requests[2].at - site.requests[1].at >= 1


def test_a_server_that_never_gives_the_whole_file_is_an_error_without_the_signature(site, tmp_path):
    site.files["a"], site.habits, site.signature = DATA, {"cut", "no-ranges"}, "sig=secret"
    with pytest.raises(StoreError, match="/a: it gave no whole answer") as caught:
        fetched(f"{site.url}/a?sig=secret", tmp_path, retries=1)
    assert "secret" not in str(caught.value)


def test_a_signature_is_told_from_a_query_that_names_the_file():
    def same(first, second):
        return locations.unsigned(f"https://h/a?{first}") == locations.unsigned(f"https://h/a?{second}")

    assert same("X-Amz-Date=1&X-Amz-Signature=a", "X-Amz-Date=2&X-Amz-Signature=b")
    assert same("sv=1&se=1&sig=a", "sv=1&se=2&sig=b")
    assert not same("id=1&token=a", "id=2&token=a") and not same("page=1", "page=2")
    for name in ("author", "design", "policy", "pageToken", "key", "expires"):
        assert not same(f"{name}=a", f"{name}=b") and (name in ("policy", "expires")) == same(
            f"{name}=a&sig=1", f"{name}=b&sig=2"
        )


def test_a_driver_that_hangs_meets_the_deadline_and_then_reconnects(sftp, tmp_path):
    (sftp.files / "a").write_bytes(DATA)
    reader = folder_at(sftp.url, Readers(FetchKeys(timeout=0.3, retries=0)))
    sftp.pause()
    try:
        with pytest.raises(StoreError, match="TimeoutError") as caught:
            reader.read("a")
    finally:
        sftp.resume()
    assert sftp.password not in str(caught.value) and fetched(f"{sftp.url}/a", tmp_path) == DATA


def test_a_wrong_password_is_not_waited_out_or_shown(sftp, tmp_path):
    with pytest.raises(NeedsUserError, match="denies access") as caught:
        fetched(f"{sftp.url.replace(sftp.password, 'open-sesame')}/a", tmp_path)
    assert "open-sesame" not in str(caught.value)


def test_a_missing_driver_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(UsageError, match="pip install gcsfs"):
        jobs_in(tmp_path, input="gs://bucket/*.tar")
    with pytest.raises(UsageError, match="No driver is known for htps://"):
        jobs_in(tmp_path, input="htps://host/a.tar")


def test_the_hub_is_listed_and_read_at_a_revision(tmp_path):
    pytest.importorskip("huggingface_hub")
    try:
        httpx.get(f"https://huggingface.co/api/models/{MODEL}", timeout=10).raise_for_status()
    except httpx.HTTPError:
        pytest.skip("The Hub cannot be reached.")
    jobs = jobs_in(tmp_path, input=f"hf://{MODEL}@main/**/config.json")
    assert [job.id for job in jobs] == ["1_Pooling/config.json", "config.json"]
    source = jobs[1].inputs[0]
    assert folder_at(f"hf://{MODEL}", Readers()).download(source.path, tmp_path / "copy") == source[:3]
    assert b"hidden_size" in (tmp_path / "copy").read_bytes()
    with pytest.raises(UsageError, match="HF_TOKEN"):
        jobs_in(tmp_path, input=f"hf://{MODEL}@no-such-branch/*.json")


def test_a_content_encoding_that_is_no_compression_is_passed_over(site, tmp_path):
    site.files["a.txt"], site.habits = b"plain", {"charset-as-encoding"}
    folder_at(site.url, Readers()).download("a.txt", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"plain"


def test_a_denial_in_googles_words_is_no_outage(monkeypatch):
    def forbidden(*_):
        raise OSError(
            "Forbidden: b/bucket/o/a.txt\nAnonymous caller does not have storage.objects.get access"
        )

    monkeypatch.setattr(MemoryFileSystem, "info", forbidden)
    with pytest.raises(NeedsUserError, match="denies access"):
        folder_at("memory://bucket", Readers()).stat("a.txt")
