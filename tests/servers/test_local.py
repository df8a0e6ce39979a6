"""The shared local servers. Most tests pass `wait=False` and look at Redis, which spares a RabbitMQ boot."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import pika
import psutil
import pytest
import redis

from shardfleet.servers.local import servers
from shardfleet.servers.local.installer import ensure_servers_installed
from shardfleet.servers.local.supervision import Remedy, remedy_for
from shardfleet.servers.services import (
    public_urls,
    running_servers,
    services_down,
    services_env,
    services_up,
    use_servers,
    variables_for,
    wait_for_broker,
)
from shardfleet.spec.errors import UnreachableError, UsageError
from tests.support.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*BlockingConnection:DeprecationWarning")

COMMAND = """
import sys
from shardfleet.servers.services import use_servers
with use_servers(lambda line: None, wait=False) as urls:
    print(urls.redis, flush=True)
    sys.stdin.read()
"""


@contextmanager
def other_command():
    """Uses the servers until its stdin is closed, and prints their Redis URL."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", COMMAND], stdin=pipe, stdout=pipe, text=True, start_new_session=True
    ) as command:
        yield command


def processes_of(host):
    slots = (host.keeper, host.rabbit, host.redis, host.epmd)
    wait_for(lambda: all(slot.running() for slot in slots), "the keeper and its servers")
    return [slot.running() for slot in slots]


def any_runs(processes):
    return any(process.is_running() for process in processes)


def ledger(urls):
    return redis.Redis.from_url(urls.redis)


def channel_to(urls):
    return pika.BlockingConnection(pika.URLParameters(urls.amqp)).channel()


@pytest.mark.slow
def test_data_and_urls_outlast_a_stop_and_services_up_outlasts_commands(host):
    with use_servers(print, wait=False) as first:
        ledger(first).set("kept", "yes")
        wait_for_broker(first)
        channel = channel_to(first)
        channel.confirm_delivery()
        channel.queue_declare("shardfleet.kept", durable=True, arguments={"x-queue-type": "quorum"})
        channel.basic_publish("", "shardfleet.kept", b"job")
        processes = processes_of(host)
        helpers = processes[0].identity.find().children(recursive=True)
    assert not any_runs(processes)
    assert not [p for p in helpers if psutil.pid_exists(p.pid) and p.status() != psutil.STATUS_ZOMBIE]

    assert services_up(print) == first
    with use_servers(print) as second, running_servers() as seen:
        assert second == seen == first
        assert ledger(second).get("kept") == b"yes"
        assert channel_to(second).basic_get("shardfleet.kept")[2] == b"job"
    assert services_env() == {"SHARDFLEET_AMQP_URL": first.amqp, "SHARDFLEET_REDIS_URL": first.redis}
    assert public_urls() is None
    with pytest.raises(UsageError, match="--public HOST"):
        services_env(public=True)

    processes = processes_of(host)
    assert services_down()
    assert not any_runs(processes)
    assert not services_down()


def test_commands_that_start_together_share_servers_until_the_last_leaves(host):
    with other_command() as one, other_command() as two:
        url = one.stdout.readline().strip()
        assert two.stdout.readline().strip() == url
        processes = processes_of(host)
        one.communicate()
        assert redis.Redis.from_url(url).ping()
        two.communicate()
        assert not any_runs(processes)


def test_the_servers_of_a_killed_command_stop_by_themselves(host):
    with other_command() as command:
        command.stdout.readline()
        processes = processes_of(host)
        os.killpg(command.pid, signal.SIGKILL)
    wait_for(lambda: not any_runs(processes), "the servers to stop")
    with use_servers(print, wait=False) as urls:
        assert ledger(urls).ping()


def test_ctrl_c_does_not_reach_the_servers(host):
    with other_command() as starter:
        starter.stdout.readline()
        with use_servers(print, wait=False):
            processes = processes_of(host)
            os.killpg(starter.pid, signal.SIGINT)
            starter.wait()
            assert all(process.is_running() for process in processes)


def test_a_dead_server_comes_back_on_its_port(host):
    with use_servers(print, wait=False) as urls:
        ledger(urls).set("kept", "yes")
        host.redis.running().stop(signal.SIGKILL)
        wait_for(host.read_state().redis_answers, "Redis to come back")
        assert ledger(urls).get("kept") == b"yes"


def test_a_new_keeper_adopts_the_servers_of_a_killed_one(host):
    with use_servers(print, wait=False) as urls:
        keeper, *servers = processes_of(host)
        keeper.send(signal.SIGKILL)
        wait_for(lambda: not keeper.is_running(), "the keeper to die")
        with use_servers(print, wait=False) as again:
            assert again == urls
            assert [p.identity for p in processes_of(host)[1:]] == [p.identity for p in servers]
    assert not any_runs(servers)


def test_orphans_that_nobody_uses_do_not_block_the_next_command(host):
    with other_command() as command:
        url = command.stdout.readline().strip()
        keeper, *orphans = processes_of(host)
        keeper.send(signal.SIGKILL)
        command.kill()
    wait_for(lambda: not keeper.is_running(), "the keeper to die")
    with use_servers(print, wait=False) as urls:
        assert urls.redis == url
        assert not any_runs(orphans)


def test_deleting_the_home_stops_its_servers(host):
    with use_servers(print, wait=False):
        processes = processes_of(host)
        wait_for(lambda: shutil.rmtree(host.path, ignore_errors=True) or not host.path.exists(), "deletion")
        wait_for(lambda: not any_runs(processes), "the servers to stop")
    with use_servers(print, wait=False) as urls:
        assert ledger(urls).dbsize() == 0


def test_damaged_data_is_set_aside_and_damaged_state_is_replaced(host):
    with use_servers(print, wait=False) as urls:
        ledger(urls).set("lost", "yes")
    for file in (*host.redis.data.glob("appendonlydir/*"), host.path / "state.json"):
        file.write_bytes(b"\xff\x00 not what was written\n")
    with use_servers(print, wait=False) as urls:
        assert ledger(urls).dbsize() == 0
    assert (host.redis.path / "data.damaged/appendonlydir").is_dir()


@pytest.mark.parametrize(
    ("failed_boots", "has_data", "port_is_taken", "remedy"),
    [
        (1, True, False, Remedy.RETRY),
        (2, True, False, Remedy.SET_DATA_ASIDE),
        (2, True, True, Remedy.REPORT),
        (2, False, False, Remedy.REPORT),
        (3, True, False, Remedy.REPORT),
    ],
)
def test_data_is_blamed_only_when_nothing_else_explains_a_failure(
    failed_boots, has_data, port_is_taken, remedy
):
    assert remedy_for(failed_boots, has_data=has_data, port_is_taken=port_is_taken) is remedy


def test_a_broker_that_cannot_boot_is_reported_with_its_log_and_keeps_its_data(host, tmp_path, monkeypatch):
    broken = tmp_path / "broken/bin"
    broken.mkdir(parents=True)
    for program in ("epmd", "redis-server"):
        (broken / program).symlink_to(ensure_servers_installed(print) / "bin" / program)
    (broken / "erl").write_text("#!/bin/sh\necho 'libcrypto is missing'\nexit 1\n")
    (broken / "erl").chmod(0o755)
    monkeypatch.setattr(servers, "ensure_servers_installed", lambda say: broken.parent)
    (host.rabbit.data / "queue").mkdir(parents=True)
    with (
        use_servers(print, wait=False) as urls,
        pytest.raises(UnreachableError, match=r"(?s)RabbitMQ.*libcrypto is missing.*SHARDFLEET_AMQP_URL"),
    ):
        wait_for_broker(urls)
    assert (host.rabbit.data / "queue").exists()


def test_a_port_taken_meanwhile_is_replaced(host):
    with use_servers(print, wait=False) as first:
        port = urlsplit(first.redis).port
    with socket.create_server(("127.0.0.1", port)), use_servers(print, wait=False) as second:
        assert urlsplit(second.redis).port != port
        assert second.amqp == first.amqp


def test_servers_in_use_are_stopped_only_by_force(host):
    with use_servers(print, wait=False):
        processes = processes_of(host)
        with pytest.raises(UsageError, match="still using"):
            services_down()
        with pytest.raises(UsageError, match="commands are using them"):
            services_up(print, "localhost")
        assert services_down(force=True)
        assert not any_runs(processes)


def test_a_command_with_exported_local_urls_counts_as_a_user(host, monkeypatch):
    with other_command() as starter:
        starter.stdout.readline()
        for name, value in services_env().items():
            monkeypatch.setenv(name, value)
        with use_servers(print) as urls:
            starter.communicate()
            assert ledger(urls).ping()
    assert not host.anything_runs()


def test_looking_starts_nothing(host):
    with running_servers() as urls:
        assert urls is None
    with pytest.raises(UnreachableError, match="services up"):
        services_env()
    assert not services_down()
    assert not host.path.exists()


def test_servers_named_by_the_environment_are_used_as_they_are(host, servers, monkeypatch):
    for name, value in variables_for(servers).items():
        monkeypatch.setenv(name, value)
    with use_servers(print) as urls, running_servers() as seen:
        wait_for_broker(urls)
        assert urls == seen == servers
    assert not host.path.exists()


def test_a_home_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHARDFLEET_HOME", str(tmp_path / "file"))
    with pytest.raises(UsageError, match="Set SHARDFLEET_HOME"), use_servers(print):
        pass
