"""What a fresh run would not make is removed or owned up to, and what cannot be remade is kept."""

import pytest

from shardfleet.storage import open_store

pytestmark = pytest.mark.slow

COPY = 'shard.output.write_text("".join(path.read_text() for path in shard.inputs)); return'


def with_inputs(project, place, files, **keys):
    inputs = open_store(f"{place}/in")
    inputs.prepare()
    for name, text in files.items():
        inputs.write(name, text.encode())
    project.handler(COPY)
    project.configure(input=f"{place}/in", output=f"{place}/out", **keys)
    project.cli("run", "run.toml")
    return inputs


def test_a_split_file_that_shrinks_loses_its_last_pieces(project, place):
    inputs = with_inputs(project, place, {"big.txt": "a line\n" * 40}, split=70)
    inputs.write("big.txt", b"a line\n" * 15)
    project.cli("redo", "run.toml", "--changed")
    project.cli("run", "run.toml")
    assert project.contents() == {"big_00000.txt": "a line\n" * 10, "big_00001.txt": "a line\n" * 5}


def test_renaming_a_subfolder_does_not_double_its_groups(project):
    with_inputs(project, project.folder, {f"old/{n}.txt": str(n) for n in range(4)}, files_per_shard=2)
    (project.folder / "in/old").rename(project.folder / "in/new")
    project.follow(project.cli("run", "run.toml", expect=2).stderr)
    assert project.contents() == {"shard_00000.txt": "01", "shard_00001.txt": "23"}


def test_an_output_whose_input_is_gone_is_counted_and_goes_only_when_asked_for(project, place):
    inputs = with_inputs(project, place, {"a.txt": "a", "b.txt": "b"})
    inputs.delete(["a.txt"])
    for target in ("run.toml", f"{place}/out"):
        assert "could not be remade" in project.cli("redo", target, "a.txt", expect=2).stderr
    assert "Keeping 1 output" in project.cli("redo", "run.toml", "--all").stderr
    assert project.outputs() == ["a.txt"]

    project.cli("run", "run.toml", "--redo-changed", expect=2)
    project.cli("run", "run.toml", "--orphans", "keep")
    summary = project.cli("run", "run.toml").stdout
    assert "Kept 1 output whose inputs are gone: a.txt." in summary
    assert project.status().caveats.orphans == 1
    assert "Deleted 1 output" in project.follow(summary).stdout
    assert project.contents() == {"b.txt": "b"} and project.records.summary().shards == 1


def test_outputs_of_older_code_are_counted_and_can_be_remade(project):
    project.setup(3)
    project.cli("run", "run.toml", "--limit", "2")
    project.handler("edited = True")
    assert "h.py:f" in project.cli("run", "run.toml", expect=2).stderr
    project.cli("run", "run.toml", "--keep-changed")
    summary = project.cli("run", "run.toml").stdout
    assert "Kept 2 outputs made by other code" in summary and project.status().caveats.old_code == 2
    assert "Requeued 2 shards" in project.follow(summary).stdout
    assert "other code" not in project.cli("run", "run.toml").stdout
    assert project.starts() == {"s000.txt": 2, "s001.txt": 2, "s002.txt": 1}


def test_a_copied_output_is_a_run_of_its_own(project, place):
    shards = project.setup(3, output=f"{place}/out")
    project.publish()
    original, copy = project.records, open_store(f"{place}/copy")
    copy.prepare()
    for entry in original.store.list():
        copy.write(entry.name, original.store.read(entry.name))
    project.configure(output=copy.location)
    assert "is now a run of its own" in project.cli("run", "run.toml").stderr
    project.assert_complete(shards)
    assert project.run_id != original.require_run().run_id and not original.outputs()

    project.configure(output=original.store.location)
    assert project.status().shards.queued == 3
    project.consume().finish()
    project.assert_complete(shards)


def test_a_second_name_for_the_output_is_the_same_run(project):
    shards = project.setup(2)
    run_id = project.publish().run_id
    (project.folder / "mount").symlink_to(project.out)
    project.configure(output="mount")
    project.cli("run", "run.toml")
    project.assert_complete(shards)
    assert project.run_id == run_id
