"""Changing a run after it has begun: new inputs, changed inputs, redo, verify and stages."""

import json
import shutil

import pytest

from tests.support.project import PRELUDE

pytestmark = pytest.mark.slow


def remade(project):
    return sorted(shard for shard, count in project.starts().items() if count > 1)


def test_inputs_that_come_change_and_go(project):
    shards = project.setup(4)
    project.cli("run", "run.toml")
    project.write("in/new.txt", "new")
    project.write("in/s001.txt", "edited")
    (project.folder / "in/s002.txt").unlink()

    refusal = project.cli("run", "run.toml", expect=2).stderr
    assert (
        "s001.txt" in refusal and "--redo-changed --orphans delete" in refusal and "--keep-changed" in refusal
    )
    assert (project.out / "_SUCCESS").exists()
    project.cli("redo", "run.toml", "--changed")
    assert not (project.out / "_SUCCESS").exists()
    project.consume().finish()
    project.assert_complete([*shards, "new.txt"])
    assert remade(project) == ["s001.txt"]

    project.write("in/s003.txt", "edited too")
    project.cli("publish", "run.toml", "--keep-changed", "--orphans", "keep")
    project.cli("run", "run.toml")
    assert remade(project) == ["s001.txt"]


def test_deleting_a_bad_input_lets_the_run_complete(project):
    shards = project.setup(3, 'assert shard.id != "s001.txt"', max_attempts=1)
    project.cli("run", "run.toml", expect=4)
    (project.folder / "in/s001.txt").unlink()
    assert "Dropping 1 shard" in project.cli("run", "run.toml").stderr
    project.assert_complete([shards[0], shards[2]])
    assert project.status().shards.model_dump() == {
        "total": 2,
        "done": 2,
        "running": 0,
        "queued": 0,
        "failed": 0,
        "held": 0,
    }


def test_a_queued_manifest_row_that_changes_is_handled_as_it_now_stands(project):
    project.handler("shard.output.write_text(shard.fields['speaker']); return")
    project.configure(input=None, manifest="rows.csv", suffix=".txt")
    project.write("rows.csv", "id,speaker\n007,old\n008,010\n")
    project.publish()
    project.write("rows.csv", "id,speaker\n007,new\n008,010\n")
    project.cli("run", "run.toml")
    assert [(project.out / name).read_text() for name in ("007.txt", "008.txt")] == ["new", "010"]
    assert set(project.starts().values()) == {1}


def test_verify_finds_damage_and_redo_chooses_by_id_code_and_consumer(project):
    shards = project.setup(4)
    project.cli("run", "run.toml")
    (project.out / "s001.txt").write_text("MADE s001.txt")
    assert "s001.txt does not match" in project.cli("verify", "out", expect=4).stdout
    assert "Did you mean `s001.txt`" in project.cli("redo", "out", "s01.txt", expect=2).stderr

    project.cli("redo", "out", "s001.txt")
    project.handler("edited = True")
    project.cli("run", "run.toml", "--keep-changed")
    assert remade(project) == ["s001.txt"]
    assert "4 outputs verified" in project.cli("verify", "out").stdout

    receipts = project.receipts()
    assert (
        "Requeued 3 shards"
        in project.cli("redo", "out", "--code-hash", receipts["s000.txt"]["code_hash"][:8]).stdout
    )
    assert project.outputs() == ["s001.txt"]
    assert (
        "Requeued 1 shard"
        in project.cli("redo", "out", "--consumer", receipts["s001.txt"]["consumer"]).stdout
    )
    project.consume().finish()
    project.assert_complete(shards)
    assert project.status().counts == {"rows": 4}


def test_outputs_that_were_already_there_are_adopted(project):
    project.setup(3)
    project.write("out/s001.txt", "from an older script")
    assert "did not make 1 file" in project.cli("run", "run.toml", expect=2).stderr
    project.cli("run", "run.toml", "--keep-changed")
    project.cli("run", "run.toml")
    assert sorted(project.starts()) == ["s000.txt", "s002.txt"]
    receipt = project.receipts()["s001.txt"]
    assert (receipt["consumer"], receipt["counts"], receipt["bytes"]) == (None, {}, 20)


def test_a_moved_output_is_the_same_run(project):
    shards = project.setup(3)
    project.cli("run", "run.toml")
    run_id = project.run_id
    shutil.copytree(project.out, project.folder / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(project.out)
    (project.folder / "moved/s000.txt").unlink()
    project.configure(output="moved")
    project.cli("run", "run.toml")
    project.assert_complete(shards)
    assert project.run_id == run_id and remade(project) == ["s000.txt"]


def test_stages_skip_stop_and_notice_an_upstream_change(project):
    project.setup(2, 'assert not (HERE / "broken").exists()', max_attempts=1)
    project.write(
        "second.py", PRELUDE + "def f(shard):\n    note('second', shard=shard.id)\n    finish(shard)\n"
    )
    project.write(
        "second.toml", 'handler = "second.py:f"\ninput = "out"\noutput = "out2"\nafter = ["run.toml"]\n'
    )
    assert "has no _SUCCESS" in project.cli("run", "second.toml", expect=5).stderr

    broken = project.write("broken", "")
    project.cli("run", "run.toml", "second.toml", expect=4)
    assert not (project.folder / "out2").exists()
    broken.unlink()
    project.cli("retry", "out")
    project.cli("run", "run.toml", "second.toml")
    assert sorted(row["shard"] for row in project.notes("second")) == ["s000.txt", "s001.txt"]

    before = project.starts()
    assert project.cli("run", "run.toml", "second.toml").stdout.count("complete") == 2
    assert project.starts() == before and len(project.notes("second")) == 2

    project.cli("redo", "out", "s001.txt")
    project.write("third.toml", 'handler = "second.py:f"\ninput = "out"\noutput = "out3"\n')
    assert "has no _SUCCESS" in project.cli("run", "third.toml", expect=5).stderr
    project.cli("run", "run.toml", "second.toml")  # the same bytes are no change
    assert len(project.notes("second")) == 2
    project.handler('shard.output.write_text("other"); return')
    project.cli("run", "run.toml", "--redo-changed")
    refusal = project.cli("run", "second.toml", expect=2).stderr
    assert "2 outputs has changed: s000.txt, s001.txt" in refusal


def test_split_puts_every_line_in_exactly_one_shard(project):
    lines = [json.dumps({"n": n, "text": "x" * (n % 50)}) for n in range(3000)]
    project.write("in/big.jsonl", "\n".join(lines))
    project.handler("shard.output.write_bytes(shard.input.read_bytes()); return")
    project.configure(input="in", split="10KB")
    project.cli("run", "run.toml")
    assert len(project.outputs()) > 10
    assert "".join((project.out / name).read_text() for name in project.outputs()) == "\n".join(lines)


def test_files_added_later_form_new_groups(project):
    body = 'shard.output.write_text(" ".join(path.name for path in shard.inputs)); return'
    project.setup(5, body, files_per_shard=2)
    project.cli("run", "run.toml")
    project.write("in/a-first.txt", "sorts before the rest")
    project.cli("run", "run.toml")
    assert [(project.out / name).read_text() for name in project.outputs()] == [
        "s000.txt s001.txt", "s002.txt s003.txt", "s004.txt", "a-first.txt",
    ]  # fmt: skip
    assert not remade(project)
