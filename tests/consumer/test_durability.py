"""Whole outputs, exact counts, and an ack that comes last."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.local.folder import HostFolder
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

TRIPWIRE = Path(__file__).parents[1] / "support/tripwire"
STEPS = [
    "after shardfleet.queue.ledger.consumer_ledger:ConsumerLedger.begin",
    "before shardfleet.storage.journal:append",
    "after shardfleet.storage.journal:append",
    "before shardfleet.storage.disk:link_once",
    "after shardfleet.storage.disk:link_once",
    "before shardfleet.queue.ledger.run_ledger:RunLedger.finish",
    "after shardfleet.queue.ledger.run_ledger:RunLedger.finish",
    "before shardfleet.output.records:Records.mark_complete",
]
UNIQUE_BYTES = """
    shard.output.write_text(f"by {os.getpid()}")
    shard.count(pid=os.getpid())
    return
"""


def tripwire(project, step, signal_name):
    mark = project.folder / "tripped"
    return mark, {
        "PYTHONPATH": str(TRIPWIRE),
        "TRIPWIRE": f"{step} {signal_name}",
        "TRIPWIRE_MARK": str(mark),
    }


@pytest.mark.parametrize("step", STEPS)
def test_a_kill_at_any_step_leaves_whole_outputs_and_exact_counts(project, step):
    shards = project.setup(3)
    project.publish()
    _, env = tripwire(project, step, "SIGKILL")
    project.consume(env=env).finish(-signal.SIGKILL)
    survivors = project.outputs()
    assert all((project.out / name).read_text() == f"made {name}" for name in survivors)

    project.cli("run", "run.toml")
    project.assert_complete(shards)
    assert all(project.starts()[name] == 1 for name in survivors)
    assert project.status().counts == {"rows": 3}
    assert {row["attempt"] for row in project.receipts().values()} == {1}


def test_a_kill_in_the_middle_of_a_write_shows_no_half_output(project):
    body = """
        shard.output.write_text("ma")
        note("half")
        gate()
    """
    shards = project.setup(1, body)
    project.start("run", "run.toml")
    wait_for(lambda: project.notes("half"), "half an output")
    project.kill_everything()
    assert project.outputs() == []
    project.open_gate()
    project.cli("run", "run.toml")
    project.assert_complete(shards)


def test_system_calls_come_in_the_order_fsync_link_folder_fsync_ack(project):
    if not shutil.which("strace") or subprocess.run(["strace", "-o", os.devnull, "true"]).returncode:
        pytest.skip("strace is not installed, or may not trace here")
    project.setup(2, 'if shard.id == "s001.txt": gate()')
    project.publish()
    trace = project.folder / "trace"
    calls = "trace=fsync,link,linkat,sendto"
    consumer = project.consume(
        prefix=["strace", "-f", "--seccomp-bpf", "-y", "-s", "24", "-e", calls, "-o", trace]
    )
    basic_ack = r'sendto\(.*"\\1\\0\\1\\0\\0\\0\\r\\0<\\0P'
    wait_for(lambda: trace.exists() and re.search(basic_ack, trace.read_text()), "the ack")
    project.open_gate()
    consumer.finish()

    lines = trace.read_text().splitlines()

    def first(pattern, after=0):
        return next(n for n, line in enumerate(lines) if n >= after and re.search(pattern, line))

    def returned(n):
        return first(rf"^{lines[n].split()[0]} .*= 0$", n)

    file_synced = returned(first(r"fsync\(\d+<.*/tmp/.*s000\.txt(\.sealed)?>"))
    receipt_synced = returned(first(r"fsync\(\d+<.*/journals/.*\.jsonl>"))
    linked = first(r'link(at)?\(.*/out/s000\.txt"')
    folder_synced = returned(first(r"fsync\(\d+<.*/out>", returned(linked)))
    assert max(file_synced, receipt_synced) < linked < folder_synced < first(basic_ack)


def test_losing_both_servers_costs_only_the_missing_shards(project_on, tmp_path):
    project = project_on(None)
    project.env["SHARDFLEET_HOME"] = str(tmp_path / "home")
    shards = project.setup(8, 'if shard.id == "s004.txt": gate()')
    project.start("run", "run.toml")
    wait_for(lambda: project.out.exists() and len(project.outputs()) == 4, "four outputs")
    project.kill_everything()
    wait_for(
        lambda: not HostFolder.in_home(tmp_path / "home").anything_runs(), "the abandoned servers to stop"
    )
    shutil.rmtree(tmp_path / "home")

    project.open_gate()
    assert "rows 8" in project.cli("run", "run.toml").stdout
    project.assert_complete(shards)
    assert [shard for shard, count in project.starts().items() if count > 1] == ["s004.txt"]
    assert not project.processes()


def test_three_deleted_outputs_are_exactly_what_is_remade(project):
    shards = project.setup(8)
    project.cli("run", "run.toml")
    for name in shards[2:5]:
        (project.out / name).unlink()
    assert "3 problems" in project.cli("verify", "out", expect=4).stdout
    project.cli("run", "run.toml")
    project.assert_complete(shards)
    assert sorted(shard for shard, count in project.starts().items() if count > 1) == shards[2:5]
    assert project.status().counts == {"rows": 8}


@pytest.mark.parametrize("moment", ["before", "after"])
def test_of_two_attempts_one_wins_whole_with_its_receipt_and_counts(project, moment):
    project.setup(
        2, 'if shard.id == "s001.txt": gate()\n' + UNIQUE_BYTES.replace("\n    ", "\n"), stale_after=2
    )
    project.publish()
    mark, env = tripwire(project, f"{moment} shardfleet.storage.disk:link_once", "SIGSTOP")
    frozen = project.consume(env=env)
    wait_for(mark.exists, "the first attempt to reach its commit")
    other = project.consume("--consumers", 2)
    project.wait_status(lambda status: status.shards.done == 1, "the shard to be done")
    winner = (project.out / "s000.txt").read_text()
    pids = [row["pid"] for row in project.notes("start") if row["shard"] == "s000.txt"]
    assert winner == f"by {pids[1] if moment == 'before' else pids[0]}"

    os.killpg(frozen.pid, signal.SIGCONT)
    project.wait_status(
        lambda s: len(s.consumers) == 3 and all(c.state != "stale" for c in s.consumers), "the thaw"
    )
    project.open_gate()
    frozen.finish(), other.finish()
    assert (project.out / "s000.txt").read_text() == winner
    made_by = {name: int((project.out / name).read_text().split()[1]) for name in project.outputs()}
    assert {shard: row["counts"]["pid"] for shard, row in project.receipts().items()} == made_by
    assert project.status().counts == {"pid": sum(made_by.values())}
    project.cli("verify", "out")


def test_a_late_writer_cannot_undo_a_redo(project):
    project.setup(1, UNIQUE_BYTES, stale_after=2)
    project.publish()
    mark, env = tripwire(project, "before shardfleet.storage.disk:link_once", "SIGSTOP")
    late = project.consume(env=env)
    wait_for(mark.exists, "the first attempt to reach its commit")
    project.cli("redo", "out", "s000.txt")
    os.killpg(late.pid, signal.SIGCONT)
    late.finish()
    assert len(project.notes("start")) >= 2
    assert project.receipts()["s000.txt"]["generation"] == 1


def test_long_shards_and_a_held_gil_each_start_once(project_on, own_rabbit, servers):
    own_rabbit.configure("consumer_timeout = 1000", ["-rabbit", "channel_tick_interval", "200"])
    project = project_on(ServerUrls(own_rabbit.url, servers.redis))
    body = """
        import ctypes
        ctypes.PyDLL(None).sleep(6) if shard.id == "s000.txt" else time.sleep(6)
    """
    shards = project.setup(2, body, stale_after=3, consumers=3)
    project.cli("run", "run.toml")
    project.assert_complete(shards)
    assert set(project.starts().values()) == {1}
    assert project.status().restarts == 0
    assert "timed out" not in (own_rabbit.folder / "server.log").read_text(errors="replace")
