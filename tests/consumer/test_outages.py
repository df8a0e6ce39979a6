"""Servers, links, disks and consumers that go away."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from shardfleet.host.processes import is_running
from shardfleet.monitor.monitor import Monitor
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.opening import open_broker
from shardfleet.queue.queues import Queues
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import LedgerError
from tests.support.proxy import Proxy
from tests.support.servers import RabbitCluster
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

FIRST_TWO_WAIT = 'if shard.id < "s002.txt": gate()'


def start_two_shards(project, shards=6, **keys):
    """Both are running, on a consumer each, and a third consumer would gladly take them."""
    names = project.setup(shards, FIRST_TWO_WAIT, consumers=3, **keys)
    command = project.start("run", "run.toml")
    project.wait_status(
        lambda status: status.shards.done == shards - 2 and status.shards.running == 2, "two shards"
    )
    return names, command


def assert_nothing_repeated(project, shards, command):
    project.open_gate()
    command.finish()
    project.assert_complete(shards)
    assert set(project.starts().values()) == {1}
    status = project.status()
    assert status.restarts == 0 and status.counts == {"rows": len(shards)}
    assert status.shards.done == len(shards)


def await_redelivery(project):
    work = Queues(project.run_id).work

    def redelivered():
        queue = broker.connect().ask(lambda channel, reply: channel.queue_declare(work, True, callback=reply))
        return queue.consumer_count == 3 and queue.message_count == 0

    with open_broker(project.urls) as broker:
        wait_for(redelivered, "every consumer to be back, and the shards delivered again")


def test_broker_restarts_repeat_nothing(project_on, own_rabbit, servers):
    project = project_on(ServerUrls(own_rabbit.url, servers.redis))
    shards, command = start_two_shards(project)
    for number in (signal.SIGTERM, signal.SIGKILL):
        own_rabbit.restart(number)
        await_redelivery(project)
    project.wait_status(lambda s: any("RabbitMQ is back" in event.message for event in s.events), "the event")
    assert_nothing_repeated(project, shards, command)


def test_a_cut_link_repeats_nothing_and_commits_go_on(project_on, servers):
    with Proxy(servers.amqp) as link:
        project = project_on(ServerUrls(link.url, servers.redis))
        shards, command = start_two_shards(project)
        link.cut()
        project.open_gate()
        wait_for(lambda: len(project.outputs()) == 6, "commits with no broker")
        link.restore()
        assert_nothing_repeated(project, shards, command)


@pytest.mark.parametrize("fault", ["delete", "purge"])
def test_a_queue_that_loses_its_messages_is_refilled(project, fault):
    shards = project.setup(8, 'if shard.id == "s000.txt": gate()')
    project.publish()
    consumer = project.consume()
    project.wait_starts(1)
    with open_broker(project.urls) as broker:
        getattr(broker, fault)(Queues(project.run_id).work)
    assert_nothing_repeated(project, shards, consumer)


@pytest.mark.parametrize("fault", ["pause", "restart", "flush", "roll_back"])
def test_redis_faults_repeat_nothing_and_restart_nobody(project_on, own_redis, servers, fault):
    project = project_on(ServerUrls(servers.amqp, own_redis.url))
    project.setup(6)
    project.publish()
    snapshot = own_redis.snapshot()
    shards, command = start_two_shards(project, stale_after=4)
    if fault == "pause":
        own_redis.pause()
        wait_for(lambda: "Cannot use Redis" in command.text, "a timeout, which is longer than stale_after")
        own_redis.resume()
    else:
        {
            "restart": own_redis.restart,
            "flush": own_redis.flush,
            "roll_back": lambda: own_redis.roll_back(snapshot),
        }[fault]()
    project.publish()
    status = project.wait_status(
        lambda s: s.shards.running == 2 and len(s.consumers) == 3, "the ledger's repair"
    )
    assert status.counts == {"rows": 4}
    assert_nothing_repeated(project, shards, command)


def test_shards_commit_while_redis_is_away(project_on, own_redis, servers):
    project = project_on(ServerUrls(servers.amqp, own_redis.url))
    shards, command = start_two_shards(project)
    own_redis.kill()
    project.open_gate()
    wait_for(lambda: len(project.outputs()) == 6, "commits with no ledger")
    own_redis.start()
    assert_nothing_repeated(project, shards, command)


def test_a_cancelled_run_stays_cancelled_when_redis_is_emptied(project_on, own_redis, servers):
    project = project_on(ServerUrls(servers.amqp, own_redis.url))
    project.setup(3)
    project.publish()
    project.cli("cancel", "out")
    own_redis.flush()
    project.consume().finish(expect=5)
    assert project.status().state == "cancelled" and not project.starts()


def test_a_consumer_waits_for_servers_that_are_not_up_yet(project_on, own_redis, servers):
    project = project_on(ServerUrls(servers.amqp, own_redis.url))
    shards = project.setup(2)
    project.publish()
    own_redis.stop()
    assert "Cannot use Redis" in project.cli("consume", "run.toml", "--outage-patience", 0.1, expect=3).stderr
    assert "FAULT Redis" in project.cli("doctor", "run.toml", expect=3).stdout
    consumer = project.consume()
    wait_for(lambda: "Waiting" in consumer.text, "the wait")
    own_redis.start()
    consumer.finish()
    project.assert_complete(shards)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_frozen_or_killed_consumer_is_replaced_and_its_shard_moves(project, number):
    shards = project.setup(1, "gate()", consumers=2, stale_after=3)
    command = project.start("run", "run.toml")
    [first] = project.wait_starts(1)
    os.kill(first["consumer"], number)
    assert project.wait_starts(2)[1]["consumer"] != first["consumer"]
    status = project.wait_status(lambda s: s.restarts == 1 and len(s.consumers) == 2, "the replacement")
    assert first["consumer"] not in {one.pid for one in status.consumers}
    wait_for(lambda: not is_running(first["pid"]), "its handler to be gone")
    project.open_gate()
    command.finish()
    project.assert_complete(shards)
    assert project.receipts()["s000.txt"]["attempt"] == 1


def test_one_of_several_monitors_leads_and_another_takes_over(project):
    project.setup(1)
    run_id = project.publish().run_id
    with Monitor(project.urls, run_ids=[run_id]) as second:
        wait_for(lambda: second.runs_led, "a leader")
        first = Monitor(project.urls, run_ids=[run_id])
        first.recovery_pass()
        assert not first.runs_led
    with first:
        wait_for(lambda: first.runs_led, "the takeover")


def test_with_no_monitor_a_killed_host_does_not_stop_the_run(project):
    shards = project.setup(4, 'if os.environ.get("DOOMED"): gate()', stale_after=2)
    project.publish()
    doomed = project.consume(env={"DOOMED": "1"})
    project.wait_starts(1)
    survivor = project.consume()
    project.wait_status(lambda status: status.shards.done == 3, "the other shards")
    os.killpg(doomed.pid, signal.SIGKILL)
    survivor.finish()
    project.assert_complete(shards)


def test_an_output_folder_that_vanishes_and_returns(project):
    shards = project.setup(3, 'if shard.id == "s001.txt": gate()', max_attempts=1)
    command = project.start("run", "run.toml")
    project.wait_status(lambda status: status.shards.done == 1 and status.shards.running, "the second shard")
    project.out.rename(project.folder / "unmounted")
    project.out.mkdir()
    project.open_gate()
    wait_for(lambda: "does not hold this run" in command.text, "the fault to be noticed")
    assert not list(project.out.iterdir())
    (project.folder / "unmounted").replace(project.out)
    command.finish()
    project.assert_complete(shards)


def test_a_disk_that_fills_and_frees_charges_no_shard(project):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("a small file system needs user namespaces")
    body = """
        if shard.id == "s001.txt":
            gate()
        if shard.id == "s004.txt":
            gate("end")
    """
    project.setup(5, body, output="disk/out", max_attempts=1)
    (project.folder / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=2m none disk && "$@" && cp -r disk/out out'
    command = project.start("run", "run.toml", prefix=[*unshare, "sh", "-c", mount, "sh"])
    disk = Path(f"/proc/{command.pid}/root{project.folder}/disk")
    project.wait_starts(2)
    with pytest.raises(OSError, match="No space"):
        (disk / "ballast").write_bytes(bytes(4 * 1024 * 1024))
    project.open_gate()
    wait_for(lambda: "is full" in command.text, "the full disk to be noticed")
    (disk / "ballast").unlink()
    project.open_gate("end")
    command.finish()
    project.configure(output="out")
    project.assert_complete(list(project.starts()))
    assert len(project.outputs()) == 5 and {row["attempt"] for row in project.notes("start")} == {1}


def test_a_broker_alarm_ends_publish_and_a_rerun_fills_the_gap(project_on, own_rabbit, servers):
    project = project_on(ServerUrls(own_rabbit.url, servers.redis))
    shards = project.setup(30)
    own_rabbit.raise_disk_alarm()
    text = project.cli("publish", "run.toml", expect=3, env={"SHARDFLEET_CONNECT_TIMEOUT": "2"}).stderr
    assert "alarm" in text and "had confirmed 0 shards" in text
    assert "alarm" in project.cli("doctor", expect=3).stdout
    own_rabbit.clear_disk_alarm()
    project.cli("run", "run.toml")
    project.assert_complete(shards)
    assert set(project.starts().values()) == {1}


@pytest.mark.exhaustive
def test_a_cluster_loses_the_leader_of_the_queue(project_on, servers, tmp_path):
    with RabbitCluster(tmp_path / "cluster") as cluster:
        project = project_on(ServerUrls(cluster.url, servers.redis))
        shards = project.setup(20, FIRST_TWO_WAIT, consumers=2)
        project.publish()
        command = project.consume()
        wait_for(lambda: project.starts(), "a shard to start")
        cluster.leader_of(Queues(project.run_id).work).kill()
        assert_nothing_repeated(project, shards, command)


def test_a_script_error_is_no_outage(project):
    project.setup(2)
    project.publish()
    with Ledger(project.urls) as server:
        server.command("SET", f"shardfleet:{project.run_id}:leases", "not a hash")
        text = project.consume().finish(expect=1)
        server.command("DEL", f"shardfleet:{project.run_id}:leases")
    assert "WRONGTYPE" in text and "publish again" in text and "Traceback" not in text


def test_a_full_or_read_only_redis_is_an_outage_inside_a_script_too(own_redis):
    with Ledger(ServerUrls("", own_redis.url)) as server, own_redis.client() as client:
        for setting, bad, good in (("maxmemory", 1, 0), ("min-replicas-to-write", 1, 0)):
            client.config_set(setting, bad)
            with pytest.raises(LedgerError):
                server.script("note", "run", kind="test", message="")
            client.config_set(setting, good)
