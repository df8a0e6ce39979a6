"""TLS and the restricted consumer accounts, on loopback."""

import os
import resource
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from urllib.parse import urlsplit

import pika
import psutil
import pytest
import redis

from shardfleet.servers.addresses import bind_address, parse_public_host
from shardfleet.servers.certificates import issue_certificates
from shardfleet.servers.local.folder import HostFolder
from shardfleet.servers.services import public_urls, services_down, services_env, services_up
from shardfleet.servers.settings import load_settings
from shardfleet.spec.errors import UsageError
from tests.containers.images import ROOT
from tests.support.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*BlockingConnection:DeprecationWarning")


def channel_to(urls):
    parameters = pika.URLParameters(urls.amqp)
    if urls.amqp.startswith("amqps"):
        context = ssl.create_default_context(cadata=urls.ca_pem)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        parameters.ssl_options = pika.SSLOptions(context, parameters.host)
    channel = pika.BlockingConnection(parameters).channel()
    channel.confirm_delivery()
    return channel


def ledger(urls):
    return redis.Redis.from_url(urls.redis, **{"ssl_ca_data": urls.ca_pem} if urls.ca_pem else {})


class Served:
    def __init__(self, home):
        self.owner = services_up(print, "127.0.0.1")
        self.consumer = public_urls()
        self.variables = services_env(public=True)
        self.host = HostFolder.in_home(home)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    home = tmp_path_factory.mktemp("public") / "a home"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDFLEET_HOME", str(home))
        yield Served(home)
        services_down(force=True)


def test_the_public_variables_describe_the_consumer_account(served, monkeypatch):
    for name, value in served.variables.items():
        monkeypatch.setenv(name, value)
    assert load_settings().urls == served.consumer == public_urls()
    assert served.consumer.amqp.startswith("amqps://consumer:")
    assert served.consumer.redis.startswith("rediss://consumer:")


def test_a_consumer_can_retry_a_message_through_a_delay_queue(served):
    channel = channel_to(served.consumer)
    quorum = {"x-queue-type": "quorum"}
    delayed = {
        "x-message-ttl": 1,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "shardfleet.run",
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }
    channel.queue_declare("shardfleet.run", durable=True, arguments=quorum)
    channel.queue_declare("shardfleet.run.delay", durable=True, arguments=quorum | delayed)
    channel.basic_publish("", "shardfleet.run.delay", b"job")
    assert wait_for(lambda: channel.basic_get("shardfleet.run", auto_ack=True)[2], "the retry") == b"job"
    channel.queue_purge("shardfleet.run")
    channel.queue_delete("shardfleet.run")


def test_a_consumer_cannot_read_or_change_other_queues(served):
    channel_to(served.owner).queue_declare("other", durable=True)
    for method in ("queue_delete", "queue_purge", "basic_get"):
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="ACCESS_REFUSED"):
            getattr(channel_to(served.consumer), method)("other")


def test_a_consumer_can_script_its_own_keys(served):
    client = ledger(served.consumer)
    script = client.register_script("return redis.call('SET', KEYS[1], redis.call('TIME')[1])")
    assert script(keys=["shardfleet:clock"]) == b"OK"
    assert client.info("server")["run_id"]
    assert ledger(served.owner).exists("shardfleet:clock")


@pytest.mark.parametrize(
    "command", ["GET other", "FLUSHALL", "CONFIG GET dir", "KEYS *", "ACL LIST", "SCRIPT FLUSH", "SAVE"]
)
def test_a_consumer_is_denied_the_rest_of_redis(served, command):
    with pytest.raises(redis.exceptions.NoPermissionError):
        ledger(served.consumer).execute_command(*command.split())


def test_the_stacks_setup_accepts_the_consumer_account(served):
    command = [sys.executable, "broker_setup/declare.py", "--restricted"]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | served.variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_a_wrong_password_is_refused(served):
    urls = served.consumer
    wrong = replace(urls, amqp=urls.amqp.replace("@", "x@"), redis=urls.redis.replace("@", "x@"))
    with pytest.raises(pika.exceptions.AMQPConnectionError, match="ACCESS_REFUSED"):
        channel_to(wrong)
    with pytest.raises(redis.AuthenticationError):
        ledger(wrong).ping()


def test_a_wrong_ca_is_refused(served, tmp_path):
    wrong = replace(served.consumer, ca_pem=issue_certificates(tmp_path, ["127.0.0.1"]))
    with pytest.raises(ssl.SSLCertVerificationError):
        channel_to(wrong)
    with pytest.raises(redis.ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        ledger(wrong).ping()


def test_everything_listens_on_loopback_and_no_password_shows(served):
    host, state = served.host, served.host.read_state()
    keeper = host.keeper.running().identity.find()
    processes = [keeper, *keeper.children()]
    links = [link for process in processes for link in process.net_connections()]
    assert {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN} <= {"127.0.0.1", "::1"}

    secrets = [state.rabbit.owner, state.rabbit.consumer, state.redis.owner, state.redis.consumer]
    shown = [repr(state), *(f"{process.cmdline()} {process.environ()}" for process in processes)]
    shown += [slot.log.read_text() for slot in (host.keeper, *host.servers)]
    assert not [secret for secret in [*secrets, state.cookie] if secret in "".join(shown)]
    for private in (host.path, host.path / "state.json", *(host.path / "tls").iterdir()):
        assert private.stat().st_mode & 0o077 == 0


def test_tls_ends_in_front_of_redis_and_the_proxy_comes_back_if_it_dies(served):
    assert ledger(served.owner).config_get("tls-port") == {"tls-port": "0"}
    large = os.urandom(8 * 1024**2)
    assert ledger(served.consumer).set("shardfleet:large", large)
    served.host.tls_proxy.running().stop(signal.SIGKILL)
    wait_for(served.host.read_state().redis_answers, "a new proxy")
    assert ledger(served.consumer).get("shardfleet:large") == large


def test_both_servers_take_a_thousand_connections(served):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    port = urlsplit(served.owner.amqp).port
    with ExitStack() as stack:
        links = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(1100)]
        for link in links:
            link.sendall(b"AMQP\x00\x00\x09\x01")
        assert all(link.recv(1) == b"\x01" for link in links)
    assert int(ledger(served.owner).config_get("maxclients")["maxclients"]) > 1000


def test_the_ca_is_kept_when_the_host_changes_and_replaced_when_damaged(tmp_path):
    first = issue_certificates(tmp_path, ["127.0.0.1"])
    assert issue_certificates(tmp_path, ["localhost"]) == first
    (tmp_path / "ca.key").write_text("")
    assert issue_certificates(tmp_path, ["localhost"]) != first


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("LocalHost", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.2"),
        ("[::1]", "::1"),
        ("queue.example.com.", "0.0.0.0"),
        ("203.0.113.7", "0.0.0.0"),
        ("2001:db8::7", "::"),
    ],
)
def test_only_a_host_beyond_loopback_opens_other_interfaces(host, address):
    assert bind_address(parse_public_host(host)) == address


@pytest.mark.parametrize("host", ["", "0.0.0.0", "example.com:5671", "amqps://example.com", "a b", "127.1"])
def test_a_bad_public_host_is_refused(host):
    with pytest.raises(UsageError, match="no scheme or port"):
        parse_public_host(host)
