"""`init`, the schema that it writes, and shell completion."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import tomli

from shardfleet import Run
from shardfleet.cli.starters.project import EXAMPLES
from shardfleet.cli.starters.writer import start
from tests.support.installing import ROOT, installed


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_init_and_the_command_that_it_prints_end_complete(project, tmp_path, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("This is not a git checkout")
    program = installed(tmp_path / "venv", f"git+{ROOT.as_uri()}" if source == "git" else ROOT)
    options = {"cwd": project.folder, "env": project.environment(), "text": True}
    printed = shlex.split(subprocess.check_output([program, "init"], **options).splitlines()[-1])
    assert printed[0] == "shardfleet"
    assert "complete" in subprocess.check_output([program, *printed[1:]], **options)
    assert (project.out / "_SUCCESS").exists()
    subprocess.run([program, "report", "run.toml", "report.html"], check=True, **options)


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_comes_with_its_handler_and_data(tmp_path, example):
    start(tmp_path, "project", example, None)
    run = Run.load(tmp_path / "run.toml")
    handlers = [one.handler for one in run.served_runs if not one.llm]
    assert all((tmp_path / handler.partition(":")[0]).is_file() for handler in handlers)
    assert any(tmp_path.glob(run.input))


def test_the_schema_takes_every_run_file_here_and_catches_slips(tmp_path):
    start(tmp_path, "project", None, None)
    directive = (tmp_path / "run.toml").read_text().partition("\n")[0]
    schema = json.loads((tmp_path / directive.removeprefix("#:schema ")).read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for file in (tmp_path / "run.toml", *ROOT.glob("producers/*.toml")):
        validator.validate(tomli.loads(file.read_text()))
    good = {
        "output": "o",
        "grace": "8s",
        "split": 10,
        "after": "a.toml",
        "checks": {"rows": [1, 2]},
        "max_failed": "1%",
    }
    validator.validate(good)
    for slip in (
        {"ouput": "o"},
        {"each": "rows"},
        {"rows": {"batchsize": 3}},
        {"consumers": "many"},
        {"checks": {"a": [1]}},
    ):
        assert not validator.is_valid(good | slip), slip


def write_bucket_project(folder, files):
    run_file = b'handler = "h.py:f"\ninput = "s3://bucket/in/*"\noutput = "s3://bucket/out"\n'
    for name, content in {"run.toml": run_file, "h.py": b"def f(shard): ...\n", **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def test_flat_code_travels_in_a_config_map_without_hidden_or_generated_files(tmp_path):
    write_bucket_project(tmp_path, {"util.py": b"", ".env": b"TOKEN=x", "__pycache__/h.pyc": b"\xff"})
    for _ in range(2):
        assert "volume" not in start(tmp_path, "kubernetes", None, None).advice
        config_map = json.loads((tmp_path / "kubernetes/code.json").read_text())
        assert set(config_map["data"]) == {"run.toml", "h.py", "util.py"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("package/util.py", b""),
        ("latin.py", b"# \xe9"),
        ("large.py", b"#" * 200_000),
        ("server.key", b"x"),
        ("secrets.toml", b"x = 1"),
        ("prompt.txt", b"x"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_folder_needs_a_volume(tmp_path, name, content):
    write_bucket_project(tmp_path, {name: content})
    assert "ReadWriteMany" in start(tmp_path, "kubernetes", None, None).advice
    assert not (tmp_path / "kubernetes/code.json").exists()


def test_a_table_that_the_code_reads_needs_a_volume(tmp_path):
    write_bucket_project(tmp_path, {"rows.csv": b"x", "lookup.py": b"open('rows.csv')"})
    assert "ReadWriteMany" in start(tmp_path, "kubernetes", None, None).advice
    assert not (tmp_path / "kubernetes/code.json").exists()


def test_bash_completes_commands_and_flags():
    script = """
        eval "$(_SHARDFLEET_COMPLETE=source_bash shardfleet)"
        COMP_WORDS=(shardfleet fai) COMP_CWORD=1; _shardfleet_completion shardfleet; echo "${COMPREPLY[@]}"
        COMP_WORDS=(shardfleet run --overw) COMP_CWORD=2; _shardfleet_completion shardfleet; echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    said = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}, text=True)
    assert said.split() == ["failures", "--overwrite"]
