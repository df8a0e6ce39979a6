"""Only whole bytes that nobody can still change are committed."""

import io
import tarfile

import pytest

from shardfleet import ShardfleetError
from shardfleet.testing import run_shard

pytestmark = pytest.mark.slow

WRITERS = """
import gc, io, subprocess, tarfile

def packed(shard):
    tar = tarfile.open(shard.output, "w")
    member = tarfile.TarInfo("a.txt")
    member.size = 5
    tar.addfile(member, io.BytesIO(b"hello"))
    return tar

class f:
    def __call__(self, shard):
        getattr(self, shard.input.stem)(shard)

    def dropped_tar(self, shard):
        packed(shard)

    def collected_tar(self, shard):
        tar = packed(shard)
        tar.cycle = tar
        del tar
        gc.collect()

    def kept_writer(self, shard):
        self.file = open(shard.output, "w")
        self.file.write("still in the buffer")

    def endless_child(self, shard):
        subprocess.Popen(["sleep", "600"], stdout=open(shard.output, "w"))

    def slow_child(self, shard):
        subprocess.Popen(["sh", "-c", 'sleep 0.2; echo one > "$0"; sleep 0.2; echo two >> "$0"', shard.output])

    def hard_link(self, shard):
        (HERE / "shared").write_text("as it was")
        os.link(HERE / "shared", shard.output)

    def closed_tar(self, shard):
        packed(shard).close()
"""
TORN = ["collected_tar", "dropped_tar", "endless_child", "kept_writer"]


def test_an_output_that_is_still_being_written_fails_and_a_linked_one_is_copied(project, place):
    project.module(WRITERS)
    project.configure(input="in", output=f"{place}/out", max_attempts=1)
    for name in [*TORN, "slow_child", "hard_link", "closed_tar"]:
        project.write(f"in/{name}", "")
    project.cli("run", "run.toml", expect=4, env={"SHARDFLEET_SCRATCH": str(project.folder / "scratch")})

    failures = {one.shard: one for one in project.status().failures}
    assert {shard: one.cause for shard, one in failures.items()} == dict.fromkeys(TORN, "unclosed")
    assert "sleep, pid" in failures["endless_child"].error and "close()" in failures["kept_writer"].error
    (project.folder / "shared").write_text("changed later")
    store = project.records.store
    assert project.outputs() == ["closed_tar", "hard_link", "slow_child"]
    assert (store.read("hard_link"), store.read("slow_child")) == (b"as it was", b"one\ntwo\n")
    with tarfile.open(fileobj=io.BytesIO(store.read("closed_tar"))) as tar:
        assert tar.getnames() == ["a.txt"]


def test_a_handlers_own_tests_meet_the_same_check():
    kept = []

    def handler(shard):
        kept.append(shard.output.open("w"))

    with pytest.raises(ShardfleetError, match="still open for writing"):
        run_shard(handler)
    kept[0].close()


def test_files_beside_the_output_are_owned_up_to(project):
    project.setup(2, 'shard.output.with_suffix(".srt").write_text("lost")')
    result = project.cli("run", "run.toml")
    assert "beside shard.output, and only that one file is kept" in result.stderr
    assert "Discarded 2 files" in result.stdout
    assert project.outputs() == ["s000.txt", "s001.txt"]
