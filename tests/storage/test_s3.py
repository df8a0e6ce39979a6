import os
import time
import traceback

import pytest
from botocore.retries.standard import ExponentialBackoff

from shardfleet.spec.errors import StoreError, UsageError
from shardfleet.storage import open_store, s3_reader, s3_upload
from tests.storage.helpers import PART, stage
from tests.storage.http_proxy import HttpProxy, error

BOTH_PATHS = pytest.mark.parametrize("size", [10, PART + 10], ids=["put", "multipart"])


@pytest.fixture
def proxy(bucket, minio, monkeypatch):
    monkeypatch.setattr(s3_upload, "PART_BYTES", PART)
    monkeypatch.setattr(ExponentialBackoff, "delay_amount", lambda *_: 0)
    with HttpProxy(minio.url, monkeypatch) as proxy:
        yield proxy


@pytest.fixture
def store(bucket, proxy):
    return open_store(f"{bucket}/out")


@pytest.fixture
def unfinished(minio, bucket):
    client = minio.client()

    def count(name):
        found = client.list_multipart_uploads(Bucket=bucket.removeprefix("s3://"), Prefix=f"out/{name}")
        return len(found.get("Uploads", ()))

    return count


def once(proxy, applies, answer):
    def rule(request):
        if not applies(request):
            return proxy.forward(request)
        proxy.rule = proxy.forward
        return answer(request)

    proxy.rule = rule


@pytest.mark.parametrize(("method", "named"), [("PUT", "on uploads"), ("POST", "on multipart uploads")])
def test_a_store_that_ignores_the_condition_is_refused(store, proxy, method, named):
    def rule(request):
        drop = request.method == method and request.is_conditional
        return proxy.forward_without_condition(request) if drop else proxy.forward(request)

    proxy.rule = rule
    with pytest.raises(UsageError, match=f"ignores If-None-Match {named}"):
        store.prepare()
    assert list(store.list()) == []


@BOTH_PATHS
def test_409_means_send_again(store, proxy, tmp_path, size, unfinished):
    once(proxy, lambda request: request.is_conditional, lambda _: error(409, "ConditionalRequestConflict"))
    assert store.commit("w", [stage(store, tmp_path, "w", "x", bytes(size))]) == [True]
    assert sum(request.is_conditional for request in proxy.requests) == 2
    assert [entry[:2] for entry in store.list()] == [("x", size)]
    assert unfinished("x") == 0


@BOTH_PATHS
def test_a_commit_whose_answer_was_lost_has_still_won(store, proxy, tmp_path, size):
    once(proxy, lambda request: request.is_conditional, lambda request: proxy.forward(request) and None)
    assert store.commit("w", [stage(store, tmp_path, "w", "x", bytes(size))]) == [True]
    assert sum(request.is_conditional for request in proxy.requests) == 2


@BOTH_PATHS
def test_a_failed_upload_leaves_no_name_and_can_be_repeated(store, proxy, tmp_path, size, unfinished):
    staged = stage(store, tmp_path, "w", "x", os.urandom(size))
    proxy.rule = lambda request: error(503, "SlowDown") if request.is_conditional else proxy.forward(request)
    with pytest.raises(StoreError, match="SlowDown"):
        store.commit("w", [staged])
    assert (list(store.list()), unfinished("x")) == ([], 0)
    proxy.rule = proxy.forward
    assert store.commit("w", [staged]) == [True]
    assert store.digest("x") == (size, staged.receipt["sha256"])


def test_parts_are_equal_and_never_too_many(store, proxy, tmp_path):
    store.commit("w", [stage(store, tmp_path, "w", "x", bytes(2 * PART + 7))])
    parts = {
        request.query["partNumber"][0]: len(request.body)
        for request in proxy.requests
        if "partNumber" in request.query
    }
    assert parts == {"1": PART, "2": PART, "3": 7}
    assert s3_upload.part_size(10**12 + 1) * 10_000 > 10**12


def test_tidy_aborts_only_what_was_abandoned(store, proxy, tmp_path, unfinished, monkeypatch):
    def cut_off_at_the_end(request):
        return None if request.is_conditional or request.method == "DELETE" else proxy.forward(request)

    proxy.rule = cut_off_at_the_end
    for writer, name in [("dead", "a"), ("dead", "busy"), ("live", "c")]:
        with pytest.raises(StoreError, match="no answer"):
            store.commit(writer, [stage(store, tmp_path, writer, name, bytes(PART + 1))])
    proxy.rule = proxy.forward

    def left():
        return [name for name in ("a", "busy", "c") if unfinished(name)]

    store.tidy(lambda writer: writer == "dead", ["busy"])
    assert left() == ["a", "busy", "c"]
    with monkeypatch.context() as later:
        later.setattr(s3_upload, "RECENT_SECONDS", 0)
        store.tidy(lambda writer: writer == "dead", ["busy"])
    assert left() == ["busy", "c"]
    store.tidy(lambda writer: True)
    assert (left(), list(store.list())) == ([], [])


def test_a_download_never_mixes_two_versions(store, proxy, bucket, minio, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_reader, "RANGE_BYTES", 10)
    store.write("x", b"a" * 20)

    def replace_first(request):
        minio.client().put_object(Bucket=bucket.removeprefix("s3://"), Key="out/x", Body=b"b" * 20)
        return proxy.forward(request)

    once(proxy, lambda request: request.headers.get("range") == "bytes=10-19", replace_first)
    with pytest.raises(StoreError, match="replaced"):
        store.download("x", tmp_path / "x")


def test_a_stream_resumes_after_a_broken_connection(store, proxy):
    data = os.urandom(300_000)
    store.write("x", data)

    def cut_short(request):
        response = proxy.forward(request)
        response.body = response.body[:100_000]
        return response

    once(proxy, lambda request: True, cut_short)
    assert store.read("x") == data


def test_a_range_past_the_end_of_a_replacement_is_not_taken_for_the_end(store):
    store.write("x", b"a" * 20)
    with store.open_ranges("x") as file:
        store.write("x", b"b")
        file.seek(10)
        with pytest.raises(StoreError, match="replaced"):
            file.read(5)


def test_a_download_resumes_one_of_its_ranges(store, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_reader, "RANGE_BYTES", 200_000)
    data = os.urandom(500_000)
    store.write("x", data)

    def cut_short(request):
        response = proxy.forward(request)
        response.body = response.body[:100_000]
        return response

    once(proxy, lambda request: request.headers.get("range") == "bytes=200000-399999", cut_short)
    proxy.requests.clear()
    store.download("x", tmp_path / "x")
    assert (tmp_path / "x").read_bytes() == data
    assert len(proxy.requests) == 4


def test_a_listing_jumps_over_a_refused_folder(store, proxy, monkeypatch):
    monkeypatch.setattr(s3_reader, "PAGE_KEYS", 2)
    for name in [*(f"skip/{number}" for number in range(9)), "wanted"]:
        store.write(name, b"")
    proxy.requests.clear()
    assert [entry.name for entry in store.list(enter=lambda folder: False)] == ["wanted"]
    assert len(proxy.requests) == 2


def test_a_missing_bucket_is_never_an_absent_file(bucket, tmp_path):
    store = open_store(f"{bucket}-not/out")
    for act in (
        store.stat,
        store.read,
        lambda name: list(store.receipts({name})),
        lambda _: list(store.list()),
    ):
        with pytest.raises(StoreError, match="bucket does not exist"):
            act("x")
    with pytest.raises(UsageError, match="bucket does not exist"):
        store.prepare()


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "not-the-secret", "secret key is wrong"),
        ("AWS_ACCESS_KEY_ID", "not-the-key", "does not know this access key"),
        ("AWS_SECRET_ACCESS_KEY", "", "no complete credentials"),
        ("AWS_ENDPOINT_URL", "not-a-url", "AWS_ENDPOINT_URL should"),
    ],
)
def test_wrong_settings_are_named_without_their_values(bucket, minio, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    store = open_store(bucket)
    with pytest.raises(StoreError, match=cause):
        store.stat("x")
    with pytest.raises(UsageError, match=cause) as caught:
        store.prepare()
    shown = "".join(traceback.format_exception(caught.value))
    assert not any(secret in shown for secret in (minio.env["AWS_SECRET_ACCESS_KEY"], value) if secret)


def test_an_outage_during_prepare_is_not_the_users_fault(store, proxy):
    proxy.rule = lambda request: None
    with pytest.raises(StoreError, match="no answer"):
        store.prepare()


def test_a_store_that_takes_one_write_a_second_to_a_key_is_waited_for(store, proxy, tmp_path):
    written, refused = {}, []

    def as_r2(request):
        if request.method == "PUT" and not request.query:
            if time.monotonic() - written.get(request.path, -1) < 1:
                refused.append(request.path)
                return error(429, "TooManyRequests")
            written[request.path] = time.monotonic()
        return proxy.forward(request)

    proxy.rule = as_r2
    store.prepare()
    store.write("note", b"first")
    store.write("note", b"second")
    assert store.read("note") == b"second" and len(set(refused)) >= 1
