"""`writes = "folder"` and `"stdout"`, through whole runs."""

import hashlib
import os
import shutil

import pytest

from shardfleet import ShardfleetError
from shardfleet.spec.receipt import adopted
from shardfleet.storage import open_store
from shardfleet.storage.base import Staged
from shardfleet.testing import run_shard
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

FRAMES = """
    (shard.output / "frames").mkdir()
    for number in range(int(os.environ.get("FRAMES", 3))):
        (shard.output / f"frames/{number}.txt").write_text(f"{shard.id} {os.getpid()}")
    shard.count(rows=1)
    return
"""


def files_of(project):
    return sorted(entry.name for entry in project.records.store.list() if entry.name[0] != "_")


def test_folders_are_verified_redone_and_read_by_a_later_stage(project, place):
    project.setup(2, FRAMES, writes="folder", output=f"{place}/out")
    project.cli("run", "run.toml", env={"FRAMES": "200"})
    assert project.outputs() == ["s000", "s001"] and len(files_of(project)) == 400
    receipt, store = project.receipts()["s000.txt"], project.records.store
    first = store.read("s000/frames/0.txt")
    assert len(receipt["files"]) == 200 and receipt["bytes"] == 200 * len(first)
    assert receipt["files"][0] == {
        "name": "frames/0.txt",
        "bytes": len(first),
        "sha256": hashlib.sha256(first).hexdigest(),
    }

    store.delete(["s000/frames/7.txt"])
    store.write("s001/extra", b"")
    report = project.cli("verify", "run.toml", expect=4).stdout
    assert "s000/frames/7.txt is missing" in report and "s001/extra is not in its receipt" in report
    assert "did not make" in project.cli("run", "run.toml", "--overwrite", expect=2).stderr
    assert "did not make" in project.cli("redo", "run.toml", "s001", expect=2).stderr
    store.delete(["s001/extra"])
    project.follow(report)
    project.cli("redo", "run.toml", "s001")
    assert not files_of(project)

    merge = 'command = ["cat", "{inputs}"]\nwrites = "stdout"\nfiles_per_shard = "all"\nafter = "run.toml"\n'
    project.write("merge.toml", f'{merge}input = "{place}/out"\noutput = "merged"\n')
    project.cli("run", "run.toml", "merge.toml")
    assert (project.folder / "merged/shard_00000.txt").read_text().count("s001.txt") == 3
    assert project.status().counts == {"rows": 2}


def test_a_deleted_folder_is_remade_and_anothers_is_adopted_and_kept(project, place):
    project.setup(3, FRAMES, writes="folder", output=f"{place}/out")
    (store := open_store(f"{place}/out")).prepare()
    store.write("s002/theirs.txt", b"mine")
    refusal = project.cli("run", "run.toml", expect=2).stderr
    assert "Kept 1 output that shardfleet did not make" in project.follow(refusal).stdout
    store.delete([entry.name for entry in store.list("s000")])
    shutil.rmtree(project.out / "s000", ignore_errors=True)
    project.cli("run", "run.toml")
    assert project.starts() == {"s000.txt": 2, "s001.txt": 1}
    project.cli("run", "run.toml", "--overwrite", env={"FRAMES": "1"})
    assert files_of(project) == ["s000/frames/0.txt", "s001/frames/0.txt", "s002/theirs.txt"]


def test_a_folder_that_a_late_writer_puts_back_after_a_redo_is_replaced(project, place):
    project.setup(1, FRAMES, writes="folder", output=f"{place}/out")
    project.publish()
    project.cli("redo", "run.toml", "s000.txt")
    (late := project.records.store.staging("late", project.folder) / "0").mkdir()
    (late / "old.txt").write_text("from before the redo")
    receipt = adopted("s000.txt", "s000", open_store(str(late.parent)).folder_content("0"))
    staged = Staged(str(late), receipt | {"consumer": "late", "generation": 0})
    assert project.records.committed().commit("late", [staged]) == [True]
    project.cli("run", "run.toml")
    assert files_of(project) == [f"s000/frames/{number}.txt" for number in range(3)]


def test_another_consumer_finishes_a_dead_winners_commit_without_the_handler(project, bucket):
    shards = project.setup(1, FRAMES, writes="folder", output=f"{bucket}/out")
    project.publish()
    doomed = project.consume(env={"FRAMES": "200"})
    wait_for(lambda: next(project.records.store.list("s000"), None), "the first copy")
    project.kill_everything()
    assert doomed.returncode
    project.cli("run", "run.toml")
    assert len(files_of(project)) == 200 and project.starts() == dict.fromkeys(shards, 1)
    assert project.status().counts == {"rows": 1} and not list(
        project.records.store.list("_shardfleet/staged")
    )


def test_commands_that_write_several_files_or_print_work_from_flags(project):
    project.write("in/a.txt", "one\ntwo\n")
    project.cli(
        "run",
        "--command",
        "split -l 1 {input} {output}/",
        "--writes",
        "folder",
        "--input",
        "in",
        "--output",
        "parts",
    )
    assert {path.name: path.read_text() for path in (project.folder / "parts/a").iterdir()} == {
        "aa": "one\n",
        "ab": "two\n",
    }
    flags = ["--command", "sha256sum {input}", "--input", "in", "--output", "sums"]
    assert 'writes = "stdout"' in project.cli("try", *flags, expect=2).stderr
    project.cli("run", *flags, "--writes", "stdout", "--concurrency", "2")
    assert (project.folder / "sums/a.txt").read_text().split()[0] == hashlib.sha256(b"one\ntwo\n").hexdigest()


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda folder: None, "left shard.output empty"),
        (lambda folder: (folder / "out").symlink_to(__file__), "link to nothing inside"),
        (lambda folder: (folder / "up").symlink_to(".."), "link to nothing inside"),
        (lambda folder: os.mkfifo(folder / "pipe"), "neither a file nor a folder"),
        (lambda folder: (folder / "_shardfleet").mkdir(), "reserved name"),
    ],
)
def test_what_a_folder_may_not_hold(write, cause):
    with pytest.raises(ShardfleetError, match=cause):
        run_shard(lambda shard: write(shard.output), writes="folder")


def test_links_inside_a_folder_become_copies_and_an_open_file_fails_it():
    def linking(shard):
        (shard.output / "a").mkdir()
        (shard.output / "a/1").write_text("x")
        (shard.output / "latest").symlink_to("a")
        (shard.output / "one").symlink_to(shard.output / "a/1")

    folder = run_shard(linking, writes="folder").output
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    assert (folder / "latest/1").read_text() == (folder / "one").read_text() == "x"
    kept = []
    with pytest.raises(ShardfleetError, match="still open"):
        run_shard(lambda shard: kept.append((shard.output / "log").open("w")), writes="folder")
    kept[0].close()
