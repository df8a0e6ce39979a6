"""Real hosts of a pool, on stand-in cards."""

import json
import shutil

import psutil
import pytest

from shardfleet.api import control
from shardfleet.api.publish import retry
from shardfleet.host.processes import is_running
from shardfleet.output.records import records_of
from shardfleet.planning.choices import Choices
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.opening import open_broker
from shardfleet.queue.queues import Queues
from shardfleet.servers.services import variables_for
from shardfleet.spec.errors import UsageError
from tests.support.waiting import wait_for

VERSIONS = """
def f(row):
    import tiny
    return {"seen": [*row.get("seen", []), tiny.VERSION + (HERE / "suffix").read_text()]}
"""
QUICK = "def f(shard):\n    note('start', job=JOB, shard=shard.id)\n    finish(shard)"
ROWS = {"each": "row", "suffix": ".jsonl", "input": "../rows.jsonl"}


@pytest.fixture
def named_servers(team, monkeypatch):
    """For commands that are called in this process."""
    for name, value in variables_for(team.project.urls).items():
        monkeypatch.setenv(name, value)


def cards_of(*jobs):
    return [job.status().cards for job in jobs]


@pytest.mark.every_version
def test_jobs_with_conflicting_dependencies_run_as_they_were_published(team):
    project = team.project
    for version in "123":
        team.packages.wheel("tiny", version)
    project.write("rows.jsonl", '{"n": 1}\n{"n": 2}\n')
    project.write("suffix", "")
    by_key = team.job("by_key", VERSIONS, dependencies=["tiny==1"], **ROWS).publish()
    header = '# /// script\n# dependencies = ["tiny<3"]\n# ///\n'
    steps = {"a": {"handler": "h.py:f"}, "b": {"handler": "h.py:f", "dependencies": ["tiny"]}}
    pipeline = team.job("pipeline", header + VERSIONS, steps=steps, **ROWS).publish()
    command = team.job(
        "command", command=["tiny-version"], writes="stdout", dependencies=["tiny==1"]
    ).publish()
    assert "has no host" in project.cli("status", by_key.out).stdout
    shutil.rmtree(by_key.folder)
    pipeline.write("raise SystemExit")
    team.packages.wheel("tiny", "4")

    team.host("--consumers", 2)

    for job in (by_key, pipeline, command):
        job.wait_end()
    assert [row["seen"] for row in by_key.rows()] == [["1"]] * 2
    assert [row["seen"] for row in pipeline.rows("b")] == [["2", "3"]] * 2
    assert [command.records.store.read(name) for name in command.records.outputs()] == [b"1\n"] * 2
    assert (pipeline.out / "_SUCCESS").exists() and len(team.environments()) == 3


@pytest.mark.slow
def test_an_edit_is_asked_about_and_served_with_the_same_versions(team):
    project = team.project
    team.packages.wheel("tiny", "1")
    project.write("rows.jsonl", '{"n": 1}\n{"n": 2}\n')
    project.write("job/suffix", "a")
    job = team.job(
        "job", VERSIONS.replace('HERE / "suffix"', 'Path("suffix")'), dependencies=["tiny"], **ROWS
    )
    team.host()
    assert "partial" in project.cli("run", job.file, "--head", 1).stdout
    assert "complete" in project.cli("run", job.file).stdout
    team.packages.wheel("tiny", "2")
    project.write("job/suffix", "b")

    project.follow(
        project.cli("run", job.file, expect=2).stderr.partition("--redo-changed")[0] + "--redo-changed"
    )

    assert [row["seen"] for row in job.rows()] == [["1b"]] * 2


def test_cards_are_shared_evenly_given_up_for_a_higher_priority_and_freed(team, named_servers):
    cards = team.cards(2)
    for _ in range(2):  # as containers that see every card
        team.host("--consumers", 1, env=cards.env)
    first = team.job("first", num_shards=8).publish()
    assert {start["card"] for start in first.wait_starts(2)} == {"0", "1"}

    second = team.job("second", num_shards=8).publish()
    second.wait_why("starting on a card")
    wait_for(
        lambda: any(one.state == "stopping" for one in first.status().consumers), "a consumer to give way"
    )
    for start in first.notes():
        first.let_through(start["shard"])
    second.wait_starts(1)
    first.wait_starts(3)
    wait_for(lambda: cards_of(first, second) == [1, 1], "a card each")

    last = team.job("last", priority=-1).publish()
    assert last.wait_why("in line").place == 1
    lines = [line.split() for line in team.project.cli("status").stdout.splitlines() if team.pool in line]
    assert [(line[0], line[4], line[5], line[7]) for line in lines[1:]] == [
        (lines[1][0], "0", "1", "-"),
        ("last", "-1", "0", "1"),
    ]

    control.pause(first.out)
    control.pause(second.out)
    for job in (first, second, last):
        job.let_through()
    last.wait_end()
    handlers = {start["pid"] for start in team.project.notes("start")}
    wait_for(lambda: not any(map(is_running, handlers)), "every model to leave its card")
    for job in (first, second):
        control.resume(job.out)
    for job in (first, second):
        assert not job.wait_end().retries and len(job.notes()) == 8


SAVING = """
def f(shard):
    done = int(shard.checkpoint.read_text()) if shard.checkpoint else 0
    note("start", job=JOB, attempt=shard.attempt, done=done)
    while not (HERE / "gate-slow").exists():
        time.sleep(0.05)
        done += 1
        (shard.scratch / "done").write_text(str(done))
        shard.save_checkpoint(shard.scratch / "done")
        note("saved", job=JOB, done=done)
    finish(shard)
"""


def test_a_higher_priority_takes_the_card_at_a_checkpoint_and_nothing_is_charged(team):
    team.host(env=team.cards(1).env)
    slow = team.job("slow", SAVING, num_shards=1, max_attempts=1).publish()
    wait_for(lambda: slow.notes("saved"), "a checkpoint")

    urgent = team.job("urgent", priority=1).publish()
    urgent.wait_starts(1)
    saved = slow.notes("saved")[-1]
    assert not is_running(saved["pid"])
    urgent.let_through()

    again = slow.wait_starts(2)[1]
    assert again["attempt"] == 1 and again["done"] >= saved["done"]
    slow.let_through()
    slow.wait_end()


@pytest.mark.slow
def test_runs_that_cannot_work_harm_no_other_and_say_why(team, named_servers):
    project = team.project
    team.packages.source("broken", "1")
    (team.packages.folder / "fail").touch()
    urgent = {"priority": 5}
    unloadable = team.job("unloadable", "import absent", **urgent).publish()
    unbuildable = team.job("unbuildable", dependencies=["broken"], **urgent).publish()
    crashing = team.job("crashing", "def f(shard):\n    os._exit(9)", max_attempts=1, **urgent).publish()
    too_large = team.job("too_large", requires={"gpus": 2}, **urgent).publish()
    unmounted = team.job("unmounted", QUICK, **urgent).publish()
    ledger = RunLedger(Ledger(project.urls), unmounted.records.require_run().run_id)
    away = unmounted.out.rename(project.folder / "away")
    healthy = team.job("healthy", QUICK).publish()

    host = team.host(env=team.cards(1).env)

    healthy.wait_end()
    assert (
        "No module named 'absent'\nName its package in `dependencies`"
        in unloadable.wait_end("blocked").reason
    )
    assert "no compiler here" in unbuildable.wait_end("blocked").reason
    assert crashing.wait(lambda status: status.ended, "to end").exit_status
    too_large.wait_why("requires 2 GPUs")
    wait_for(lambda: ledger.status().hindrances, "the host to say so")
    [line] = [
        line
        for line in project.cli("status").stdout.splitlines()
        if "unmounted" in line and team.pool in line
    ]
    assert "cannot serve it" in line and "out of reach" in line
    assert not unmounted.out.exists()

    away.rename(unmounted.out)
    unloadable.write(QUICK)
    unloadable.publish()
    for job in (unmounted, unloadable):
        job.wait_end()
    assert host.poll() is None and "Traceback" not in host.text.replace("load:\nTraceback", "")


@pytest.mark.slow
def test_a_run_gives_up_its_card_when_its_output_goes_and_comes_back_with_it(team):
    team.host(env=team.cards(1).env)
    lost = team.job("lost", priority=5, stale_after=2, grace=0).publish()
    lost.wait_starts(1)
    other = team.job("other", QUICK).publish()
    away = lost.out.rename(team.project.folder / "away")
    other.wait_end()
    away.rename(lost.out)
    lost.let_through()
    lost.wait_end()


def test_only_what_the_pools_key_has_signed_is_run(team, monkeypatch):
    marking = 'note("start", job=JOB)\n' + QUICK
    unsigned, altered = (team.job(name, marking).publish() for name in ("unsigned", "altered"))
    with monkeypatch.context() as patch:
        patch.setenv("SHARDFLEET_SECRET", "another team's secret")
        foreign = team.job("foreign", marking).publish()
    record = unsigned.records.require_run()
    record.ticket = record.ticket.model_copy(update={"signature": ""})
    unsigned.records.update_run(record)
    with Ledger(team.project.urls) as server:
        RunLedger(server, record.run_id).set_ticket(record.ticket)
    [snapshot] = altered.out.glob("_shardfleet/snapshots/*")
    snapshot.write_bytes(next(foreign.out.glob("_shardfleet/snapshots/*")).read_bytes())

    team.host()

    unsigned.wait_why("not signed")
    foreign.wait_why("the pool's SHARDFLEET_SECRET")
    altered.wait_why("does not match its hash")
    assert not team.project.notes("start")
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="would not run this"):
        patch.setenv("SHARDFLEET_SECRET", "another team's secret")
        foreign.publish()
    altered.publish().wait_end()
    assert {start["job"] for start in team.project.notes("start")} == {"altered"}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"dependencies": ["absent"]}, "do not resolve"),
        ({"params": {"api_key": "sk-0123456789"}}, "holds the secret"),
        ({}, r"holds 20\.0 MiB.*weights\.bin \(21\.0 MiB\)"),
    ],
)
def test_what_a_pool_would_not_take_is_refused_before_anything_is_written(team, keys, words):
    job = team.job("job", **keys)
    if not keys:
        (job.folder / "weights.bin").write_bytes(bytes(21 * 1024**2))
    with pytest.raises(UsageError, match=words):
        job.publish()
    assert not job.out.exists()


@pytest.mark.slow
def test_a_host_that_is_killed_in_mid_build_builds_again_and_then_no_more(team):
    packages = team.packages
    packages.source("slow", "1")
    (packages.folder / "hold").touch()
    needing = team.job("needing", f"import slow\n{QUICK}", dependencies=["slow"]).publish()
    team.host()
    wait_for((packages.folder / "building").exists, "the build")
    needing.wait_why("building its environment")
    team.job("other", QUICK).publish().wait_end()
    team.project.kill_everything()
    (packages.folder / "hold").unlink()

    team.host()
    needing.wait_end()
    [environment] = team.environments()
    built_at = (environment / "pins.txt").stat().st_mtime_ns
    team.job("again", f"import slow\n{QUICK}", dependencies=["slow"]).publish().wait_end()
    assert (environment / "pins.txt").stat().st_mtime_ns == built_at


@pytest.mark.slow
def test_new_code_a_new_priority_and_a_retry_reach_the_hosts(team, named_servers):
    team.host()
    failing = (
        "def f(shard):\n    note('start', job=JOB)\n    assert (HERE / 'mended').exists()\n    finish(shard)"
    )
    job = team.job("job", max_attempts=1, max_failed=2, grace=0).publish()
    [start] = job.wait_starts(1)

    job.publish(priority=3).wait(lambda status: status.pool.priority == 3, "to be raised")
    team.job("other", priority=2).publish().wait_why("in line")
    assert psutil.pid_exists(start["pid"])
    control.cancel(team.project.folder / "out-other")

    job.write(failing)
    job.publish(Choices(redo_changed=True))
    assert job.wait(lambda status: status.ended, "to end").shards.failed == 2
    (team.project.folder / "mended").touch()
    retry(job.out)
    job.wait_end()

    team.project.cli("publish", job.file, "--pool", "")
    assert json.loads((job.out / "_shardfleet/run.json").read_text()).get("ticket") is None


@pytest.mark.slow
def test_a_host_brings_its_runs_back_after_it_and_both_servers_data_are_lost(team_on, quiet_urls, own_redis):
    team = team_on(quiet_urls)
    team.host()
    at_work = team.job("at_work", stale_after=2).publish()
    at_work.wait_starts(1)
    in_line = team.job("in_line", QUICK).publish()
    in_line.wait_why("in line")
    team.project.kill_everything()
    own_redis.flush()
    with open_broker(quiet_urls) as broker:
        for job in (at_work, in_line):
            broker.delete(Queues(job.records.require_run().run_id).work)
    at_work.let_through()

    team.host()

    for job in (at_work, in_line):
        job.wait_end()
    wait_for(lambda: not any(team.cache.glob("shardfleet/pool/tickets/*/*")), "the tickets to be forgotten")


@pytest.mark.slow
def test_a_pipeline_is_tried_and_finished_in_a_bucket(team, bucket):
    source = "def f(row):\n    note('start', job=JOB)\n    return {'twice': 2 * row.get('twice', row['n'])}"
    team.project.write("rows.jsonl", "".join(f'{{"n": {number}}}\n' for number in range(6)))
    steps = {"a": {"handler": "h.py:f"}, "b": {"handler": "h.py:f"}}
    job = team.job("job", source, steps=steps, output=f"{bucket}/out", **ROWS)
    team.host()

    team.project.cli("run", job.file, "--head", 2)
    assert len(job.notes()) == 4
    team.project.cli("run", job.file)

    records = records_of(f"{bucket}/out/b")
    lines = b"".join(records.store.read(name) for name in sorted(records.outputs())).splitlines()
    assert [json.loads(line)["twice"] for line in lines] == [0, 4, 8, 12, 16, 20]
    assert len(job.notes()) == 12
