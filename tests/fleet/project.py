"""A run file, its handler and the real command line, as a user would have them."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from typer.testing import CliRunner

from shardfleet.cli.app import app_for
from shardfleet.fleet.state import FleetState
from shardfleet.fleet.state_file import StateFile
from shardfleet.spec.errors import ShardfleetError
from shardfleet.storage import open_store
from tests.support.waiting import PATIENCE, wait_for

HANDLER = """
import json, os, time
from pathlib import Path

import psutil
from rate import TOKENS_PER_SECOND


def encode(shard, marks, machines):
    # Each machine does one shard, then holds its next until the fleet has this many machines.
    mark = Path(marks, os.environ["SHARDFLEET_INSTANCE"])
    while mark.exists() and len(os.listdir(marks)) < machines:
        time.sleep(0.05)
    arguments = [" ".join(process.cmdline()) for process in psutil.Process().parents()[:3]]
    mark.write_text(json.dumps({"env": dict(os.environ), "arguments": arguments}))
    shard.output.write_text(shard.id)
    shard.count(tokens=TOKENS_PER_SECOND * 10, audio_seconds=10)
"""
VAST = {"provider": "vast", "image": "example/encoder:3"}
RUNPOD = VAST | {"provider": "runpod"}
NEVER = 99  # machines to wait for, so that the run cannot end
STORE_VARIABLES = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"]


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def cli(*arguments: str, typed: str = "") -> tuple[int, str]:
    """A command's exit status and words, from this process, for commands that need not be killed."""
    result = CliRunner().invoke(app_for(), arguments, input=typed)
    if isinstance(result.exception, ShardfleetError):
        return result.exception.exit_status, f"{result.output}{result.exception}"
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return result.exit_code, result.output


class Command:
    def __init__(self, log: Path, arguments: tuple[str, ...], typed: str = "") -> None:
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "shardfleet", *arguments],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                text=True,
            )
        self.process.stdin.write(typed)
        self.process.stdin.close()

    @property
    def text(self) -> str:
        return self._log.read_text()

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def ends_with(self, status: int) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(PATIENCE)
        assert self.process.returncode == status, self.text
        return self.text

    def until(self, condition, what: str) -> None:
        wait_for(lambda: condition() or not self.running, what)
        assert self.running, self.text


class Project:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.code = folder / "code"
        self.marks = folder / "marks"
        self.file = str(self.code / "run.toml")
        self.output = str(folder / "out")
        self.commands: list[Command] = []
        self.code.mkdir()
        self.marks.mkdir()
        (self.code / "handler.py").write_text(HANDLER)
        self.set_rate("TOKENS_PER_SECOND = 50")

    def set_rate(self, source: str) -> None:
        (self.code / "rate.py").write_text(source)

    def describe(self, fleet: dict[str, Any], machines: int = 1, **keys: Any) -> None:
        """A key given as None is left out."""
        self.output = keys.setdefault("output", self.output)
        forwarded = STORE_VARIABLES if self.output.startswith("s3://") else []
        fleet = {"ramp": [1, 2, 4], "max_spend": 100, "env": forwarded} | fleet
        keys = {
            "handler": "handler.py:encode",
            "num_shards": 16,
            "shard_timeout": "5m",
            "stale_after": 3,
            "grace": 0,
            "tuning": {"marks": str(self.marks), "machines": machines},
            "checks": {"tokens / audio_seconds": [45, 55]},
            "fleet": {key: value for key, value in fleet.items() if value is not None},
        } | keys
        lines = (f"{key} = {_toml(value)}\n" for key, value in keys.items() if value is not None)
        Path(self.file).write_text("".join(lines))

    def start(self, *arguments: str, typed: str = "") -> Command:
        self.commands.append(Command(self.folder / f"command-{len(self.commands)}.log", arguments, typed))
        return self.commands[-1]

    def up(self) -> Command:
        return self.start("fleet", "up", self.file, "--yes")

    @property
    def workers(self) -> int:
        """Machines that have handled a shard."""
        return len(os.listdir(self.marks))

    @property
    def state(self) -> FleetState | None:
        return StateFile(open_store(self.output)).read()

    def close(self) -> None:
        for command in self.commands:
            command.process.kill()
            command.process.wait()
