"""Seeded histories of changing inputs, with runs, kills and redos between. HISTORIES=N plays more of them."""

import json
import os
import random
import re
from collections import Counter
from itertools import count

import pytest

from shardfleet import ShardfleetError, execute
from shardfleet.api.redo import Selection, redo
from shardfleet.servers.services import variables_for
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

# Each output says which versions it was made from, so the test needs none of the run's records to judge it.
HANDLER = """
    if (HERE / "doomed").exists() and len((HERE / "notes.jsonl").read_text().splitlines()) > 1:
        gate("never")
    piece = shard.id.rpartition("_")[0] + ".txt"
    paths = shard.inputs if HERE in shard.inputs[0].parents else [HERE / "in" / piece]
    made_from = {str(path.relative_to(HERE / "in")): path.stat().st_mtime_ns for path in paths}
    text = "".join(path.read_text() for path in shard.inputs)
    shard.output.write_text(json.dumps({"id": shard.id, "from": made_from, "text": text}))
    return
"""
KINDS = {"files": {}, "groups": {"files_per_shard": 2}, "pieces": {"split": 24}}


class History:
    def __init__(self, project, kind, seed):
        self.project, self.kind, self.random = project, kind, random.Random(f"{kind}{seed}")
        self.root, self.ticks = project.folder / "in", count(10)
        for _ in range(4):
            self.add()

    def files(self):
        return sorted(self.root.rglob("*.txt"))

    def save(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (tick := next(self.ticks), tick))

    def fresh_text(self):
        return "".join(f"line {next(self.ticks):06}\n" for _ in range(self.random.randint(1, 5)))

    def add(self):
        self.save(self.root / self.random.choice("ab") / f"{self.random.randrange(9)}.txt", self.fresh_text())

    def change(self):
        self.save(self.random.choice(self.files()), self.fresh_text())

    def shrink(self):
        self.save(path := self.random.choice(self.files()), path.read_text()[:12])

    def rename(self):
        path = self.random.choice(self.files())
        path.rename(path.with_stem(f"n{next(self.ticks)}"))

    def rename_folder(self):
        self.random.choice(self.files()).parent.rename(self.root / f"f{next(self.ticks)}")

    def delete(self):
        if len(self.files()) > 1:
            self.random.choice(self.files()).unlink()

    def outputs(self):
        return {name: json.loads(text) for name, text in self.project.contents().items()}

    def changed_and_orphans(self):
        now = {str(path.relative_to(self.root)): path.stat().st_mtime_ns for path in self.files()}
        movable = {(os.path.basename(path), time) for path, time in now.items() if self.kind == "groups"}
        changed, orphans = set(), set()
        for output in self.outputs().values():
            sources = output["from"].items()
            if not any(path in now or (os.path.basename(path), time) in movable for path, time in sources):
                orphans.add(output["id"])
            elif not sources <= now.items():
                changed.add(output["id"])
        return changed, orphans

    def run(self, **choices):
        """Whether it went ahead."""
        changed, orphans = self.changed_and_orphans()
        try:
            status = execute(self.project.run, **choices)
        except ShardfleetError as refusal:
            assert named("has changed", refusal.cause) == changed != set(), refusal
            assert named("are gone", refusal.cause) == orphans
            return False
        assert not changed and set(status.caveats.orphan_ids) == orphans
        return True

    def run_some(self):
        self.run(limit=self.random.randint(1, 3))

    def kill(self):
        doomed, notes = self.project.write("doomed", ""), self.project.write("notes.jsonl", "")
        command = self.project.start("run", "run.toml", "--redo-changed")
        wait_for(lambda: command.poll() is not None or notes.read_text().count("\n") > 1, "a second shard")
        self.project.kill_everything()
        doomed.unlink()

    def redo(self):
        _, orphans = self.changed_and_orphans()
        choice = self.random.choice(["all", "changed", "orphans"])
        redo(self.project.run, Selection(**{choice: True}))
        left = {output["id"] for output in self.outputs().values()}
        assert left.isdisjoint(orphans) if choice == "orphans" else orphans <= left

    def assert_as_fresh(self):
        outputs = self.outputs()
        assert self.changed_and_orphans() == (set(), set()) and self.project.records.summary()
        lines = Counter(line for output in outputs.values() for line in output["text"].splitlines())
        assert lines == Counter(line for path in self.files() for line in path.read_text().splitlines())
        if self.kind != "groups":  # which keep their members, and so their numbers
            self.project.configure(output="fresh")
            execute(self.project.run)
            assert outputs == self.outputs()


def named(words, text):
    found = re.search(f"{words}: (.*?)\\.(?: Those|$)", text, re.MULTILINE)
    return set(re.split(", | and ", found[1])) if found else set()


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", 1))))
@pytest.mark.parametrize("kind", KINDS)
def test_any_history_ends_with_a_fresh_runs_outputs(project, monkeypatch, kind, seed):
    for name, value in variables_for(project.urls).items():
        monkeypatch.setenv(name, value)
    project.setup(0, HANDLER, input="in", stale_after=2, **KINDS[kind])
    history = History(project, kind, seed)
    edits = [
        history.add,
        history.change,
        history.shrink,
        history.rename,
        history.rename_folder,
        history.delete,
    ]
    history.run()
    for _ in range(6):
        for edit in history.random.choices(edits, k=2):
            edit()
        history.random.choice([history.run, history.run_some, history.kill, history.redo])()
        history.random.choice([history.run, history.redo])()

    result = project.cli("run", "run.toml", expect=2 if (stale := history.changed_and_orphans()[0]) else 0)
    summary = (project.follow(result.stderr) if stale else result).stdout
    if history.changed_and_orphans()[1]:
        project.follow(summary)
    history.assert_as_fresh()
