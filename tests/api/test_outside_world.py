"""Servers with flaws, secrets in a handler's output, broken drivers, and what `doctor` says of them."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from shardfleet.consumer.io.log_tail import LogTail
from shardfleet.consumer.io.redraws import Redraws
from shardfleet.servers import flaws
from shardfleet.servers.compose.setup import image_flaws
from shardfleet.servers.compose.stack import Stack
from shardfleet.servers.services import warn_of_flaws
from tests.support.cards import Cards
from tests.support.servers import RedisServer, _new_port

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("server", "version", "named"),
    [
        ("Redis", "8.8.0", ["81934"]),
        ("Redis", "8.10.0", ["81934"]),
        ("Redis", "8.8.2", []),
        ("Redis", "7.4.11", []),
        ("Redis", "9.0.0", []),
        ("Valkey", "9.1.0", ["56684"]),
        ("Valkey", "8.1.9", []),
        ("RabbitMQ", "4.2.5", ["66079", "67235", "67414"]),
        ("RabbitMQ", "4.2.9", ["67414"]),
        ("RabbitMQ", "4.3.8", []),
    ],
)
def test_flaws_are_known_by_version(server, version, named):
    assert re.findall(r"CVE-2026-(\d+)", flaws.flaws_in(server, version) or "") == named


def test_flaws_are_named_where_a_port_opens_beyond_loopback(tmp_path):
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "conda-meta/redis-server-8.8.0-h1234_0.json").touch()
    (tmp_path / "conda-meta/rabbitmq-server-4.2.5-h1234_0.json").touch()
    said = []
    for address in ("127.0.0.1", "0.0.0.0"):
        warn_of_flaws(tmp_path, address, said.append)
    assert (
        len(said) == 1 and "CVE-2026-66079" in said[0] and "Redis" not in said[0] and "SSH tunnel" in said[0]
    )


def test_the_pinned_images_are_free_of_known_flaws(monkeypatch):
    for name in ("REDIS_IMAGE", "RABBITMQ_IMAGE"):
        monkeypatch.delenv(name, raising=False)
    assert image_flaws(Stack(ROOT, {})) == []
    assert "CVE-2026-67414" in str(image_flaws(Stack(ROOT, {"RABBITMQ_IMAGE": "rabbitmq:4.2.9-alpine"})))


def test_doctor_warns_of_the_running_servers_flaws_and_of_bad_packages(project):
    for name, version in [("docker", "7.0.0"), ("neucodec", "0.0.6"), ("torchao", "0.18.0")]:
        project.write(f"site/{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    env = {"PYTHONPATH": str(project.folder / "site"), "HF_HOME": "/proc/sys/huggingface"}
    said = project.cli("doctor", env=env).stdout
    [version] = re.findall(r"ok +RabbitMQ +([\d.]+)", said)
    warnings = re.findall(r"WARN +Security +(.*)", said)
    assert warnings == list(filter(None, [flaws.flaws_in("RabbitMQ", version)]))
    assert "through its TLS" not in said  # which this Redis does not use
    for words in ("Redis ", "docker>=7.1", "torchao==0.17.0", "set HF_HOME", "of memory"):
        assert words in said


@pytest.mark.parametrize("database", [0, 1])
@pytest.mark.slow
def test_a_clustered_redis_is_refused_before_anything_is_written(project, tmp_path, database):
    clustered = ["--cluster-enabled", "yes", "--cluster-port", str(_new_port())]
    project.setup(1)
    project.publish()
    with RedisServer(tmp_path / "redis", clustered) as redis:
        project.urls = replace(project.urls, redis=f"{redis.url[:-1]}{database}")
        commands = ["doctor", "status"] if database else ["run", "publish", "consume", "pause", "monitor"]
        for command in commands:
            result = project.cli(command, *["run.toml"][: command != "monitor"], expect=3, timeout=30)
            assert "cluster mode" in result.stdout + result.stderr
        assert redis.client().dbsize() == 0


def test_what_consume_echoes_has_no_password_and_no_escape(project):
    project.setup(
        1,
        """
        url = os.environ["SHARDFLEET_REDIS_URL"]
        print(dict(os.environ), url.split(":")[2].split("@")[0], "\\x1b]0;title\\x07 seen")
        """,
    )
    project.publish()
    said = project.cli("consume", "run.toml").stderr
    assert "\\x1b]0;title\\x07 seen" in said
    for url in (project.urls.redis, project.urls.amqp):
        assert url.split(":")[2].split("@")[0] not in said + project.log_of("s000.txt")
    assert "the tests' own secret" not in said


def test_a_password_is_masked_wherever_the_pipe_cuts_it():
    line = "using redis://default:hunter2hunter2@host/0 now\n"
    for cut in range(len(line)):
        echoed, redraws = [], Redraws(0)
        tail = LogTail(echoed.append)
        for piece in (line[:cut], line[cut:]):
            tail.add(redraws.take(piece, 0))
        assert "".join(echoed) == "using redis://default:***@host/0 now\n"


@pytest.mark.slow
def test_a_driver_mismatch_stops_a_run_instead_of_sending_it_to_the_cpu(project):
    cards = Cards(project.folder)
    cards.fail("LibRmVersionMismatch")
    project.env |= cards.env
    shards = project.setup(1)
    for command in ("run", "try", "doctor"):
        result = project.cli(command, "run.toml", expect=6)
        assert (
            "different versions" in result.stdout + result.stderr
            and "Reboot" in result.stdout + result.stderr
        )
    assert not project.starts()
    project.cli("run", "run.toml", "--requires", "gpus=0")
    project.assert_complete(shards)
