"""A user's project folder, and real `shardfleet` commands run in it."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from shardfleet import Run
from shardfleet.api.checked_plans import checked_plans
from shardfleet.api.publish import publish_plan
from shardfleet.host.processes import is_alive
from shardfleet.output.records import records_of
from shardfleet.planning.choices import Choices
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.services import variables_for
from shardfleet.spec.compat import module_command
from shardfleet.views.status import status_of
from tests.support.waiting import PATIENCE, wait_for

MARK = "SHARDFLEET_TEST_PROJECT"

# Goes before every handler that `Project.handler` writes.
PRELUDE = """\
import json, os, signal, sys, time
from pathlib import Path

HERE = Path(__file__).parent

def note(kind, **details):
    row = dict(kind=kind, pid=os.getpid(), consumer=os.getppid(), at=time.time(), **details)
    with open(HERE / "notes.jsonl", "a") as notes:
        notes.write(json.dumps(row) + "\\n")

def gate(name="go", shard=None):
    while not (HERE / f"gate-{name}").exists():
        if shard is not None:
            shard.progress(0)
        time.sleep(0.02)

def finish(shard):
    shard.output.write_text(f"made {shard.id}")
    shard.count(rows=1)

"""


def toml_value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml_value(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


class Command(subprocess.Popen):
    def __init__(self, words, log, **options):
        self.log = log
        with open(log, "wb") as file:
            super().__init__(
                words, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True, **options
            )

    @property
    def text(self):
        return self.log.read_text(errors="replace")

    def finish(self, expect=0, timeout=PATIENCE):
        assert self.wait(timeout) == expect, self.text
        return self.text


class Project:
    def __init__(self, folder: Path, urls: ServerUrls | None):
        self.folder = folder
        self.out = folder / "out"
        self.file = folder / "run.toml"
        self.urls = urls
        self.env = {}
        self.keys = {}
        self._commands = []
        folder.mkdir(parents=True, exist_ok=True)

    # Setting up

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def inputs(self, count):
        """in/s000.txt and so on, all of one size, so that they are queued in order."""
        return [self.write(f"in/s{n:03}.txt", f"text {n:06}\n").name for n in range(count)]

    def handler(self, body="pass"):
        """A handler that notes its start, runs `body`, and writes an output unless `body` returned."""
        lines = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
        start = 'note("start", shard=shard.id, attempt=shard.attempt)'
        self.module(f"def f(shard):\n    {start}\n{lines}\n    finish(shard)\n")

    def module(self, source):
        self.write("h.py", PRELUDE + textwrap.dedent(source))

    def configure(self, **keys):
        """Write run.toml. A key set to None is left out."""
        defaults = {
            "handler": "h.py:f",
            "input": "in/*.txt",
            "output": "out",
            "retry_delay": 0,
            "backups": False,
        }
        self.keys = defaults | self.keys | keys
        lines = [f"{key} = {toml_value(value)}" for key, value in self.keys.items() if value is not None]
        self.file.write_text("\n".join(lines) + "\n")

    def setup(self, shards, body="pass", **keys):
        self.handler(body)
        self.configure(**keys)
        return self.inputs(shards)

    def open_gate(self, name="go"):
        (self.folder / f"gate-{name}").touch()

    # Commands

    def environment(self, extra=None):
        servers = variables_for(self.urls) if self.urls else {}
        return {**os.environ, MARK: str(self.folder), **servers, **self.env, **(extra or {})}

    def start(self, *words, env=None, prefix=(), cwd=None):
        """In the background. Its stdout and stderr are in `.text`."""
        return self.start_program([*prefix, *module_command("shardfleet"), *words], env, cwd)

    def script(self, source, *words):
        return self.start_program(
            [sys.executable, "-c", f"import sys; sys.path.remove('')\n{source}", *words]
        )

    def start_program(self, words, env=None, cwd=None):
        command = Command(
            list(map(str, words)),
            self.folder / f"command-{len(self._commands)}.log",
            cwd=cwd or self.folder,
            env=self.environment(env),
        )
        self._commands.append(command)
        return command

    def cli(self, *words, expect=0, env=None, timeout=PATIENCE):
        result = subprocess.run(
            [*module_command("shardfleet"), *map(str, words)],
            cwd=self.folder,
            env=self.environment(env),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert result.returncode == expect, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
        return result

    def on_a_terminal(self, words, typed):
        """Run a program with a real terminal, on which `typed` waits. Returns its exit status and what it showed."""
        ours, theirs = pty.openpty()
        os.write(ours, typed.encode())
        process = subprocess.Popen(
            words, cwd=self.folder, env=self.environment(), stdin=theirs, stdout=theirs, stderr=theirs
        )
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # which is how a terminal ends
            while data := os.read(ours, 65536):
                shown += data
        os.close(ours)
        return process.wait(PATIENCE), shown.decode().replace("\r\n", "\n")

    def follow(self, text, expect=0):
        """Paste the command with which a message ends."""
        program, *words = shlex.split(text.strip().splitlines()[-1])
        assert program == "shardfleet", text
        return self.cli(*words, expect=expect)

    def consume(self, *words, **options):
        return self.start("consume", "run.toml", *words, **options)

    def publish(self, **choices):
        """In this process, which spares an interpreter's start."""
        with checked_plans(self.run, Choices(**choices), import_handler=False) as plans:
            return publish_plan(plans.first, self.urls)

    # Looking

    @property
    def run(self):
        return Run.load(self.file)

    @property
    def records(self):
        return records_of(self.run)

    @property
    def run_id(self):
        return self.records.require_run().run_id

    def status(self):
        with Ledger(self.urls) as ledger:
            return status_of(self.records, RunLedger(ledger, self.run_id))

    def stored_counts(self):
        return status_of(self.records, None).counts

    def wait_status(self, condition, what):
        def met():
            status = self.status() if self.records.run() else None
            return status if status and condition(status) else None

        return wait_for(met, what)

    def notes(self, kind):
        path = self.folder / "notes.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [row for row in map(json.loads, lines) if row["kind"] == kind]

    def log_of(self, shard):
        with Ledger(self.urls) as ledger:
            return RunLedger(ledger, self.run_id).log("shard", shard)

    def starts(self):
        return Counter(row["shard"] for row in self.notes("start"))

    def wait_starts(self, count):
        return wait_for(
            lambda: rows if len(rows := self.notes("start")) >= count else None, f"{count} starts"
        )

    def outputs(self):
        return sorted(self.records.outputs())

    def contents(self):
        return {name: self.records.store.read(name).decode() for name in self.outputs()}

    def receipts(self):
        lines = self.records.store.read("_shardfleet/receipts.jsonl").splitlines()
        return {row["id"]: row for row in map(json.loads, lines)}

    def assert_complete(self, shards):
        """Every output of the standard handler is there, whole, and counted once."""
        store = self.records.store
        assert store.stat("_SUCCESS")
        receipts = self.receipts()
        assert sorted(receipts) == sorted(shards)
        assert self.outputs() == sorted(row["output"] for row in receipts.values())
        for shard, row in receipts.items():
            assert store.read(row["output"]) == f"made {shard}".encode()
        assert self.records.summary().counts == {"rows": len(shards)}

    def processes(self):
        """Everything that this project's commands started, and that still runs."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (
                    process.environ().get(MARK) == str(self.folder)
                    and process.status() != psutil.STATUS_ZOMBIE
                ):
                    found.append(process)
        return found

    def break_lock(self):
        """A killed holder's, rather than wait for it to lapse."""
        with Ledger(self.urls) as server:
            server.command("DEL", RunLedger(server, self.run_id).key("lock:reconcile"))

    def kill_everything(self):
        for number in (
            signal.SIGSTOP,
            signal.SIGKILL,
        ):  # stopped first, so that none can tidy up after another
            for process in (killed := self.processes()):
                with suppress(psutil.Error):
                    process.send_signal(number)
        for command in self._commands:
            command.kill()
            command.wait()
        wait_for(lambda: not any(map(is_alive, killed)), "the killed processes to go")


@pytest.fixture
def project_on(tmp_path):
    """Makes a project that uses the given ServerUrls, or the local servers when given None."""
    projects = []

    def make(urls):
        projects.append(Project(tmp_path / f"project{len(projects) or ''}", urls))
        return projects[-1]

    yield make
    for project in projects:
        project.kill_everything()
        for command in project._commands:
            print(f"--- {command.args[3:]}\n{command.text[-4000:]}")


@pytest.fixture
def project(request, project_on, servers):
    """Tests of what a plain run does have its queue, in Redis. The others have RabbitMQ."""
    is_plain = request.path.parent.name in (
        "inputs",
        "llm",
        "output",
        "planning",
        "quota",
        "rows",
        "usercode",
    )
    return project_on(servers.with_the_queue_in_redis() if is_plain else servers)


@pytest.fixture(params=["disk", "s3"])
def place(request, project):
    """Where a test keeps its data: the project's folder, or a bucket."""
    return str(project.folder) if request.param == "disk" else request.getfixturevalue("bucket")
