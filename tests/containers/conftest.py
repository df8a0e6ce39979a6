"""Tests that ask for `engine` run only under `make test-containers`."""

import os
import shutil

import pytest

from tests.containers.images import server_and_base_images


@pytest.fixture(scope="session")
def engine():
    if not os.environ.get("TEST_CONTAINERS"):
        pytest.skip("Tests on a Docker engine are run by `make test-containers`")
    if not shutil.which("docker"):
        pytest.skip("There is no `docker` command")
    import docker
    from testcontainers.core.config import testcontainers_config

    testcontainers_config.ryuk_disabled = True  # its image would have to be pulled
    try:
        client = docker.from_env()
        client.ping()
    except (docker.errors.DockerException, OSError) as error:
        pytest.skip(f"No Docker engine answers: {error}")
    yield client
    client.close()


@pytest.fixture(scope="session")
def images(engine):
    return server_and_base_images()
