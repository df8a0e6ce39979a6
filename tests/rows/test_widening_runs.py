"""Types widen in whole runs: finished work is kept, and what is committed stands."""

import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from tests.rows.helpers import parquet
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.slow

# Kills everything just before the second part is replaced.
FUSE = """
import os, signal, sys
from shardfleet.output import fence, fence_disk, fence_s3

def burning(replace):
    def replace_or_die(self, staged):
        if staged.receipt["id"] == "part-00000001":
            os.killpg(0, signal.SIGKILL)
        replace(self, staged)
    return replace_or_die

for store in fence.Fence.__subclasses__():
    store.replace = burning(store.replace)
from shardfleet.cli.app import main
main(sys.argv[1:])
"""


def set_up(project, result, count, **keys):
    project.module(f"def f(row):\n    n = row['n']\n    note('call', n=n)\n    return {result}")
    project.configure(each="row", input="in.parquet", rows={"per_shard": 2} | keys.pop("rows", {}), **keys)
    parquet(project.folder / "in.parquet", count)


def parts(project):
    store = project.records.store
    return [pq.read_table(pa.BufferReader(store.read(name))) for name in project.outputs()]


def column(project, name):
    return pa.concat_tables(parts(project))[name].to_pylist()


def test_a_kill_while_parts_are_widened_costs_no_call(project, place):
    set_up(project, "{'score': n if n < 6 else 0.5}", 8, output=f"{place}/out")
    project.cli("run", "run.toml", "--limit", "3")
    project.publish()
    with Ledger(project.urls) as server:  # so that the consumer leaves the run's end to the next command
        lock = RunLedger(server, project.run_id).key("lock:reconcile")
        server.command("SET", lock, "the test's")
        project.consume()
        project.wait_status(lambda status: status.shards.done == 4, "the last shard")
        project.kill_everything()
        server.command("DEL", lock)
        assert project.script(FUSE, "publish", "run.toml").wait(PATIENCE) == -signal.SIGKILL
        server.command("DEL", lock)
    assert len({part.schema for part in parts(project)}) == 2 and project.records.summary() is None

    project.cli("run", "run.toml")
    assert column(project, "score") == [0, 1, 2, 3, 4, 5, 0.5, 0.5] and len(project.notes("call")) == 8
    assert "4 outputs verified" in project.cli("verify", "run.toml").stdout


def test_the_committed_type_stands_until_its_parts_are_redone(project):
    set_up(project, "{'answer': [n] if n in (2, 3, 4) else 'a'}", 6, rows={"max_failed_rows": 2})
    project.cli("run", "run.toml", "--limit", "1")
    project.cli("run", "run.toml")
    assert (
        column(project, "n") == [0, 1, 5]
        and "`answer` is list<int64>" in project.cli("failures", "out").stdout
    )

    set_up(project, "{'answer': [n]}", 6)
    project.cli("redo", "out", "--all")
    project.cli("run", "run.toml")
    assert column(project, "answer") == [[n] for n in range(6)]


def test_a_part_that_clashes_with_one_that_its_consumer_could_not_see_is_made_again(project):
    set_up(project, "{'answer': 'a' if n < 2 else [n]}", 4, rows={"max_failed_rows": 2})
    project.cli("run", "run.toml", "--limit", "1")
    for note in project.out.glob("_shardfleet/types/*"):
        note.unlink()
    project.cli("run", "run.toml")
    assert column(project, "answer") == ["a", "a"] and project.status().counts["rows_failed"] == 2
    assert [call["n"] for call in project.notes("call")] == [0, 1, 2, 3, 2, 3]
