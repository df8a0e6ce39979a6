"""An output is made from its input as it was published, or not at all."""

import os
import shutil

import pytest

from shardfleet.storage import open_store

pytestmark = pytest.mark.slow

COPY = "shard.output.write_bytes(shard.input.read_bytes()); return"


def causes(project):
    return {one.shard: one.cause for one in project.status().failures}


def test_an_input_that_changes_before_it_is_fetched_fails_until_it_is_published_again(project, place):
    inputs = open_store(f"{place}/in")
    inputs.prepare()
    for name in "abc":
        inputs.write(f"{name}.txt", b"old")
    project.handler(COPY)
    project.configure(input=f"{place}/in/*.txt", output=f"{place}/out")
    project.publish()
    inputs.write("b.txt", b"new")  # of the same size
    project.consume().finish(expect=4)
    assert causes(project) == {"b.txt": "input"} and "b.txt" not in project.starts()
    assert "has changed since it was published" in project.status().failures[0].error

    project.cli("run", "run.toml")
    assert project.contents() == {"a.txt": "old", "b.txt": "new", "c.txt": "old"}


def test_an_input_that_changes_under_the_handler_is_not_committed(project, place):
    inputs = open_store(f"{place}/in")
    inputs.prepare()
    inputs.write("a.txt", b"old")
    project.handler(f"gate(); {COPY}")
    project.configure(input=f"{place}/in/*.txt", output=f"{place}/out")
    command = project.start("run", "run.toml")
    project.wait_starts(1)
    inputs.write("a.txt", b"new")
    project.open_gate()
    command.finish(expect=4)
    assert causes(project) == {"a.txt": "input"} and not project.outputs()


def test_a_split_file_that_is_replaced_never_gives_pieces_of_both(project, place):
    inputs = open_store(f"{place}/in")
    inputs.prepare()
    inputs.write("big.txt", b"old line\n" * 40)
    project.handler(f"gate() if shard.id > 'big_00001.txt' else None\n{COPY}")
    project.configure(input=f"{place}/in/*.txt", output=f"{place}/out", split=90)
    command = project.start("run", "run.toml")
    project.wait_status(lambda status: status.shards.done == 2, "two pieces")
    inputs.write("big.txt", b"new line\n" * 40)
    project.open_gate()
    command.finish(expect=4)
    assert "".join(project.contents().values()) == "old line\n" * 20

    project.follow(project.cli("run", "run.toml", expect=2).stderr)
    assert "".join(project.contents().values()) == "new line\n" * 40


def test_a_host_with_its_own_copies_works_and_an_outdated_copy_does_not(project):
    project.setup(4, COPY)
    project.publish()
    copies = shutil.copytree(project.folder / "in", project.folder / "theirs")
    (copies / "s002.txt").write_text("text 999999\n")
    for path in copies.iterdir():
        os.utime(path, (1, 1))
    project.consume("--input", "theirs/*.txt").finish(expect=4)
    assert causes(project) == {"s002.txt": "input"}
    assert project.outputs() == ["s000.txt", "s001.txt", "s003.txt"]
