"""No input is dropped or invented, and no two outputs share a name."""

import os

import pytest

from shardfleet import ShardfleetError
from shardfleet.planning.apply import prepare
from shardfleet.planning.plan import Plan
from shardfleet.spec.shard_spec import Naming, ShardSpec, Source


@pytest.mark.parametrize(
    ("shard_id", "source", "name"),
    [
        ("talk.v1.2", "talk.wav", "talk.v1.2.json"),
        ("2401.00001", "2401.00001", "2401.00001.json"),
        ("Dr. No", None, "Dr. No.json"),
        ("007.wav", None, "007.json"),
        ("007.WAV", None, "007.json"),
        ("scan.rare", "scans/scan.rare", "scan.json"),
    ],
)
def test_only_a_real_suffix_is_replaced_in_a_manifests_id(shard_id, source, name):
    job = ShardSpec(shard_id, (Source(source, 0, ""),) if source else (), {})
    assert job.output_name(Naming.of({"shards_from": "manifest", "suffix": ".json"})) == name


def test_ids_that_differ_in_case_are_refused_where_they_would_share_a_file(project):
    project.setup(0, input=None, manifest="rows.csv")
    project.write("rows.csv", "id\nTalk\ntalk\n")
    with Plan(project.run, project.records) as plan:
        prepare(plan)
        (project.out / "_SHARDFLEET").symlink_to("_shardfleet")  # as a disk that ignores case answers
        with pytest.raises(ShardfleetError, match="`Talk` and `talk` would be one file"):
            prepare(plan)


@pytest.mark.slow
def test_a_dangling_link_is_refused_unless_its_output_exists(project):
    project.setup(1)
    content = project.write("annex/content", "x")
    (project.folder / "in/linked.txt").symlink_to(content)
    content.rename(project.folder / "elsewhere")
    assert "linked.txt" in (text := project.cli("run", "run.toml", expect=2).stderr) and "dvc pull" in text

    (project.folder / "elsewhere").rename(content)
    project.cli("run", "run.toml")
    content.unlink()
    assert "inputs are gone: linked.txt" in project.cli("run", "run.toml", "--orphans", "keep").stdout


def test_every_input_flag_counts(project):
    project.setup(0)
    for name in ("en/a.txt", "fr/a.txt", "de/a.txt"):
        project.write(f"in/{name}", "x")
    project.cli("run", "run.toml", "--input", "in/en", "--input", "in/fr/*.txt", "--input", "in/en/a.txt")
    project.assert_complete(["en/a.txt", "fr/a.txt"])
    twice = project.cli("run", "run.toml", "--manifest", "a.csv", "--manifest", "b.csv", expect=2)
    assert "more than once" in twice.stderr


@pytest.mark.parametrize("inner_first", [True, False])
def test_another_runs_outputs_are_never_adopted(project, place, inner_first):
    project.setup(0)
    project.write("in/en/a.txt", "x")
    inner, outer = {"input": "in/en", "output": f"{place}/out/en"}, {"input": "in", "output": f"{place}/out"}
    project.configure(**inner if inner_first else outer)
    project.publish()
    project.configure(**outer if inner_first else inner)
    with pytest.raises(ShardfleetError, match="is an output of another run"):
        project.publish()


@pytest.mark.slow
def test_a_column_fills_its_placeholder_as_the_header_spells_it(project):
    project.write("rows.csv", "id,Prompt\na,a red fox\n")
    command = ["sh", "-c", 'printf %s "$0" > "$1"', "{Prompt}", "{output}"]
    project.configure(handler=None, command=command, input=None, manifest="rows.csv", suffix=".txt")
    project.cli("run", "run.toml")
    assert project.contents() == {"a.txt": "a red fox"}
    project.configure(command=[word.replace("Prompt", "promt") for word in command], output="other")
    assert "Did you mean {prompt}" in project.cli("run", "run.toml", expect=2).stderr


def test_an_unwritable_subfolder_is_named(project, monkeypatch):
    project.setup(0, input="in")
    project.write("in/en/a.txt", "x")
    (closed := project.out / "en").mkdir(parents=True)
    closed.chmod(0o555)
    if os.geteuid() == 0:  # who may write anywhere
        access = os.access
        monkeypatch.setattr(os, "access", lambda path, mode: path != str(closed) and access(path, mode))
    with pytest.raises(ShardfleetError, match=f"{closed} is not writable"):
        project.publish()
