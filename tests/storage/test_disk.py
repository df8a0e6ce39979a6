import errno
import shutil

import pytest

from shardfleet.spec.errors import StoreError, UsageError
from shardfleet.storage import open_store
from tests.storage.helpers import stage


@pytest.fixture
def store(tmp_path):
    store = open_store(str(tmp_path / "out"))
    store.prepare()
    return store


def test_a_torn_journal_loses_only_its_torn_row(store, tmp_path):
    store.commit("w", [stage(store, tmp_path, "w", "a", b"1")])
    with (tmp_path / "out/_shardfleet/journals/w.jsonl").open("ab") as journal:
        journal.write(b'\n[[{"id":"b","outp\0\0')
    store.commit("w", [stage(store, tmp_path, "w", "c", b"3")])
    assert [receipt["output"] for receipt in store.receipts({"a", "b", "c"})] == ["a", "c"]


def test_a_copied_folder_keeps_the_winners_receipts(store, tmp_path):
    winner = stage(store, tmp_path, "z", "x", b"won")
    store.commit("z", [winner])
    store.commit("a", [stage(store, tmp_path, "a", "x", b"not")])
    shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copyfile)
    assert list(open_store(str(tmp_path / "copy")).receipts({"x"})) == [winner.receipt]


@pytest.mark.parametrize("mount_point_stays", [False, True])
def test_nothing_is_written_where_the_root_has_vanished(store, tmp_path, mount_point_stays):
    staged = stage(store, tmp_path, "w", "en/x", b"1")
    (tmp_path / "out").rename(tmp_path / "unmounted")
    if mount_point_stays:
        (tmp_path / "out").mkdir()
    for act in (
        lambda: store.commit("w", [staged]),
        lambda: store.write("en/x", b"1"),
        lambda: store.staging("w", tmp_path),
    ):
        with pytest.raises(StoreError, match="mounted"):
            act()
    assert list(tmp_path.glob("out/*")) == []


def test_a_bad_download_target_is_not_an_absent_source(store, tmp_path):
    store.write("x", b"1")
    with pytest.raises(StoreError):
        store.download("x", tmp_path / "no folder/x")


def test_an_output_below_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="can write to"):
        open_store(str(tmp_path / "file/out")).prepare()


def test_a_link_back_up_the_tree_is_listed_once(store, tmp_path):
    store.write("a/x", b"1")
    (tmp_path / "out/a/up").symlink_to("..")
    assert [entry.name for entry in store.list()] == ["a/x"]


def test_tidy_spares_live_writers(store, tmp_path):
    live, dead = store.staging("live", tmp_path), store.staging("dead", tmp_path)
    store.tidy(lambda writer: writer == "dead")
    assert (live.exists(), dead.exists()) == (True, False)


def test_a_mount_that_cannot_commit_atomically_is_refused_in_favour_of_its_bucket(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr("os.link", refuse)
    open_store(str(tmp_path / "no links")).prepare()  # a rename that spares an existing file will do
    monkeypatch.setattr("shardfleet.storage.durable._RENAME_NOREPLACE", 1 << 20)  # EINVAL, as from FUSE
    with pytest.raises(UsageError, match=r"(?s)cannot commit atomically.*s3fs.*s3://"):
        open_store(str(tmp_path / "mount")).prepare()
