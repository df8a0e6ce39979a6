import os
import socket
from collections.abc import Iterator

import pytest

from shardfleet.fleet.providers.registry import open_provider
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.services import services_down, services_up
from tests.fleet.project import Project
from tests.fleet.sites import Engine, Site
from tests.support.fake_runpod import FakeRunPod
from tests.support.fake_vast import FakeVast
from tests.support.fake_vendor import FakeVendor

_URL_VARIABLES = ("SHARDFLEET_VAST_URL", "SHARDFLEET_RUNPOD_URL", "SHARDFLEET_RUNPOD_JOBS_URL")
_KEY_VARIABLES = ("VAST_API_KEY", "RUNPOD_API_KEY", "CONTAINER_API_KEY", "CONTAINER_ID", "RUNPOD_POD_ID")


@pytest.fixture
def closed_port() -> Iterator[int]:
    """A loopback port of ours that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()[1]


@pytest.fixture(autouse=True)
def no_real_vendor(closed_port, monkeypatch) -> None:
    """No test has a real key or a vendor's real address, whatever the shell holds."""
    for name in _URL_VARIABLES:
        monkeypatch.setenv(name, f"http://127.0.0.1:{closed_port}")
    for name in (*_KEY_VARIABLES, *[name for name in os.environ if name.startswith("AWS_")]):
        if name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SHARDFLEET_API_PACE", "0.01")


def _serve(kind, folder, monkeypatch) -> Iterator[FakeVendor]:
    with kind(folder / kind.name) as stand_in:
        for name, value in stand_in.env.items():
            monkeypatch.setenv(name, value)
        yield stand_in


@pytest.fixture
def vast(no_real_vendor, tmp_path, monkeypatch) -> Iterator[FakeVast]:
    yield from _serve(FakeVast, tmp_path, monkeypatch)


@pytest.fixture
def runpod(no_real_vendor, tmp_path, monkeypatch) -> Iterator[FakeRunPod]:
    yield from _serve(FakeRunPod, tmp_path, monkeypatch)


@pytest.fixture(params=["vast", "runpod"])
def vendor(request) -> FakeVendor:
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def engine() -> Iterator[Engine]:
    with Engine() as found:
        yield found


@pytest.fixture(params=["local", "docker", "vast", "runpod"])
def site(request, no_real_vendor) -> Site:
    name = request.param
    if name == "docker":
        return Site(name, request.getfixturevalue("engine").fleet_keys)
    if name == "local":
        return Site(name, {"provider": name})
    return Site(name, {"provider": name, "image": "example/encoder:3"}, request.getfixturevalue(name))


@pytest.fixture
def project(tmp_path, monkeypatch) -> Iterator[Project]:
    monkeypatch.setenv("SHARDFLEET_HOME", str(tmp_path / "home"))
    project = Project(tmp_path)
    yield project
    project.close()
    local = open_provider("local")
    for machine in local.list():
        local.destroy(machine.id)


@pytest.fixture(scope="session")
def _tls_home(tmp_path_factory) -> Iterator[str]:
    home = str(tmp_path_factory.mktemp("tls-home"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDFLEET_HOME", home)
        services_up(print, public_host="127.0.0.1")
    yield home
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDFLEET_HOME", home)
        services_down(force=True)


@pytest.fixture
def tls_servers(_tls_home, project, monkeypatch) -> ServerUrls:
    """What `services up --public 127.0.0.1` starts. Gives the owner's URLs; tests may flush this Redis."""
    monkeypatch.setenv("SHARDFLEET_HOME", _tls_home)
    return services_up(print, public_host="127.0.0.1")
