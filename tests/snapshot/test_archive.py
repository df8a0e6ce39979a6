import os

import pytest

from shardfleet.fleet import bundle, preflight
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.storage import open_store


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def run_in(folder, fleet=None, **keys):
    keys = keys or {"handler": "embed.py:Embed"}
    fleet = {"provider": "local"} | (fleet or {})
    return Run(input="corpus/*.txt", output="out", base_dir=str(folder), fleet=fleet, **keys)


@pytest.fixture
def store(tmp_path):
    store = open_store(str(tmp_path / "store"))
    store.prepare()
    return store


def travel(run, store, target):
    packed = bundle.pack(run, "a CA", {})
    bundle.upload(store, packed)
    arrived = bundle.fetch(store, packed.sha256, target)
    code = target / "code"
    return arrived, sorted(str(path.relative_to(code)) for path in code.rglob("*") if path.is_file())


def test_code_travels_without_hidden_files_data_or_links_that_lead_away(tmp_path, store):
    project = tmp_path / "project"
    travelling = ["embed.py", "lib/na\u00efve name.py", "tool.sh"]
    staying = [".env", ".git/config", "lib/.token", "__pycache__/x.pyc", "env/pyvenv.cfg", "env/lib/y.py"]
    data = ["corpus/a.txt", "out/a.txt", "older/_shardfleet/run.json", "older/b.txt", "../private.txt"]
    write(project, dict.fromkeys(travelling + staying + data, "text"))
    (project / "tool.sh").chmod(0o755)
    for name, target in {
        "away": "../private.txt",
        "peek": ".env",
        "loop": ".",
        "alias.py": "embed.py",
    }.items():
        (project / name).symlink_to(target)
    os.mkfifo(project / "pipe")
    run = run_in(project, handler="embed.py:Embed", params={"model": "x"}, checks={"rows": (1, 2)})

    arrived, files = travel(run, store, tmp_path / "machine")

    assert files == ["alias.py", *travelling]
    assert os.access(tmp_path / "machine/code/tool.sh", os.X_OK)
    assert (arrived.run.recipe, arrived.run.checks, arrived.ca_pem) == (run.recipe, run.checks, "a CA")
    assert arrived.run.output_location == run.output_location


@pytest.mark.parametrize(
    ("keys", "handler", "files"),
    [
        ({"handler": "jobs/embed.py:f"}, "jobs/embed.py:f", ["jobs/embed.py"]),
        ({"handler": "../shared/encode.py:f"}, "encode.py:f", ["encode.py"]),
        ({"handler": "jobs.embed:f"}, "jobs.embed:f", ["jobs/embed.py", "notes.md"]),
        ({"handler": "installed.module:f"}, "installed.module:f", []),
        ({"command": ["python", "jobs/embed.py", "{input}"]}, None, ["jobs/embed.py", "notes.md"]),
        ({"command": ["ffmpeg", "x" * 300, "{input}"]}, None, []),
    ],
)
def test_which_folder_travels(tmp_path, store, keys, handler, files):
    write(tmp_path, dict.fromkeys(["project/jobs/embed.py", "project/notes.md", "shared/encode.py"], ""))
    arrived, found = travel(run_in(tmp_path / "project", **keys), store, tmp_path / "machine")
    assert (arrived.run.handler, found) == (handler, files)


def test_only_content_changes_the_hash(tmp_path):
    write(tmp_path, {"embed.py": "one"})
    first = bundle.pack(run_in(tmp_path), None, {}).sha256
    os.utime(tmp_path / "embed.py", (0, 0))
    assert bundle.pack(run_in(tmp_path, {"max_spend": 9}), None, {}).sha256 == first
    write(tmp_path, {"embed.py": "two"})
    assert bundle.pack(run_in(tmp_path), None, {}).sha256 != first


def test_a_bundle_that_was_changed_in_the_store_is_not_unpacked(tmp_path, store):
    write(tmp_path, {"project/embed.py": "one"})
    packed = bundle.pack(run_in(tmp_path / "project"), None, {})
    store.write(f"_shardfleet/fleet/bundles/{packed.sha256}.zip", packed.content + b"more")
    with pytest.raises(UsageError, match="does not match its hash"):
        bundle.fetch(store, packed.sha256, tmp_path / "machine")
    assert not (tmp_path / "machine").exists()


def test_a_large_folder_is_refused_by_its_largest_file(tmp_path):
    write(tmp_path, {"embed.py": "", "weights.bin": "x" * 2000})
    with pytest.raises(UsageError, match=r"weights\.bin is 2\.0 KiB"):
        bundle.pack(run_in(tmp_path, {"max_code_size": "1KB"}), None, {})


def test_a_secret_in_the_code_is_refused_without_being_shown(tmp_path):
    write(tmp_path, {"embed.py": "", "setup.sh": "export VAST_API_KEY=0123456789abcdef"})
    with pytest.raises(UsageError, match=r"setup\.sh holds the secret in VAST_API_KEY") as caught:
        bundle.pack(run_in(tmp_path), None, {"0123456789abcdef": "VAST_API_KEY"})
    assert "0123456789abcdef" not in str(caught.value)


def test_the_credentials_for_inputs_are_forwarded_like_the_others(monkeypatch):
    name, secret = "SHARDFLEET_INPUT_AWS_SECRET_ACCESS_KEY", "the-source-buckets"
    monkeypatch.setenv(name, secret)

    def run_with(env):
        return Run(
            handler="h.py:f", input="s3://source", output="out", fleet={"provider": "local", "env": env}
        )

    with pytest.raises(UsageError, match=f"The machines need .*{name}"):
        preflight.check_run(run_with([]))
    fleet = run_with([name]).fleet
    assert preflight.forwarded(fleet) == {name: secret} and secret in preflight.secrets_at_hand(fleet)
