"""`services configure`, and what Compose makes of the result. No engine is needed."""

import re
import socket
import stat
import sys
from pathlib import Path

import pytest

from shardfleet.servers.compose import env_file
from shardfleet.servers.compose.setup import StackOptions, configure
from shardfleet.servers.compose.stack import PASSWORDS, Stack
from shardfleet.servers.services import variables_for
from shardfleet.spec.errors import UsageError
from tests.containers.images import ROOT, public_images
from tests.containers.stack import Checkout


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    checkout = Checkout(tmp_path / "my $work #1")
    monkeypatch.chdir(checkout.folder)
    monkeypatch.setenv("DOCKER_HOST", "unix://nowhere")
    return checkout


def prepare(**choices):
    return configure(Stack.find(Path.cwd()), StackOptions(**choices))


def write_run(path, output="out", grace=8):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'command = ["true"]\nnum_shards = 1\noutput = "{output}"\ngrace = {grace}\n')
    return str(path)


def test_passwords_are_generated_private_and_kept(checkout):
    prepare()
    first = env_file.read_text(checkout.folder)
    passwords = {checkout.values[name] for name in PASSWORDS}
    assert len(passwords) == len(PASSWORDS)
    assert [stat.S_IMODE(Path(name).stat().st_mode) for name in (".env", ".compose")] == [0o600, 0o700]
    for path in Path(".compose/servers").iterdir():
        assert not any(password in path.read_text() for password in passwords)
    prepare()
    assert env_file.read_text(checkout.folder) == first


def test_the_operators_lines_and_settings_are_kept(checkout):
    mine = (
        "# mine\nexport GRAFANA_PORT = 3333 # here\nCOMPOSE_FILE='compose.yaml:mine.yaml'\nHF_TOKEN=\"a b\"\n"
    )
    Path(".env").write_bytes(mine.replace("\n", "\r\n").encode("utf-8-sig"))
    assert prepare().port("GRAFANA_PORT") == 3333
    assert Path(".env").read_text().startswith(mine)
    digest = checkout.values["SHARDFLEET_CONFIG_DIGEST"]
    Path("broker_setup/redis.conf").write_text("appendfsync always")
    prepare(gpus="nvidia")
    assert checkout.values["COMPOSE_FILE"] == "compose.yaml:compose.nvidia.yaml:mine.yaml"
    assert checkout.values["SHARDFLEET_CONFIG_DIGEST"] != digest
    assert re.findall(r"appendfsync .*", Path(".compose/servers/redis.conf").read_text()) == [
        "appendfsync always"
    ]


def test_an_update_keeps_blank_lines_and_values_of_several_lines():
    mine = 'A=1\n\n\nB=2\nKEY="first\nB=inside\nlast"\nC=${A}\nnot a variable'
    text = env_file.updated(mine, {"B": "a $b #c", "D": "4"})
    assert text == mine.replace("B=2", "B='a $b #c'") + "\nD=4\n"
    values = env_file.parse(text)
    assert values == {"A": "1", "B": "a $b #c", "KEY": "first\nB=inside\nlast", "C": "${A}", "D": "4"}


@pytest.mark.parametrize(
    ("line", "choices", "message"),
    [
        ("REDIS_PASSWORD=hunter2@/long-enough", {}, "REDIS_PASSWORD in .env must be"),
        ("REDIS_PORT=99999", {}, "REDIS_PORT in .env is not a port"),
        ("TOKEN='hunter2\nREDIS_PORT=1\nB='x y'", {}, "TOKEN in .env has a quote that is not closed"),
        ("", {"gpus": "intel"}, "nvidia, amd or none"),
        ("", {"public": "https://x"}, "--public needs"),
        ("", {"run": "missing.toml"}, "missing.toml"),
        ("", {"data": "/"}, "cannot be the root"),
        ("", {"data": "elsewhere"}, "(?s)The output .* is outside .*--data"),
        ("", {"socket": True}, "no Docker socket"),
    ],
)
def test_bad_choices_are_explained_and_write_nothing(checkout, line, choices, message):
    Path(".env").write_text(line)
    with pytest.raises(UsageError, match=message) as raised:
        prepare(**choices)
    assert "hunter2" not in str(raised.value)
    assert Path(".env").read_text() == line


def test_a_link_out_of_the_mounts_and_a_name_that_env_cannot_hold_are_refused(checkout, tmp_path):
    file = write_run(Path("data/run.toml"))
    Path("data/out").symlink_to(tmp_path)
    with pytest.raises(UsageError, match="is outside"):
        prepare(run=file)
    with pytest.raises(UsageError, match="has a quote"):
        prepare(run=write_run(Path("data/it's.toml"), output="other"))


def test_env_says_what_to_do_first(checkout, tmp_path):
    with pytest.raises(UsageError, match="init compose"):
        Stack.find(tmp_path)
    with pytest.raises(UsageError, match="make up"):
        Stack.find(checkout.folder / "producers").owner_urls()
    with pytest.raises(UsageError, match="--public HOST"):
        prepare().consumer_urls()


def test_going_public_keeps_its_authority_and_can_be_undone(checkout):
    first = prepare(public="localhost").consumer_urls()
    digest = checkout.values["SHARDFLEET_CONFIG_DIGEST"]
    assert prepare().consumer_urls() == first and checkout.values["SHARDFLEET_CONFIG_DIGEST"] == digest
    assert checkout.exports("--public") == variables_for(first)
    assert prepare(public="queue.example.com").consumer_urls().ca_pem == first.ca_pem
    assert checkout.values["SHARDFLEET_CONFIG_DIGEST"] != digest
    assert not Path(".compose/servers/ca.key").exists()
    exposed = {
        p["target"]
        for s in checkout.model().values()
        for p in s.get("ports", ())
        if p["host_ip"] != "127.0.0.1"
    }
    assert exposed == {5671, 6380}
    assert prepare(public="none").values["COMPOSE_FILE"] == "compose.yaml"
    assert prepare().public_host is None


def test_the_stack_is_private_pinned_and_checked(checkout):
    with pytest.raises(AssertionError, match="make up"):  # there is no default password to fall back on
        checkout.model()
    prepare(run=write_run(Path("data/run.toml"), grace=100))
    services = checkout.model()
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    assert all(service["init"] for service in services.values())
    assert all("healthcheck" in service for service in services.values() if "ports" in service)
    assert all(re.search(r":v?\d+\.\d+\.\d+", image) for image in public_images().values())
    assert f"BASE_IMAGE={public_images()['BASE_IMAGE']}\n" in (ROOT / "consumers/Dockerfile").read_text()
    assert services["consumer"]["stop_grace_period"] == "3m35s"
    assert checkout.values["REDIS_PASSWORD"] not in repr(services["consumer"])
    assert "docker.sock" not in repr(services)
    for service in services.values():
        assert all(
            Path(v["source"].replace("$$", "$")).exists() for v in service["volumes"] if v["type"] == "bind"
        )


def test_the_overrides_merge(checkout):
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind("engine.sock")
        checkout.set(DOCKER_SOCKET=checkout.folder / "engine.sock", AMD_GPU_GROUP=109)
        prepare(gpus="nvidia")
        services = checkout.model()
        assert services["consumer"]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
        assert [name for name, service in services.items() if "docker.sock" in repr(service)] == ["monitor"]
        prepare(gpus="amd", socket=False, data=".")
    services = checkout.model()
    assert [device["source"] for device in services["consumer"]["devices"]] == ["/dev/kfd", "/dev/dri"]
    assert "nvidia" not in repr(services["consumer"]) and "docker.sock" not in repr(services)
    assert len({volume["target"] for volume in services["consumer"]["volumes"]}) == 2


@pytest.mark.parametrize(
    "names", [(), ("SLACK_WEBHOOK_URL",), ("ALERT_WEBHOOK_URL",), ("ALERT_WEBHOOK_URL", "SLACK_WEBHOOK_URL")]
)
def test_grafana_gets_contact_points_only_for_urls_that_are_set(checkout, names):
    prepare()
    grafana = checkout.model(**dict.fromkeys(names, "https://hooks.example.com/x"))["grafana"]
    [file] = [Path(volume["source"]).name for volume in grafana["volumes"] if "notify" in volume["target"]]
    assert sorted(re.findall(r"\$(\w+)", Path("monitoring/grafana/contacts", file).read_text())) == list(
        names
    )
    assert all(grafana["environment"][name] for name in names)


def test_declare_checks_servers_and_the_account(checkout, servers):
    declare = (sys.executable, "broker_setup/declare.py")
    with pytest.raises(AssertionError, match="No servers are named"):
        checkout.run(*declare)
    with pytest.raises(AssertionError, match=r"(?s)RabbitMQ 4.*Redis .*This account may administer Redis"):
        checkout.run(*declare, "--restricted", env=variables_for(servers))
