import socket
from collections.abc import Iterator

import pytest

from tests.fleet.sites import Engine, Site
from tests.support.fake_runpod import FakeRunPod
from tests.support.fake_vast import FakeVast
from tests.support.fake_vendor import FakeVendor

_URL_VARIABLES = ("SHARDFLEET_VAST_URL", "SHARDFLEET_RUNPOD_URL", "SHARDFLEET_RUNPOD_JOBS_URL")
_KEY_VARIABLES = ("VAST_API_KEY", "RUNPOD_API_KEY", "CONTAINER_API_KEY", "CONTAINER_ID", "RUNPOD_POD_ID")


@pytest.fixture(autouse=True)
def no_real_vendor(monkeypatch) -> Iterator[None]:
    """Every vendor's address is a port of ours that refuses connections, until a stand-in takes its place."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in _URL_VARIABLES:
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in _KEY_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("SHARDFLEET_API_PACE", "0.01")
        yield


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
