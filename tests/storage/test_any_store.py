"""What a folder and a bucket must both do."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardfleet.storage import open_store, s3_reader, s3_upload
from tests.storage.helpers import PART, stage


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_reader, "PAGE_KEYS", 2)
    monkeypatch.setattr(s3_upload, "PART_BYTES", PART)
    monkeypatch.setattr(s3_reader, "RANGE_BYTES", 100_000)
    root = request.getfixturevalue("bucket") if request.param == "s3" else tmp_path
    store = open_store(f"{root}/my run")
    store.prepare()
    return store


def test_write_create_and_delete(store):
    name = "a b/é+%20&.txt"
    assert list(store.list()) == []
    assert (store.stat(name), store.read(name)) == (None, None)
    assert store.create(name, b"one")
    assert not store.create(name, b"one")
    store.write(name, b"three")
    assert store.read(name) == b"three"
    assert list(store.list()) == [store.stat(name)]
    assert store.stat("a b") is None
    store.delete([name, "never there"])
    assert store.stat(name) is None


def test_listing_spans_pages_and_skips_refused_folders(store):
    names = ["a/1", "a/2", "a/deep/3", "b/1", "b/2", "b/3", "b/deep/4", "b0", "c/1"]
    for name in names:
        store.write(name, b"")
    assert [entry.name for entry in store.list()] == names
    assert [entry.name for entry in store.list("b", lambda folder: False)] == ["b/1", "b/2", "b/3"]
    kept = [entry.name for entry in store.list(enter=lambda folder: folder not in ("b", "a/deep"))]
    assert kept == ["a/1", "a/2", "b0", "c/1"]
    assert list(store.list("absent")) == []


@pytest.mark.parametrize("size", [1, PART + 1])
def test_of_racing_writers_one_wins_with_its_own_receipt(store, tmp_path, size):
    rivals = [stage(store, tmp_path, f"w{n}", "en/x.bin", bytes([n]) * size, rows=n) for n in range(4)]
    start = threading.Barrier(len(rivals))

    def commit(staged):
        start.wait()
        return open_store(store.location).commit(staged.receipt["consumer"], [staged])[0]

    with ThreadPoolExecutor(len(rivals)) as pool:
        won = list(pool.map(commit, rivals))
        assert list(pool.map(commit, rivals)) == won
    assert won.count(True) == 1
    receipt = rivals[won.index(True)].receipt
    assert store.digest("en/x.bin") == (size, receipt["sha256"])
    assert list(store.receipts({"en/x.bin"})) == [receipt]


def test_a_second_attempt_with_the_same_bytes_still_loses(store, tmp_path):
    first, second = (stage(store, tmp_path, "w", "x", b"same") for _ in range(2))
    assert [store.commit("w", [first]), store.commit("w", [second])] == [[True], [False]]


def test_a_batch_answers_for_each_file_and_keeps_long_receipts(store, tmp_path):
    store.write("taken", b"by hand")
    many = {f"{n}é".ljust(64, "x"): n / 7 for n in range(32)}
    batch = [
        stage(store, tmp_path, "w", "é", b""),
        stage(store, tmp_path, "w", "taken", b"2", **many),
        stage(store, tmp_path, "w", "long", b"3", **many),
    ]
    assert store.commit("w", batch) == [True, False, True]
    wanted = {"é", "taken", "long", "absent"}
    found = {receipt["output"]: receipt for receipt in store.receipts(wanted)}
    assert found == {"é": batch[0].receipt, "long": batch[2].receipt}
    assert wanted == {"taken", "absent"}


def test_a_remade_output_has_the_new_receipt(store, tmp_path):
    store.commit("w", [stage(store, tmp_path, "w", "x", b"old", rows=1)])
    store.delete(["x"])
    store.commit("w", [stage(store, tmp_path, "w", "x", b"new", rows=2)])
    assert [receipt["counts"] for receipt in store.receipts({"x"})] == [{"rows": 2}]
