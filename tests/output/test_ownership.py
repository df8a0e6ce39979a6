"""Nothing without a receipt is deleted or replaced, and a receipt belongs to one content."""

import os
import shutil

import pytest

from shardfleet.output.receipts import SET_ASIDE, altered_outputs, ownership_of
from shardfleet.output.records import Records
from shardfleet.spec.errors import UsageError
from shardfleet.storage import open_store
from shardfleet.storage.disk import DiskStore
from tests.inputs.helpers import ids_in, make_files
from tests.storage.helpers import stage

MINE = b"mine s000.txt"  # as long as what the handler makes


def test_an_edit_of_the_same_size_loses_its_receipt_and_a_copy_is_hashed_once(tmp_path, monkeypatch):
    store = open_store(str(tmp_path / "out"))
    store.prepare()
    batch = [stage(store, tmp_path, "w", name, b"made") for name in "abc"]
    store.commit(
        "w", [one._replace(receipt=one.receipt | {"consumer": "w", "generation": 0}) for one in batch]
    )
    (tmp_path / "out/b").write_bytes(b"edit")
    os.utime(tmp_path / "out/b", (1, 1))
    (tmp_path / "out/c").write_bytes(b"")
    (tmp_path / "out/d").write_bytes(b"made")
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    for name in ("out", "copy"):
        records = Records(open_store(str(tmp_path / name)))
        assert ownership_of(records, set("abcd")) == ({"a", "c"}, {"b"}, {"d"})
    records.store.remember_receipts()
    monkeypatch.delattr(DiskStore, "open")
    assert [receipt["output"] for receipt in records.store.receipts({"a"})] == ["a"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_file_that_was_mended_by_hand_after_a_redo_stays(project, place):
    project.setup(2, output=f"{place}/out")
    project.cli("run", "run.toml")
    project.cli("redo", "run.toml", "s000.txt")
    project.records.store.write("s000.txt", MINE)
    refusal = project.cli("run", "run.toml", expect=2).stderr
    assert "Kept 1 output that shardfleet did not make" in project.follow(refusal).stdout
    assert "deletes only what it made" in project.cli("redo", "run.toml", "s000.txt", expect=2).stderr
    assert "Requeued 1 shard" in project.cli("redo", "run.toml", "--all").stdout
    project.write("in/s000.txt", "changed")
    project.cli("run", "run.toml", "--redo-changed", expect=2)
    (project.folder / "in/s000.txt").unlink()
    assert "Deleted 0 outputs" in project.cli("redo", "run.toml", "--orphans").stdout
    project.cli("run", "run.toml", "--overwrite")
    assert project.contents() == {"s000.txt": MINE.decode(), "s001.txt": "made s001.txt"}


@pytest.mark.slow
@pytest.mark.parametrize("writes", ["file", "folder"])
def test_an_altered_output_is_no_success_and_is_set_aside_only_when_asked(project, place, writes):
    body = '(shard.output / "a" if shard.output.is_dir() else shard.output).write_text("made"); return'
    project.setup(2, body, output=f"{place}/out", writes=writes)
    first, second = ("s000.txt", "s001.txt") if writes == "file" else ("s000/a", "s001/a")
    project.cli("run", "run.toml")
    store = project.records.store
    store.write(first, b"edited")
    for command in (["consume"], ["run", "--overwrite"], ["run"]):
        refusal = project.cli(*command, "run.toml", expect=2).stderr
        assert "is not what its receipt says" in refusal
    assert "Requeued 1 shard" in project.cli("redo", "run.toml", "--all").stdout
    project.follow(refusal)
    assert store.read(first) == b"made" and not altered_outputs(project.records)
    assert [store.read(entry.name) for entry in store.list(SET_ASIDE)] == [b"edited"]

    store.write(second, b"edited too")
    assert (
        "Kept 1 output that shardfleet did not make"
        in project.cli("run", "run.toml", "--keep-changed").stdout
    )
    project.cli("run", "run.toml")
    assert store.read(second) == b"edited too" and store.stat("_SUCCESS")


@pytest.mark.slow
def test_an_output_that_is_emptied_in_mid_run_is_no_success(project):
    project.setup(2, 'if shard.id == "s001.txt": gate()')
    command = project.start("run", "run.toml")
    project.wait_status(lambda status: status.shards.done == 1, "the first output")
    (project.out / "s000.txt").write_bytes(b"")
    project.open_gate()
    assert "damaged or edited since they were made: s000.txt" in command.finish(expect=4)
    project.cli("run", "run.toml", "--redo-changed")
    project.assert_complete(["s000.txt", "s001.txt"])


@pytest.mark.parametrize("target", ["out/kept/a.txt", "out/kept"])
def test_an_input_that_leads_into_the_output_is_refused(tmp_path, target):
    make_files(tmp_path, "out/kept/a.txt", "in/b.txt")
    (tmp_path / "in/link").symlink_to(tmp_path / target)
    (tmp_path / "m.txt").write_text("in/link" if target.endswith(".txt") else "in/link/a.txt")
    for keys in ({"input": "in"}, {"manifest": "m.txt"}):
        with pytest.raises(UsageError, match="in this run's output"):
            ids_in(tmp_path, **keys)
