"""The environment variables, and the configuration files that operators copy."""

import traceback
from pathlib import Path

import pytest

from shardfleet.servers.certificates import issue_certificates
from shardfleet.servers.config import RABBIT_SETTINGS, REDIS_SETTINGS
from shardfleet.servers.settings import load_settings
from shardfleet.spec.errors import UsageError

AMQP, REDIS = "amqp://me:hunter2@127.0.0.1/%2F", "redis://:hunter2@127.0.0.1/0"


@pytest.fixture
def settings_from(monkeypatch):
    def load(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SHARDFLEET_{name}", value)
        return load_settings()

    return load


def test_empty_variables_count_as_unset(settings_from):
    settings = settings_from(AMQP_URL="", REDIS_URL=" ", HOME="", SCRATCH="", CA="", CONNECT_TIMEOUT="")
    assert (settings.urls, settings.scratch, settings.ca, settings.connect_timeout) == (None, None, None, 30)
    assert settings.home.name == "shardfleet"


def test_values_are_tidied_and_kept_out_of_the_repr(settings_from):
    settings = settings_from(AMQP_URL=f"{AMQP}, {AMQP}\r", REDIS_URL=REDIS, HOME="~/x", CONNECT_TIMEOUT="2m")
    assert settings.urls.amqp == f"{AMQP},{AMQP}"
    assert (settings.home, settings.urls.connect_timeout) == (Path.home() / "x", 120)
    assert "hunter2" not in repr(settings)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"REDIS_URL": ""}, "SHARDFLEET_AMQP_URL is set and SHARDFLEET_REDIS_URL is not"),
        ({"AMQP_URL": ""}, "SHARDFLEET_REDIS_URL is set and SHARDFLEET_AMQP_URL is not"),
        ({"AMQP_URL": "redis://elsewhere"}, "SHARDFLEET_AMQP_URL .* must start with amqp://"),
        ({"REDIS_URL": "hunter2@127.0.0.1"}, "SHARDFLEET_REDIS_URL .* must start with redis://"),
        ({"AMQP_URL": "amqp://me:hunter2/x@127.0.0.1"}, "Percent-encode"),
        ({"AMQP_URL": "amqp://me:hunter2,x@127.0.0.1"}, "Percent-encode"),
        ({"REDIS_URL": "redis://:hunter2@127.0.0.1:99999"}, "host and port"),
        ({"CA": "hunter2"}, "SHARDFLEET_CA .* neither PEM text nor a file"),
        ({"CA": "-----BEGIN PRIVATE KEY-----\nhunter2"}, "no whole certificate"),
        ({"CONNECT_TIMEOUT": "soon"}, "SHARDFLEET_CONNECT_TIMEOUT .* not a duration"),
        ({"CONNECT_TIMEOUT": "0"}, "above zero"),
    ],
)
def test_a_bad_value_is_named_without_its_secret(settings_from, variables, message):
    with pytest.raises(UsageError, match=message) as caught:
        settings_from(**{"AMQP_URL": AMQP, "REDIS_URL": REDIS} | variables)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_the_ca_is_text_or_a_file(settings_from, tmp_path):
    pem = issue_certificates(tmp_path, ["localhost"])
    (tmp_path / "saved.pem").write_text(pem, encoding="utf-16")
    for value in (pem, pem.replace("\n", "\\n"), str(tmp_path / "ca.pem"), str(tmp_path / "saved.pem")):
        assert settings_from(CA=value).ca == pem


@pytest.mark.parametrize(
    ("name", "text"), [("rabbitmq.conf", RABBIT_SETTINGS), ("redis.conf", REDIS_SETTINGS)]
)
def test_the_operators_files_hold_the_settings_that_the_local_servers_run_on(name, text):
    lines = (Path(__file__).parents[2] / "broker_setup" / name).read_text().splitlines()
    assert [line for line in lines if line and not line.startswith("#")] == text.splitlines()
