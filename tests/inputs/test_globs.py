import os

import pytest

from shardfleet.inputs.globs import Glob
from shardfleet.spec.errors import UsageError
from tests.inputs.helpers import ids_in, input_root, jobs_in, make_files, run_in

TREE = ["a.txt", "b.wav", ".dot.txt", "en/c.txt", "en/x/d.txt", "fr/e.txt", ".git/f.txt", "_notes.txt"]
OTHER_RUN = ["_SUCCESS", "_shardfleet/run.txt", "en/_SUCCESS"]


@pytest.mark.parametrize(
    ("pattern", "root", "ids"),
    [
        ("in/*.txt", "in", ["_notes.txt", "a.txt"]),
        ("in/?.*", "in", ["a.txt", "b.wav"]),
        ("in/[!a_]*", "in", ["b.wav"]),
        ("in/*/*.txt", "in", ["en/c.txt", "fr/e.txt"]),
        ("in/**/[a-d].txt", "in", ["a.txt", "en/c.txt", "en/x/d.txt"]),
        ("in/**/x/**", "in", ["en/x/d.txt"]),
        ("in/e*/", "in", ["en/c.txt", "en/x/d.txt"]),
        ("in/.*.txt", "in", [".dot.txt"]),
        ("in/.git/*", "in/.git", ["f.txt"]),
        ("in/en", "in/en", ["c.txt", "x/d.txt"]),
        ("in/", "in", ["_notes.txt", "a.txt", "b.wav", "en/c.txt", "en/x/d.txt", "fr/e.txt"]),
        ("in/en/c.txt", "in/en", ["c.txt"]),
        ("*/a.txt", "", ["in/a.txt"]),
    ],
)
def test_ids_are_paths_below_the_fixed_prefix(tmp_path, pattern, root, ids):
    make_files(tmp_path / "in", *TREE, *OTHER_RUN)
    assert input_root(run_in(tmp_path, input=pattern)) == str(tmp_path / root)
    assert ids_in(tmp_path, input=pattern) == ids


def test_folders_that_cannot_match_are_not_entered():
    glob = Glob("20*/audio/*.wav")
    folders = ["2024", "2024/audio", "1999", "2024/video", "2024/audio/old"]
    assert [folder for folder in folders if glob.may_match_below(folder)] == ["2024", "2024/audio"]


@pytest.mark.parametrize("pattern", ["set[1]", "set[1]/*.txt", "set[1]/take[2].txt", "set[1]/t*"])
@pytest.mark.parametrize("absolute", [False, True])
def test_real_names_may_hold_brackets(tmp_path, pattern, absolute):
    base = tmp_path / "work [old]"
    make_files(base, "set[1]/take[2].txt", "set1/take2.txt")
    assert ids_in(base, input=f"{base}/{pattern}" if absolute else pattern) == ["take[2].txt"]


def test_an_accent_matches_in_either_form(tmp_path):
    make_files(tmp_path, "in/cafe\u0301-1.txt")
    assert ids_in(tmp_path, input="in/caf\u00e9*") == ["cafe\u0301-1.txt"]


def test_the_runs_own_output_is_no_input_even_through_a_link(tmp_path):
    make_files(tmp_path, "in/a.txt", "in/out/a.txt", "in/outer/b.txt")
    (tmp_path / "in/latest").symlink_to("out")
    assert ids_in(tmp_path, input="in", output="in/out") == ["a.txt", "outer/b.txt"]


@pytest.mark.parametrize("output", ["in", "."])
def test_an_output_that_holds_the_inputs_is_refused(tmp_path, output):
    make_files(tmp_path, "in/a.txt")
    with pytest.raises(UsageError, match="a folder of its own"):
        jobs_in(tmp_path, input="in/*.txt", output=output)


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [
        ("corpsu/*.txt", "corpsu does not exist. Did you mean `corpus`"),
        ("corpus/*.jsonl", r"have \.txt, as in en/a\.txt"),
        ("corpus/*.txt", r"corpus/\*\*/\*\.txt"),
        ("corpus/en/a.txt/*", "is not a folder"),
        ("empty", "holds no files"),
    ],
)
def test_no_match_says_what_is_near(tmp_path, pattern, hint):
    make_files(tmp_path, "corpus/en/a.txt", "empty/.keep")
    with pytest.raises(UsageError, match=f"(?s)No input file matches.*{hint}"):
        jobs_in(tmp_path, input=pattern)


def test_a_name_that_is_not_utf8_is_refused(tmp_path):
    make_files(tmp_path, os.fsdecode(b"in/caf\xe9.txt"))
    with pytest.raises(UsageError, match="not valid UTF-8"):
        jobs_in(tmp_path, input="in", files_per_shard=2)


def test_num_shards_needs_no_files(tmp_path):
    assert [(job.id, job.inputs, job.fields) for job in jobs_in(tmp_path, num_shards=2)] == [
        ("shard_00000", (), {"index": 0, "num_shards": 2}),
        ("shard_00001", (), {"index": 1, "num_shards": 2}),
    ]
