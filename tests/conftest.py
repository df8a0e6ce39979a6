"""Fixtures for real servers, and an environment that keeps the tests away from the user's own."""

import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import hypothesis
import pytest

from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.local.servers import LocalServers
from tests.support.servers import Minio, RabbitNode, RedisServer, Sftp
from tests.support.web import WebServer

pytest_plugins = ["tests.support.project", "tests.support.skips"]

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
hypothesis.settings.load_profile("quick")

_SESSION_FOLDER = "PYTEST_SESSION_FOLDER"


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist workers inherit all this from their controller
        _begin_session(config)
    # A shell's background job ignores SIGINT, and the commands that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ("AMQP_URL", "REDIS_URL", "CA", "SCRATCH", "CONNECT_TIMEOUT", "PORTS"):
        os.environ.pop(f"SHARDFLEET_{name}", None)
    os.environ["SHARDFLEET_HOME"] = f"{os.environ[_SESSION_FOLDER]}/home-{os.getpid()}"
    os.environ["SHARDFLEET_SECRET"] = "the tests' own secret"
    os.environ["SHARDFLEET_ADDRESS"] = "127.0.0.1"  # so that shared servers stay on loopback
    os.environ.pop("SLURM_JOB_ID", None)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of processes would each compile the same files


@pytest.hookimpl(tryfirst=True)  # before tests are chosen by their marks
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if "project_on" in getattr(item, "fixturenames", ()):
            item.add_marker("commands")
        if item.get_closest_marker("slow") and _is_a_twin_for_s3(item):
            item.add_marker("exhaustive")


def _is_a_twin_for_s3(item: pytest.Item) -> bool:
    """Whether the `place` fixture runs the same test on disk too."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    has_own_cases = any("place" in mark.args[0] for mark in item.iter_markers("parametrize"))
    return given.get("place") == "s3" and not has_own_cases


def _begin_session(config: pytest.Config) -> None:
    """The controller counts as a user of the shared servers, so that they outlive any one worker."""
    session = ExitStack()
    config.add_cleanup(session.close)
    os.environ[_SESSION_FOLDER] = tempfile.mkdtemp(prefix="shardfleet-tests-")
    session.callback(shutil.rmtree, os.environ[_SESSION_FOLDER], ignore_errors=True)
    local = _shared_servers()
    local.folder.path.mkdir(parents=True)
    session.enter_context(local.folder.users_lock()).acquire(shared=True)
    session.callback(local.stop, force=True)


def _shared_servers() -> LocalServers:
    return LocalServers(Path(os.environ[_SESSION_FOLDER], "shared"))


@pytest.fixture(scope="session")
def servers() -> Iterator[ServerUrls]:
    """One RabbitMQ and one Redis for all workers. Tests must not break or flush them."""
    local = _shared_servers()
    with local.use(print) as state:
        local.wait_for_redis(state)
        local.wait_for_rabbit(state)
        yield state.owner_urls()


@pytest.fixture(scope="session")
def minio(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Minio]:
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio: Minio, monkeypatch: pytest.MonkeyPatch) -> str:
    """A fresh "s3://name", with the AWS_* variables set to reach it."""
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    return minio.new_bucket()


@pytest.fixture(scope="session")
def sftp(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Sftp]:
    with Sftp(tmp_path_factory.mktemp("sftp")) as server:
        yield server


@pytest.fixture
def site() -> Iterator[WebServer]:
    with WebServer() as server:
        yield server


@pytest.fixture(scope="session")
def _spare_rabbit(tmp_path_factory: pytest.TempPathFactory) -> Iterator[RabbitNode]:
    with RabbitNode(tmp_path_factory.mktemp("rabbit")) as node:
        yield node


@pytest.fixture
def own_rabbit(_spare_rabbit: RabbitNode) -> RabbitNode:
    """A running RabbitMQ to break. One node serves a worker's tests in turn, so old queues may be on it."""
    _spare_rabbit.reset()
    return _spare_rabbit


@pytest.fixture
def own_redis(tmp_path_factory: pytest.TempPathFactory) -> Iterator[RedisServer]:
    """A running, empty Redis to break."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def quiet_urls(servers, own_redis):
    """The shared RabbitMQ, with a Redis that holds no other test's runs."""
    return replace(servers, redis=own_redis.url)
