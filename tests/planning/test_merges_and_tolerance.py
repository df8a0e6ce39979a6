"""`files_per_shard = "all"` and `max_failed`."""

import pytest

from shardfleet import Run, ShardfleetError
from shardfleet.views.status import stored_status
from tests.support.project import PRELUDE

pytestmark = pytest.mark.slow

MERGE = """
def f(shard):
    note("merge")
    shard.output.write_text("\\n".join(path.read_text() for path in shard.inputs))
"""


def add_merge(project):
    project.write("merge.py", PRELUDE + MERGE)
    keys = 'handler = "merge.py:f"\ninput = "out"\noutput = "merged"\nafter = "run.toml"\nfiles_per_shard = "all"\n'
    project.write("merge.toml", keys)
    return lambda: (project.folder / "merged/shard_00000.txt").read_text().splitlines()


def test_a_merge_takes_every_output_and_is_stale_once_they_change(project):
    count = 20_000
    shards, merged = project.setup(count), add_merge(project)
    project.cli("run", "run.toml", "merge.toml", timeout=400)
    assert merged() == [f"made {shard}" for shard in sorted(shards)]
    project.write("in/new.txt", "x")
    refusal = project.cli("run", "run.toml", "merge.toml", expect=2).stderr
    assert "1 output has changed: new.txt." in refusal and len(merged()) == count
    project.follow(refusal)
    assert len(merged()) == count + 1 and len(project.notes("merge")) == 2
    assert sum(project.starts().values()) == count + 1


def test_failures_within_the_limit_let_later_stages_go_on(project):
    project.setup(
        4, 'assert shard.id != "s001.txt" or (HERE / "mended").exists()', max_failed="25%", max_attempts=1
    )
    merged = add_merge(project)
    summary = project.cli("run", "run.toml", "merge.toml").stdout
    assert "complete_with_failures" in summary and "s001.txt" in summary and len(merged()) == 3
    assert not (project.out / "_SUCCESS").exists() and len(project.receipts()) == 3
    for status in (project.status(), stored_status(project.records)):
        assert (status.state, status.exit_status) == ("complete_with_failures", 0)
        assert [failure.shard for failure in status.failures] == ["s001.txt"]
    project.consume().finish()

    project.cli("run", "run.toml", "--max-failed", "24%", expect=4)
    project.cli("run", "merge.toml", expect=5)
    project.write("mended", "")
    project.cli("run", "run.toml", "merge.toml", "--retry-failed", "--redo-changed")
    assert (project.out / "_SUCCESS").exists() and len(merged()) == 4


def test_past_the_limit_the_rest_is_not_burnt(project):
    body = """
        from shardfleet import PermanentError
        if shard.id in ("s001.txt", "s002.txt"):
            raise PermanentError("corrupt")
        if shard.id > "s002.txt":
            gate(shard=shard)
    """
    project.setup(30, body, max_failed=1)
    summary = project.cli("run", "run.toml", expect=4).stdout
    assert "than the 1 that `max_failed` allows" in summary and "s002.txt" in summary
    started = project.starts()
    assert len(started) <= 4 and stored_status(project.records).state == "failed"
    project.cli("run", "run.toml", expect=4)
    assert project.starts() == started
    project.open_gate()
    assert "28/30 shards done" in project.cli("run", "run.toml", "--max-failed", "2").stdout


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"max_failed": "101%"}, "or a share"),
        ({"max_failed": -1}, "or a share"),
        ({"files_per_shard": 10_001}, 'or "all"'),
        ({"writes": "stdout"}, "is for a `command`"),
        ({"writes": "folder", "each": "row"}, "remove `writes`"),
        ({"output": "gs://bucket/out"}, "a folder or an s3:// URL"),
    ],
)
def test_bad_keys_say_what_would_do(keys, advice):
    with pytest.raises(ShardfleetError, match=advice):
        Run(**{"handler": "h.py:f", "input": "in", "output": "out"} | keys)
