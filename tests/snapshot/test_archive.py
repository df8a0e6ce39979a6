import hashlib
import os
from pathlib import Path

import pytest

from shardfleet.snapshot import archive
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.storage import open_store

ROOMY = 10**6
PRIVATE_KEY = "-----BEGIN " + "OPENSSH PRIVATE KEY-----"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def run_in(folder, **keys):
    if not keys.keys() & {"handler", "command", "steps"}:
        keys["handler"] = "embed.py:Embed"
    return Run(**{"input": "corpus/*.txt", "output": "out", "base_dir": str(folder)} | keys)


@pytest.fixture
def store(tmp_path):
    store = open_store(str(tmp_path / "store"))
    store.prepare()
    return store


@pytest.fixture
def travel(store, tmp_path):
    """Gives what arrives, and its files by their paths from the run's folder."""

    def travel(run):
        packed = archive.pack(run, ROOMY, {}, ca_pem="a CA")
        archive.upload(store, packed)
        arrived = archive.unpack(store, packed.sha256, tmp_path / "host")
        files = [path for path in (tmp_path / "host").rglob("*") if path.is_file()]
        return arrived, sorted(os.path.relpath(path, arrived.runs[0].base_dir) for path in files)

    return travel


def test_code_travels_without_hidden_files_keys_data_or_links_that_lead_away(tmp_path, travel, caplog):
    project = tmp_path / "project"
    travelling = ["embed.py", "lib/na\u00efve name.py", "token.py", "tokenizer.json", "tool.sh"]
    staying = [".env", ".git/config", "lib/.token", "__pycache__/x.pyc", "env/pyvenv.cfg", "env/lib/y.py"]
    keys = ["prod.env", "id_ed25519", "credentials.json", "kubernetes/secret.yaml", "hf_token.txt"]
    data = ["corpus/a.txt", "out/a.txt", "older/_shardfleet/run.json", "older/b.txt", "../private.txt"]
    write(project, dict.fromkeys(travelling + staying + keys + data, "text") | {"account.json": PRIVATE_KEY})
    (project / "tool.sh").chmod(0o755)
    links = {"away": "../private.txt", "peek": ".env", "loop": ".", "alias.py": "embed.py"}
    for name, target in links.items():
        (project / name).symlink_to(target)
    os.mkfifo(project / "pipe")
    run = run_in(project, params={"model": "x", "settings": ".env", "link": "away"}, checks={"rows": (1, 2)})

    ([arrived], _, ca_pem), files = travel(run)

    assert files == ["alias.py", *travelling]
    assert "account.json" in caplog.text
    assert os.access(f"{arrived.base_dir}/tool.sh", os.X_OK)
    assert (arrived.recipe, arrived.checks, ca_pem) == (run.recipe, run.checks, "a CA")
    assert arrived.output_location == run.output_location


@pytest.mark.parametrize(
    ("keys", "files"),
    [
        ({"input": "*.jsonl"}, ["embed.py", "list.csv", "prompt.txt"]),
        ({"input": "."}, ["embed.py"]),
        ({"input": ".", "params": {"prompt": "prompt.txt"}}, ["embed.py", "prompt.txt"]),
        ({"input": None, "manifest": "list.csv"}, ["a.jsonl", "embed.py", "prompt.txt"]),
    ],
)
def test_inputs_that_lie_beside_the_handler_stay(tmp_path, travel, keys, files):
    write(tmp_path / "project", dict.fromkeys(["a.jsonl", "list.csv", "prompt.txt"], "x"))
    write(tmp_path / "project", {"embed.py": "'a.jsonl', 'list.csv'"})
    assert travel(run_in(tmp_path / "project", **keys))[1] == files


@pytest.mark.parametrize(
    ("code", "params", "travelling"),
    [
        ("data = 1  # of the labels", {}, []),
        ("open('my labels.csv')", {}, ["my labels.csv"]),
        ("open(f'{language}.csv')", {}, ["my labels.csv"]),
        ("glob('*.gz')", {}, ["data/train.JSONL.gz"]),
        ("(HERE / 'shots').iterdir()", {}, ["shots/cat.png"]),
        ("", {"examples": "shots"}, ["shots/cat.png"]),
    ],
)
def test_other_data_travels_only_if_it_is_named(tmp_path, travel, code, params, travelling):
    data = dict.fromkeys(["data/train.JSONL.gz", "my labels.csv", "shots/cat.png"], "x")
    write(tmp_path / "project", data | {"embed.py": code, "run.toml": "input = 'data/train.JSONL.gz'"})
    files = travel(run_in(tmp_path / "project", params=params))[1]
    assert files == sorted(["embed.py", "run.toml", *travelling])


def test_a_table_travels_if_settings_that_the_code_reads_name_it(tmp_path, travel):
    files = {"embed.py": "open('settings.toml')", "settings.toml": "table = 'labels.csv'", "labels.csv": "x"}
    write(tmp_path / "project", files | {"other.csv": "x"})
    assert travel(run_in(tmp_path / "project"))[1] == sorted(files)


@pytest.mark.parametrize(
    ("keys", "files"),
    [
        ({"handler": "jobs/embed.py:f"}, ["jobs/embed.py"]),
        ({"handler": "jobs/embed.py:f", "params": {"notes": "notes.md"}}, ["jobs/embed.py", "notes.md"]),
        ({"handler": "../shared/encode.py:f"}, ["../shared/encode.py"]),
        ({"handler": "jobs.embed:f"}, ["jobs/embed.py", "notes.md"]),
        ({"handler": "installed.module:f"}, []),
        ({"command": ["python", "jobs/embed.py", "{input}"]}, ["jobs/embed.py", "notes.md"]),
        ({"command": ["ffmpeg", "x" * 300, "{input}"]}, []),
    ],
)
def test_which_folder_travels(tmp_path, travel, keys, files):
    write(tmp_path, dict.fromkeys(["project/jobs/embed.py", "project/notes.md", "shared/encode.py"], "x"))
    arrived, found = travel(run_in(tmp_path / "project", **keys))
    assert (arrived.runs[0].handler, found) == (keys.get("handler"), files)


def test_each_step_arrives_as_it_was_with_the_defaults_that_depend_on_other_keys(tmp_path, travel):
    schema = '{"type": "object", "properties": {"label": {"type": "string"}}}'
    write(tmp_path, {"project/a/cut.py": "", "project/label.json": schema})
    llm = {"url": "http://127.0.0.1:1/v1", "model": "m", "prompt": "{{ text }}", "schema": "label.json"}
    steps = {"cut": {"handler": f"{tmp_path}/project/a/cut.py:f", "each": "row"}, "label": {"llm": llm}}
    run = run_in(tmp_path / "project", steps=steps, pool="gpus")

    arrived, files = travel(run)

    def essence(step):
        return step.name, step.step, step.recipe, step.data_locations, step.checkpoint_every, step.requires

    assert [*map(essence, arrived.runs)] == [*map(essence, run.served_runs)]
    assert files == ["a/cut.py"] and arrived.runs[0].handler == "a/cut.py:f"


def test_only_content_changes_the_hash(tmp_path):
    def hash_with(**keys):
        return archive.pack(run_in(tmp_path, **keys), ROOMY, {}).sha256

    write(tmp_path, {"embed.py": "one"})
    first = hash_with()
    os.utime(tmp_path / "embed.py", (0, 0))
    assert hash_with(fleet={"provider": "local", "max_spend": 9}, pool="gpus", priority=3) == first
    write(tmp_path, {"embed.py": "two"})
    assert hash_with() != first


def test_a_snapshot_that_was_changed_in_the_store_is_not_unpacked(tmp_path, store):
    write(tmp_path, {"project/embed.py": "one"})
    packed = archive.pack(run_in(tmp_path / "project"), ROOMY, {})
    store.write(f"_shardfleet/snapshots/{packed.sha256}.zip", packed.content + b"more")
    with pytest.raises(UsageError, match="does not match its hash"):
        archive.unpack(store, packed.sha256, tmp_path / "host")
    assert not (tmp_path / "host").exists()


def test_a_fleet_that_was_begun_with_a_bundle_goes_on_with_it(tmp_path, store):
    content = (Path(__file__).parents[1] / "formats/v2/bundle.zip").read_bytes()
    sha256 = hashlib.sha256(content).hexdigest()
    store.write(f"_shardfleet/fleet/bundles/{sha256}.zip", content)
    [run], locks, ca_pem = archive.unpack(store, sha256, tmp_path / "host")
    assert (run.handler, run.output, locks, ca_pem) == ("embed.py:f", "s3://bucket/out", [None], "a CA")
    assert "def f" in Path(run.base_dir, "embed.py").read_text()


def test_a_large_folder_is_refused_by_its_largest_files(tmp_path):
    write(tmp_path, {"embed.py": "", "a.bin": "x" * 1500, "z/weights.bin": "x" * 2048})
    with pytest.raises(UsageError, match=r"holds 1\.0 KiB.*z/weights\.bin \(2\.0 KiB\), a\.bin \(1\.5 KiB\)"):
        archive.pack(run_in(tmp_path), 1024, {})


def test_a_secret_in_the_code_is_refused_without_being_shown(tmp_path):
    write(tmp_path, {"embed.py": "", "setup.sh": "export VAST_API_KEY=0123456789abcdef"})
    with pytest.raises(UsageError, match=r"setup\.sh holds the secret in VAST_API_KEY") as caught:
        archive.pack(run_in(tmp_path), ROOMY, {"0123456789abcdef": "VAST_API_KEY"})
    assert "0123456789abcdef" not in str(caught.value)


def test_a_param_that_leads_out_of_the_project_is_refused(tmp_path):
    write(tmp_path, {"project/embed.py": "", "prompt.txt": "x"})
    with pytest.raises(UsageError, match=r"`\.\./prompt\.txt` is outside"):
        archive.pack(run_in(tmp_path / "project", params={"prompt": "../prompt.txt"}), ROOMY, {})
