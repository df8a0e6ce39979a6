"""A run is found through its output. Hosts here are commands with homes of their own, all on loopback."""

import json
import signal
import socket
import ssl
import threading
from dataclasses import replace
from functools import partial

import httpx
import pytest

from shardfleet.output.fence import LockLostError
from shardfleet.output.host_record import HostRecords, SharedEndpoint
from shardfleet.planning.identity import own_ledger
from shardfleet.planning.stores import RunStores
from shardfleet.servers import probes
from shardfleet.servers.certificates import SharedAuthority, issue_certificates
from shardfleet.servers.connections import connected
from shardfleet.servers.shared.host_watch import HostWatch
from shardfleet.servers.shared.relay import Relay
from shardfleet.servers.shared.secret import Secret
from tests.support.hosts import Host, record_of, serving
from tests.support.waiting import wait_for

SECRET = "the tests' own secret"
GATED = 'note("where", shard=shard.id, home=os.environ["SHARDFLEET_HOME"]); print("at", shard.id); gate(shard=shard)'


@pytest.fixture
def project(project_on):
    project = project_on(None)
    project.env["SHARDFLEET_HOME"] = str(project.folder / "home-login")
    return project


def status_of(project):
    return json.loads(project.cli("status", "run.toml", "--json").stdout)


def finish(project, shards, *hosts):
    project.open_gate()
    for host in hosts:
        host.command.finish()
        wait_for(lambda host=host: not host.processes(), "its servers to stop")
    project.assert_complete(shards)


@pytest.mark.slow
def test_a_shared_run_is_steered_from_elsewhere_keeps_strangers_out_and_outlives_its_server(project):
    shards = project.setup(6, GATED, stale_after=10)
    hosts = [Host(project, name, "--share") for name in "ab"]
    project.wait_starts(2)
    server = serving(project, hosts)
    record = record_of(project)
    ports = record.endpoint.ports

    assert len(status_of(project)["consumers"]) == 2
    wait_for(lambda: "at s00" in project.cli("logs", "run.toml").stdout, "a heartbeat to carry the log")
    assert "paused" in project.cli("pause", "run.toml").stdout
    assert "running" in project.cli("resume", "run.toml").stdout
    assert not (project.folder / "home-login/servers").exists()
    scrape, token = (
        partial(httpx.get, f"http://127.0.0.1:{ports['metrics']}/metrics", trust_env=False),
        Secret(SECRET).token,
    )
    assert f"/metrics?token={token}" in server.command.text
    assert [scrape().status_code, scrape(params={"token": "a guess"}).status_code] == [403, 403]
    assert "shardfleet_shards" in scrape(params={"token": token}).text
    assert "shardfleet_shards" in scrape(headers={"Authorization": f"Bearer {token}"}).text

    secret, other = Secret(SECRET), SharedAuthority(Secret("another user's secret").derive("authority"))
    ours, password = SharedAuthority(secret.derive("authority")), secret.passwords("redis").owner
    member = probes.tls_context(ours.pem, ours.issue_to_client())
    wait_for(lambda: probes.rabbit_answers(ports["amqp"], tls=member), "RabbitMQ to let a member in")
    wait_for(lambda: probes.redis_answers(ports["redis"], password, tls=member), "Redis to let a member in")
    for client in (None, other.issue_to_client()):
        tls = probes.tls_context(ours.pem, client)
        assert not probes.rabbit_answers(ports["amqp"], tls=tls)
        assert not probes.redis_answers(ports["redis"], password, tls=tls)
    stored = b"".join(path.read_bytes() for path in (project.out / "_shardfleet").glob("*/*.json"))
    assert record.servers.encode() in stored
    for private in (SECRET, password, secret.passwords("rabbitmq").owner, "PRIVATE KEY"):
        assert private.encode() not in stored
    stranger = project.cli("run", "run.toml", "--share", expect=2, env={"SHARDFLEET_SECRET": "x" * 20})
    assert secret.fingerprint in stranger.stderr and "SHARDFLEET_SECRET" in stranger.stderr

    server.kill()
    [survivor] = [host for host in hosts if host is not server]
    assert serving(project, hosts) is survivor
    finish(project, shards, survivor)
    lost = {row["shard"] for row in project.notes("where") if row["home"] == server.home}
    assert {shard for shard, count in project.starts().items() if count > 1} == lost
    assert record_of(project) is None


@pytest.mark.slow
def test_a_host_that_is_stopped_does_not_wait_for_its_broker_to_boot(project):
    project.setup(2)
    host = Host(project, "a", "--share")
    try:
        wait_for(lambda: host.processes("beam"), "RabbitMQ to start")
        host.send(signal.SIGSTOP, "beam")
        host.command.terminate()
        assert "Interrupted" in host.command.finish(130, timeout=45)
        wait_for(lambda: not host.processes(), "its processes to go")
    finally:
        host.kill()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_hosts_on_a_bucket_replace_a_frozen_server_whose_clock_is_wrong(project, bucket):
    shards = project.setup(6, GATED, output=f"{bucket}/out", stale_after=4)
    project.write(
        "skew/sitecustomize.py", "import time; real = time.time; time.time = lambda: real() + 86400"
    )
    frozen = Host(project, "a", "--share", env={"PYTHONPATH": str(project.folder / "skew")})
    project.wait_starts(1)
    other = Host(project, "b", "--share")
    project.wait_starts(2)
    assert serving(project, [frozen, other]) is frozen

    frozen.send(signal.SIGSTOP)
    wait_for(lambda: serving(project, [frozen, other]) is other, "the other host to serve")
    frozen.send(signal.SIGCONT)
    wait_for(lambda: "Joining the run" in frozen.command.text, "the woken host to join")
    finish(project, shards, frozen, other)
    assert {row["attempt"] for row in project.notes("start")} == {1}


@pytest.mark.slow
def test_without_share_a_second_host_waits_and_the_login_side_acts_through_the_store(project):
    shards = project.setup(3, GATED, stale_after=5)
    first = Host(project, "a")
    project.wait_starts(1)
    second = Host(project, "b")
    wait_for(lambda: "--share" in second.command.text, "the second host to say why it waits")
    assert socket.gethostname() in second.command.text
    [staging] = [path for path in (project.out / "_shardfleet/tmp").iterdir() if path.is_dir()]
    listeners = {c.laddr.ip for p in first.processes() for c in p.net_connections() if c.status == "LISTEN"}
    assert listeners - {"::1"} == {"127.0.0.1"}

    status = status_of(project)
    assert status["state"] == "running" and socket.gethostname() in status["reason"]
    assert "only its own commands can reach" in project.cli("publish", "run.toml", expect=3).stderr
    project.cli("pause", "run.toml")
    wait_for(
        lambda: '"paused"' in project.cli("status", "run.toml", "--json", env=first.env).stdout, "the pause"
    )
    project.cli("resume", "run.toml")
    assert staging.exists() and project.starts().total() == 1

    first.command.send_signal(signal.SIGUSR1)
    project.open_gate()
    first.command.finish(130)
    finish(project, shards, second)
    assert set(project.starts().values()) == {1}


@pytest.mark.slow
def test_a_cancellation_through_the_store_ends_the_host_and_its_exit_status_tells(project):
    project.setup(2, GATED)
    host = Host(project, "a")
    project.wait_starts(1)
    project.cli("cancel", "run.toml")
    host.command.finish(5)
    project.cli("consume", "run.toml", "--exit-status", expect=5)


@pytest.mark.slow
def test_the_end_of_one_job_leaves_another_on_the_same_node_its_servers(project_on):
    projects = [project_on(None), project_on(None)]
    home = {"SHARDFLEET_HOME": str(projects[0].folder / "home-node")}
    commands = []
    for number, project in enumerate(projects):
        shards = project.setup(2, GATED)
        commands.append(project.start("run", "run.toml", env=home | {"SLURM_JOB_ID": str(number)}))
        project.wait_starts(1)
    assert len(list((projects[0].folder / "home-node/servers").glob("*job-*/redis"))) == 2
    for project, command in zip(projects, commands, strict=True):
        project.open_gate()
        command.finish()
        project.assert_complete(shards)


def test_a_forged_record_is_ignored_and_no_password_goes_to_a_strangers_server(project, tmp_path):
    secret, heard = Secret(SECRET), []
    issue_certificates(tmp_path / "tls", ["127.0.0.1", "s0123456789abcdef.shardfleet.invalid"])
    theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    theirs.load_cert_chain(tmp_path / "tls/server.pem", tmp_path / "tls/server.key")

    def listen(listener):
        try:
            heard.append(theirs.wrap_socket(listener.accept()[0], server_side=True).recv(100))
        except OSError:
            heard.append(None)

    with socket.create_server(("127.0.0.1", 0)) as listener, Relay(secret, 5) as relay:
        ports = dict.fromkeys(("amqp", "redis", "metrics"), listener.getsockname()[1])
        endpoint = SharedEndpoint(addresses=["127.0.0.1"], ports=ports, fingerprint=secret.fingerprint)
        threading.Thread(target=listen, args=[listener], daemon=True).start()
        relay.lead_to("0123456789abcdef", endpoint)
        assert not probes.redis_answers(relay.ports["redis"], "password")
        assert wait_for(lambda: heard, "the handshake") == [None]

    project.setup(1)
    project.records.store.prepare()
    holder, joiner = HostWatch(project.records, 30, secret), HostWatch(project.records, 30, secret)
    assert holder.take("0123456789abcdef", endpoint)
    forged = holder.record.model_copy(
        update={"endpoint": endpoint.model_copy(update={"addresses": ["127.0.0.2"]})}
    )
    HostRecords(project.records.store).rewrite(7, forged)
    assert joiner.look().endpoint.addresses == ["127.0.0.1"]
    holder.look()
    holder.beat(endpoint)
    assert record_of(project).endpoint.addresses == ["127.0.0.1"]


def test_servers_that_another_record_has_replaced_lose_the_runs_lock(project_on, servers, own_redis):
    project = project_on(replace(servers, redis=own_redis.url, by_record=True))
    project.setup(1)
    project.publish()
    with connected(project.urls) as (server, broker):
        server.name_servers("a" * 16)
        site = RunStores(project.records, own_ledger(project.records, server), broker)
        with pytest.raises(LockLostError), site.locked():
            assert HostWatch(project.records, 30).take("b" * 16)
            site.records.store.write("_SUCCESS", b"")
    assert not (project.out / "_SUCCESS").exists()


@pytest.mark.parametrize("flag", ["--overwrite", "--limit=2"])
def test_share_refuses_what_every_host_would_do_again(project, flag):
    project.setup(1)
    assert "every host" in project.cli("run", "run.toml", "--share", flag, expect=2).stderr
    assert not project.out.exists()
