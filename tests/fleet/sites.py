"""Places where a test may start machines."""

import io
import os
import sys
import tarfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from typing_extensions import Self

import shardfleet
from tests.support.fake_vendor import FakeVendor

_SYSTEM_FOLDERS = ("/usr", "/bin", "/lib", "/lib64")


class Site(NamedTuple):
    name: str
    fleet_keys: dict[str, Any]
    vendor: FakeVendor | None = None


class Engine:
    """A Docker engine and an almost empty image, whose containers borrow this machine's Python."""

    def __enter__(self) -> Self:
        docker = pytest.importorskip("docker")
        if sys.platform != "linux":
            pytest.skip("The stand-in image borrows a Linux host's Python")
        try:
            self.api = docker.from_env().api
        except docker.errors.DockerException as error:
            pytest.skip(f"No Docker engine answers: {error}")
        self.image = f"shardfleet-fleet-test:{uuid.uuid4().hex[:12]}"
        repository, tag = self.image.split(":")
        self.api.import_image_from_data(_root_file_system(), repository, tag, changes=[f"LABEL test={tag}"])
        borrowed = [
            folder for folder in _SYSTEM_FOLDERS if os.path.isdir(folder) and not os.path.islink(folder)
        ]
        borrowed += [sys.base_prefix, sys.prefix, str(Path(shardfleet.__file__).parents[1])]
        self.volumes = [f"{folder}:{folder}:ro" for folder in dict.fromkeys(borrowed)]
        return self

    def __exit__(self, *_: object) -> None:
        for container in self.api.containers(all=True, filters={"ancestor": self.image}):
            with suppress(OSError):  # it may be removing itself
                self.api.remove_container(container["Id"], force=True)
        self.api.remove_image(self.image, force=True)

    @property
    def fleet_keys(self) -> dict[str, Any]:
        return {"provider": "docker", "image": self.image, "python": sys.executable, "volumes": self.volumes}

    def start_sleeper(self, labels: dict[str, str], hostname: str | None = None) -> str:
        config = self.api.create_host_config(binds=self.volumes, network_mode="none", init=True)
        made = self.api.create_container(
            self.image, ["/usr/bin/sleep", "600"], hostname=hostname, labels=labels, host_config=config
        )
        self.api.start(made["Id"])
        return made["Id"]

    def state(self, container: str) -> dict[str, Any]:
        return self.api.inspect_container(container)["State"]


def _root_file_system() -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        scratch = tarfile.TarInfo("tmp")
        scratch.type, scratch.mode = tarfile.DIRTYPE, 0o1777
        archive.addfile(scratch)
        for folder in filter(os.path.islink, _SYSTEM_FOLDERS):
            archive.add(folder, folder.lstrip("/"))
    return buffer.getvalue()
