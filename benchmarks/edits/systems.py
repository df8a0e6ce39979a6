"""How each system is set up and run, and what came of a run."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.bench import ROOT
from benchmarks.edits.calls import LOG, OUTAGE
from benchmarks.edits.changes import Step, make_input, read_input, replace_once
from benchmarks.row_runs import configure_rows, parts_of
from benchmarks.sandbox import Sandbox
from tests.support.project import Command, Project

# `make bench` installs the peers there.
_PEERS_PYTHON = os.environ.get("EDITS_PYTHON", str(ROOT / ".venv-edits/bin/python"))
_PROGRAMS = Path(__file__).parent / "programs"
_COLUMNS = ["id", "text", "note", "answer"]
_WOULD_ASK = 2
# Beside those that every sandbox has.
_OFFLINE = {
    "COCOINDEX_DISABLE_USAGE_TRACKING": "1",
    "DATACHAIN_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ITERATIVE_DO_NOT_TRACK": "1",
}


@dataclass(frozen=True)
class Forecast:
    """What shardfleet said before it ran."""

    rows: int | None
    calls: int  # that `plan` itself made
    asked: bool
    changed_before_asking: bool


@dataclass(frozen=True)
class Outcome:
    calls: int
    correct: bool
    forecast: Forecast | None = None


@dataclass(frozen=True)
class System:
    name: str
    package: str
    arguments: tuple[str, ...] = ()

    def set_up(self, project: Project) -> None:
        make_input(project.folder)
        shutil.copyfile(_PROGRAMS / f"with_{self.package}.py", project.folder / "job.py")
        shutil.copyfile(_PROGRAMS / "wording.py", project.folder / "wording.py")

    def run(self, project: Project, step: Step) -> Outcome:
        command, calls = _execute(project, step, _PEERS_PYTHON, "job.py", *self.arguments, *_head(step))
        if not step.outage:  # which ends a script that has no way to skip a row
            command.finish()
        return Outcome(calls, _is_correct(project, step))


class DecoratedCocoIndex(System):
    """Its guide says to decorate every function that a memoised one calls."""

    def set_up(self, project: Project) -> None:
        super().set_up(project)
        replace_once(project.folder / "wording.py", "def ", "import cocoindex\n\n\n@cocoindex.fn\ndef ")


class Shardfleet(System):
    def set_up(self, project: Project) -> None:
        super().set_up(project)
        rows = {"columns": ["text"], "keep": ["id", "text", "note"], "max_failed_rows": "5%"}
        source = project.folder / "in"
        configure_rows(project, source, handler="job.py:handle", each="row", orphans="delete", rows=rows)

    def run(self, project: Project, step: Step) -> Outcome:
        rows, calls_of_plan = self._plan(project, step)
        before = _contents(project.out)
        command, calls = _execute(project, step, *self._words("run", step))
        asked = command.returncode == _WOULD_ASK
        changed_before_asking = False
        if asked:
            changed_before_asking = calls > 0 or _contents(project.out) != before
            command, more_calls = _execute(project, step, *self._words("run", step), "--redo-changed")
            calls += more_calls
        command.finish()
        forecast = Forecast(rows, calls_of_plan, asked, changed_before_asking)
        return Outcome(calls, _is_correct(project, step), forecast)

    def _plan(self, project: Project, step: Step) -> tuple[int | None, int]:
        """The rows that it expects to run, and the calls that it made to find out."""
        redirect = ["sh", "-c", 'exec "$@" > plan.json', "sh"]  # apart from stderr
        command, calls = _execute(project, step, *redirect, *self._words("plan", step), "--json")
        command.finish()
        plan = json.loads((project.folder / "plan.json").read_text())
        return plan["rows"]["to_run"], calls

    def _words(self, verb: str, step: Step) -> list[str]:
        retry = ["--retry-failed"] if step.retry else []
        return [sys.executable, "-m", "shardfleet", verb, "run.toml", *retry, *_head(step)]


SYSTEMS: dict[str, list[System]] = {
    "shardfleet": [Shardfleet("shardfleet", "shardfleet")],
    "cocoindex": [
        DecoratedCocoIndex("CocoIndex", "cocoindex"),
        System("CocoIndex, undecorated", "cocoindex"),
    ],
    "datachain": [
        System("DataChain, delta", "datachain", ("delta",)),
        System("DataChain, delta and join", "datachain", ("join",)),
        System("DataChain, checkpoints", "datachain", ("checkpoints",)),
    ],
    "datasets": [System("datasets", "datasets")],
}


def version_of(package: str) -> str:
    python = sys.executable if package == "shardfleet" else _PEERS_PYTHON
    script = f"from importlib.metadata import version; print(version({package!r}))"
    return subprocess.check_output([python, "-c", script], text=True).strip()


def _head(step: Step) -> list[str]:
    return ["--head", str(step.head)] if step.head else []


def _execute(project: Project, step: Step, *words: str) -> tuple[Command, int]:
    """The command once it has ended, and its calls of the model."""
    log = project.folder / "calls.txt"
    log.write_text("")
    env = {
        **_OFFLINE,
        LOG: str(log),
        OUTAGE: "1" if step.outage else "",
        "COCOINDEX_DB": str(project.folder / "cocoindex"),
        "DATACHAIN_ROOT_DIR": str(project.folder),
        "HF_HOME": str(project.folder / "huggingface"),
    }
    with Sandbox(project, *words, env=env) as sandbox:
        sandbox.watch(sample_every=60)
    return sandbox.command, len(log.read_text().splitlines())


def _contents(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _is_correct(project: Project, step: Step) -> bool:
    """Whether the output is what a fresh computation gives, in any order. A partial run may lack rows."""
    expected = {}
    for record in read_input(project.folder)[: step.head]:
        expected[record["id"]] = record | {"answer": step.answer(record["text"])}
    found = []
    for part in parts_of(project):
        found += pq.read_table(part).to_pylist()
    for row in found:
        values = {column: row.get(column) for column in _COLUMNS}
        if values != expected.pop(row["id"], None):
            return False
    return step.is_partial or not expected
