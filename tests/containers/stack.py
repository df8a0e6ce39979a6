"""A copy of the checkout, with its Compose stack."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shardfleet.servers.compose import env_file
from shardfleet.servers.local.installer import ensure_installed
from shardfleet.spec.errors import UnreachableError
from tests.containers.images import ROOT, run

_CHECKOUT = (
    "compose*.yaml", ".dockerignore", "LICENSE", "Makefile", "README.md", "constraints.txt", "pyproject.toml",
    "broker_setup", "consumers", "demo", "monitoring", "producers",
)  # fmt: skip


def compose_program():
    """A release that Debian 12's engine accepts, and that can build without Buildx."""
    try:
        return ensure_installed("compose", ["docker-compose >=2.40,<3"], print) / "bin/docker-compose"
    except UnreachableError as error:
        pytest.skip(error.cause)


class Checkout:
    def __init__(self, folder: Path, *, with_source: bool = False, patterns=_CHECKOUT):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o755)  # the containers' user may not be the tests'
        for pattern in (*patterns, *(["src"] if with_source else [])):
            for path in ROOT.glob(pattern):
                if path.is_dir():
                    shutil.copytree(path, folder / path.name, ignore=shutil.ignore_patterns("__pycache__"))
                else:
                    shutil.copy(path, folder)
        # Nothing of the user's reaches the stack: no cloud keys, and no webhook.
        kept = (
            "PATH",
            "PYTHONPATH",
            "HOME",
            "DOCKER_HOST",
            "DOCKER_CONFIG",
            "SHARDFLEET_HOME",
            "AWS_EC2_METADATA_DISABLED",
        )
        self.env = {name: os.environ[name] for name in kept if name in os.environ}
        self.env |= {"DOCKER_BUILDKIT": "0"}

    @property
    def values(self):
        return env_file.parse(env_file.read_text(self.folder))

    def set(self, **values):
        text = env_file.updated(env_file.read_text(self.folder), {k: str(v) for k, v in values.items()})
        (self.folder / ".env").write_text(text)

    def run(self, *words, env=None):
        return run(*words, cwd=self.folder, env=self.env | (env or {}), stdin=subprocess.DEVNULL)

    def make(self, target, **variables):
        """With this environment's programs in place of a .venv of its own."""
        variables |= {"BIN": Path(sys.executable).parent, "COMPOSE": compose_program()}
        settings = [f"{name}={value}" for name, value in variables.items()]
        return self.run("make", "--assume-old=.venv/.embed", target, *settings)

    def compose(self, *words, env=None):
        return self.run(compose_program(), *words, env=env)

    def model(self, **env):
        """The stack as Compose understands it. This needs no engine."""
        return json.loads(self.compose("--profile=publish", "config", "--format=json", env=env))["services"]

    def exports(self, *flags):
        printed = self.run(sys.executable, "-m", "shardfleet", "services", "env", "--compose", *flags)
        return dict(word.split("=", 1) for word in shlex.split(printed) if word != "export")
