"""Each refusal names its cause, shows no traceback of ours, and touches no output."""

import json
import os
import subprocess
import sys

import pytest

from shardfleet import Run, ShardfleetError
from shardfleet.api.checked_plans import checked_plans
from shardfleet.cli import flags
from shardfleet.consumer.handler_check import check_handler
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.shard_spec import FORMAT
from shardfleet.testing import run_shard


def refused(project, *words, expect=2):
    result = project.cli(*words, expect=expect)
    assert result.stdout == "" and "src/shardfleet" not in result.stderr
    assert not project.out.exists()
    return result.stderr


def refusal_of(project, **keys):
    project.configure(**keys)
    with pytest.raises(ShardfleetError) as caught, checked_plans(project.run, import_handler=False):
        check_handler(project.run)
    assert caught.value.exit_status == 2 and not project.out.exists()
    return str(caught.value)


@pytest.fixture
def offline(project_on):
    project = project_on(None)
    project.setup(2)
    return project


def test_unknown_keys_and_flags_get_the_nearest(offline):
    assert "--max-attempts" in refused(offline, "run", "run.toml", "--max-atempts", 2)
    assert "Did you mean `max_attempts`" in refusal_of(offline, max_atempts=2)


def test_an_unquoted_glob_is_explained(offline):
    words = ["--handler", "h.py:f", "--output", "out", "--input", "in/s000.txt", "in/s001.txt"]
    assert "quote it" in refused(offline, "run", *words)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"input": "in/*.wav"}, "*.wav"),
        ({"handler": "missing.py:f"}, "missing.py does not exist"),
        ({"handler": "h.py:finnish"}, "Did you mean `finish`"),
        ({"handler": "no_such_package.module:f"}, "No module named 'no_such_package'"),
        ({"handler": "h.py"}, "file.py:name"),
        ({"params": {"modle": "x"}}, "does not accept `modle`"),
        ({"output": "h.py/out"}, "is not a folder"),
        ({"output": "gs://bucket"}, "s3://"),
        ({"input": None, "num_shards": 10**9}, "10000000"),
        ({"num_shards": 3}, "exactly one"),
        ({"stale_after": "soon"}, "not a duration"),
        ({"checks": {"rows": [3, 1]}}, "[lowest, highest]"),
        ({"requires": {"max_attempts": 1}}, "above the first [table]"),
        ({"handler": None, "command": ["no-such-program", "{output}"]}, "was not found"),
        ({"handler": None, "command": ["cp", "{inptu}", "{output}"]}, "Did you mean {input}"),
        ({"handler": None, "command": ["cat", "{input}"]}, "never mentions {output}"),
    ],
)
def test_bad_keys(offline, keys, words):
    assert words in refusal_of(offline, **keys)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("id\n../up\n", "leaves the output folder"),
        ("id\n/etc/x\n", "leaves the output folder"),
        ("id\n_SUCCESS\n", "reserved"),
        ("id\n_shardfleet/run.json\n", "reserved"),
        ("id\ntwin\ntwin\n", "twin"),
        ("id\na\na/b\n", "both a file and a folder"),
        (f"id\n{'x' * 300}\n", "too long"),
    ],
)
def test_bad_ids(offline, rows, words):
    offline.write("rows.csv", rows)
    assert words in refusal_of(offline, input=None, manifest="rows.csv")


def test_two_shards_with_one_output_name(offline):
    offline.write("in/s000.md", "")
    assert "`s000.md` and `s000.txt`, would both write `s000.npy`" in refusal_of(
        offline, input="in", suffix=".npy"
    )


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_an_unwritable_output(offline):
    (offline.folder / "locked").mkdir(mode=0o500)
    assert "is not writable" in refusal_of(offline, output="locked/out")


@pytest.mark.parametrize("command", ["run", "try"])
def test_a_handler_that_fails_to_build_shows_its_own_traceback(project, command):
    project.inputs(1)
    project.module("""
        class Model:
            def __init__(self):
                raise OSError("no weights")
            def __call__(self, shard): ...
    """)
    project.configure(handler="h.py:Model")
    text = refused(project, command, "run.toml")
    assert 'h.py", line' in text and "OSError: no weights" in text


def test_a_handler_that_crashes_on_import(offline):
    offline.module("os.kill(os.getpid(), signal.SIGSEGV)")
    text = offline.cli("publish", "run.toml", expect=2).stderr
    assert "SIGSEGV" in text and 'h.py", line' in text and not offline.out.exists()


@pytest.mark.slow
def test_a_changed_recipe_is_refused_by_producer_and_consumer(project):
    project.inputs(2)
    project.module("def f(shard, model, batch=1): finish(shard)")
    project.configure(params={"model": "a"})
    project.cli("run", "run.toml", "--limit", "1")
    before = sorted(project.records.store.list())
    for command in ("publish", "consume"):
        text = project.cli(command, "run.toml", "--param", "model=b", expect=2).stderr
        assert 'params.model: was "a", now "b"' in text and "new output" in text
    assert sorted(project.records.store.list()) == before
    project.cli("run", "run.toml", "--tuning", "batch=8")


def test_a_newer_output_format_is_refused(project):
    project.setup(1)
    project.publish()
    record = project.out / "_shardfleet/run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": FORMAT + 1}))
    assert "Upgrade shardfleet" in project.cli("status", "out", expect=2).stderr


def test_wrong_passwords_are_refused_at_once_and_not_shown(project_on, servers):
    for urls in (
        ServerUrls(servers.amqp.replace("@", "sesame@"), servers.redis),
        ServerUrls(servers.amqp, servers.redis.replace("@", "sesame@")),
    ):
        project = project_on(urls)
        project.setup(1)
        text = refused(project, "publish", "run.toml", expect=3)
        assert "refused the user" in text and "sesame" not in text


def test_try_runs_one_shard_with_no_servers_and_commits_nothing(offline):
    shown = offline.cli("try", "run.toml", "--shard", "s001.txt", env={"TMPDIR": str(offline.folder)}).stdout
    with open(shown.splitlines()[0].rpartition(": ")[2]) as output:
        assert output.read() == "made s001.txt"
    assert "rows 1" in shown and not offline.out.exists()

    offline.handler("breakpoint()")
    session = subprocess.run(
        [sys.executable, "-m", "shardfleet", "try", offline.file],
        input="p shard.id\nc\n", capture_output=True, text=True,
        env=offline.environment({"TMPDIR": str(offline.folder)}),
    )  # fmt: skip
    assert "(Pdb) 's000.txt'" in session.stdout and session.returncode == 0


def test_every_key_is_a_flag():
    assert {*flags.KEYS, *flags.REPEATED, "backups", "base_dir", "steps"} == set(Run.model_fields)


@pytest.mark.parametrize(
    ("text", "value"),
    [("007", "007"), ("64", 64), ("0.5", 0.5), ("1.10", "1.10"), ("1e-3", 0.001), ("true", True),
     ("null", "null"), ("NaN", "NaN"), ('"64"', "64"), ("[1, 2]", [1, 2]), ("a=b", "a=b")],
)  # fmt: skip
def test_flag_values_lose_nothing(text, value):
    assert repr(flags.typed(text)) == repr(value)


def test_help_and_handlers_import_no_heavy_library():
    code = (
        "import sys, typer; typers = set(sys.modules);"  # an old one imports rich
        "import shardfleet.cli.app, shardfleet.testing; from shardfleet import Shard;"
        "shardfleet.cli.app.app_for();"
        "print({'pika', 'redis', 'pydantic', 'boto3', 'httpx', 'rich'} & set(sys.modules) - typers)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_run_shard_runs_functions_and_classes_in_process(tmp_path):
    class Scale:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, shard):
            number = int((shard.checkpoint or shard.input).read_text()) * self.factor
            shard.count(steps=1)
            shard.progress(1, 1)
            shard.output.write_text(str(number))
            shard.save_checkpoint(shard.output)

    (tmp_path / "n.txt").write_text("3")
    first = run_shard(Scale, tmp_path / "n.txt", params={"factor": 2}, suffix=".out")
    assert (first.output.name, first.output.read_text(), first.progress) == ("n.out", "6", [(1, 1)])
    second = run_shard(Scale, tmp_path / "n.txt", params={"factor": 2}, checkpoint=first.checkpoints[-1])
    assert (second.output.read_text(), second.counts) == ("12", {"steps": 2})
    with pytest.raises(ShardfleetError, match="without writing"):
        run_shard(lambda shard: None)
    with pytest.raises(Exception, match="exactly one file"):
        run_shard(lambda shard: shard.input, [tmp_path / "n.txt"] * 2)
