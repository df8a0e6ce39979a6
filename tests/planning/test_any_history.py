"""Seeded histories of edits, kills, trials and answers. HISTORIES=N plays more of them, each in both places.

Every result is an input's line with a tag in front, and the tag is made of the helper, the prompt and the param. So
the test knows what a fresh run would make without asking the run's records.
"""

import io
import json
import os
import random
import sys
from collections import Counter
from itertools import count

import pyarrow.parquet as pq
import pytest

from shardfleet.storage import open_store
from tests.support.fuse import FUSE
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

CODE = """
from helper import version

def tagged(text, tag):
    if os.path.exists("doomed") and os.path.exists(".calls"):
        open(".waiting", "w").close()
        time.sleep(600)
    with open(".calls", "a") as calls:
        calls.write(".")
    with open("prompt.txt") as prompt:
        return f"{version()} {prompt.read()} {tag} {text}"

def whole(paths, output, tag):
    lines = [json.loads(line)["text"] for path in paths for line in open(path)]
    front = tagged("", tag)
    with open(output, "w") as file:
        file.writelines(json.dumps({"text": front + line}) + "\\n" for line in lines)

def of_shard(shard, tag):
    whole(shard.inputs, shard.output, tag)

def of_row(row, tag):
    return {"text": tagged(row["text"], tag)}

def of_file(row, tag):
    return {"lines": [tagged("", tag)] + [json.loads(line)["text"] for line in row["file"].open()]}

def copy(row):
    return {}
"""
IMPORTS = "import json, os, sys, time\n"
AS_A_SCRIPT = 'if __name__ == "__main__":\n    whole(sys.argv[3:4], sys.argv[2], sys.argv[1])\n'

# It plans and runs each stage, and leaves what came of that in a file.
DRIVER = """
import json, sys, shardfleet
stages, choices, outcome = json.loads(sys.argv[1]), json.loads(sys.argv[2]), {}
try:
    for keys in stages:
        run = shardfleet.Run(**keys | {"handler": of_row} if keys.get("handler") == "cell" else keys)
        outcome.setdefault("plan", shardfleet.plan(run, head=choices.get("head")).model_dump())
        result = shardfleet.execute(run, **choices)
        outcome["state"] = result.state
        outcome["kept"] = outcome.get("kept") or any(
            getattr(result.caveats, name) for name in ("orphans", "kept_changed", "old_code")
        )
        if result.state != "complete":
            break
except shardfleet.ShardfleetError as error:
    outcome |= {"state": "refused", "error": str(error), "stage": stages.index(keys)}
json.dump(outcome, open(".outcome", "w"))
"""

ROWS = {"handler": "h.py:of_row", "each": "row", "rows": {"per_shard": 3}}
KINDS = {
    "files": {"handler": "h.py:of_shard"},
    "rows": ROWS,
    "groups": {"handler": "h.py:of_shard", "files_per_shard": 2},
    "pieces": {"handler": "h.py:of_shard", "split": 40},
    "command": {"command": [sys.executable, "h.py", "{tag}", "{output}", "{input}", "--prompt=prompt.txt"]},
    "manifest": {"handler": "h.py:of_shard", "input": None, "manifest": "list.jsonl"},
    "files as rows": {"handler": "h.py:of_file", "each": "row", "rows": {"per_shard": 2, "format": "files"}},
    "stages": ROWS,
    "cell": ROWS | {"handler": "cell"},
}
ANSWERS = ["none", "redo", "keep", "y", "k", "n"]


class History:
    def __init__(self, project, kind, place, seed):
        self.project, self.kind, self.place = project, kind, place
        self.random = random.Random(f"{kind}{seed}")
        self.numbers = count()
        self.root = project.folder / "in"
        self.tag = {"helper": 0, "prompt": 0, "param": 0}
        self.has_kept = False
        self.ever_right = set()
        for _ in range(4):
            self.add()

    # Edits

    def files(self):
        return sorted(self.root.rglob("*.jsonl"))

    def lines(self):
        return [
            json.dumps({"text": f"line{next(self.numbers):04}"}) + "\n"
            for _ in range(self.random.randint(1, 5))
        ]

    def add(self):
        name = f"{self.random.choice('ab')}/{next(self.numbers)}.jsonl"
        self.project.write(f"in/{name}", "".join(self.lines()))

    def rewrite(self, change):
        path = self.random.choice(self.files())
        path.write_text("".join(change(path.read_text().splitlines(keepends=True))))

    def append(self):
        self.rewrite(lambda lines: lines + self.lines())

    def insert(self):
        self.rewrite(lambda lines: self.lines() + lines)

    def repeat(self):
        self.rewrite(lambda lines: lines + lines[:1])

    def shrink(self):
        self.rewrite(lambda lines: lines[-1:])

    def touch(self):
        self.rewrite(list)

    def mend_unseen(self):
        """With the same size and modification time."""
        path = self.random.choice(self.files())
        times = path.stat()
        path.write_text(self.lines()[0] + path.read_text().partition("\n")[2])
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    def rename(self):
        path = self.random.choice(self.files())
        path.rename(path.with_stem(f"n{next(self.numbers)}"))

    def rename_folder(self):
        self.random.choice(self.files()).parent.rename(self.root / f"f{next(self.numbers)}")

    def delete(self):
        if len(self.files()) > 1:
            self.random.choice(self.files()).unlink()

    def change_the_tag(self):
        """There are two of each part, so edits are often taken back."""
        self.tag[self.random.choice(list(self.tag))] ^= 1

    def edit(self):
        to_files = [self.add, self.rename, self.rename_folder, self.delete]
        to_lines = [self.append, self.insert, self.repeat, self.shrink, self.touch, self.mend_unseen]
        self.random.choice([*to_files, *to_lines, *[self.change_the_tag] * 4])()

    def save_the_code(self):
        comment = f"# {next(self.numbers)}\n"
        self.project.write("helper.py", f"{comment}def version():\n    return {self.tag['helper']}\n")
        self.project.write("h.py", comment + IMPORTS + CODE + AS_A_SCRIPT)
        self.project.write("prompt.txt", str(self.tag["prompt"]))
        listed = ({"input": str(path.relative_to(self.project.folder))} for path in self.files())
        self.project.write("list.jsonl", "".join(json.dumps(row) + "\n" for row in listed))

    # Runs

    def words(self, orphans=None, fuse=None, **choices):
        shared = {"orphans": orphans, "stale_after": 2, "backups": False}
        keys = {"input": "in", "output": f"{self.place}/out", "params": {"tag": str(self.tag["param"])}}
        stages = [keys | shared | KINDS[self.kind]]
        if self.kind == "stages":
            stages.append(ROWS | shared | {"handler": "h.py:copy", "input": f"{self.place}/out/data"})
            stages[-1]["output"] = f"{self.place}/last"
        source = IMPORTS + (CODE if self.kind == "cell" else "") + (FUSE if fuse else "") + DRIVER
        self.save_the_code()
        for name in (".outcome", ".calls", ".waiting"):
            (self.project.folder / name).unlink(missing_ok=True)
        return [
            sys.executable,
            "-c",
            source,
            *[str(fuse)] * bool(fuse),
            json.dumps(stages),
            json.dumps(choices),
        ]

    def run(self, answer, **choices):
        orphans = {"redo": "delete", "keep": "keep"}.get(answer)
        words = self.words(orphans, redo_changed=answer == "redo", keep_changed=answer == "keep", **choices)
        before, finished = self.listing(), self.finished()
        if answer in ("y", "k", "n"):
            status, shown = self.project.on_a_terminal(words, f"{answer}\n\n" if answer != "y" else "y\ny\n")
            assert status == 0, shown
        else:
            self.project.start_program(words).finish()
        outcome = json.loads((self.project.folder / ".outcome").read_text())
        print(answer, choices, self.tag, outcome)
        self.has_kept |= answer in ("keep", "k")
        self.ever_right |= set(self.wanted())
        if outcome["state"] == "refused":
            assert answer not in ("redo", "y") and "Nothing was changed" in outcome["error"]
            assert outcome["stage"] or (outcome["plan"]["asks"] and self.listing() == before)
            return outcome
        assert outcome["state"] == "complete" or (choices and outcome["state"] == "partial")
        self.assert_nothing_is_lost(finished)
        if outcome["state"] == "complete":
            self.assert_right(outcome["kept"])
        if answer in ("none", "y") and "limit" not in choices:
            plan = outcome["plan"]
            foreseen = (
                plan["rows"]["to_run"] if plan["rows"] else plan["shards"]["make"] + plan["shards"]["remake"]
            )
            calls = self.project.folder / ".calls"
            assert foreseen == (calls.stat().st_size if calls.exists() else 0)
        return outcome

    def any_run(self):
        self.run(self.random.choice(ANSWERS))

    def trial(self):
        self.run(self.random.choice(ANSWERS), **{"head" if "each" in KINDS[self.kind] else "limit": 2})

    def kill(self):
        """In a call, or between two of the steps that carry out the plan."""
        finished = self.finished()
        words = self.words(
            "delete", self.random.choice([None, self.random.randint(1, 12)]), redo_changed=True
        )
        doomed = self.project.write("doomed", "")
        command = self.project.start_program(words)
        wait_for(
            lambda: command.poll() is not None or (self.project.folder / ".waiting").exists(), "the kill"
        )
        self.project.kill_everything()
        doomed.unlink()
        for output in ("out", "last"):
            self.project.configure(output=f"{self.place}/{output}")
            if self.project.records.run():
                self.project.break_lock()
        self.ever_right |= set(self.wanted())
        print("killed", words[3:-2], self.tag)
        self.assert_nothing_is_lost(finished)

    # What must hold

    def listing(self):
        return list(open_store(f"{self.place}/out").list())

    def finished(self, output="out", *, with_previous=False):
        store = open_store(f"{self.place}/{output}")
        names = [entry.name for entry in store.list() if entry.name.endswith((".jsonl", ".parquet"))]
        is_an_output = lambda name: not name.startswith("_") or (with_previous and "/previous/" in name)  # noqa: E731
        return [store.read(name) for name in names if is_an_output(name)]

    def assert_nothing_is_lost(self, finished):
        """The previous outputs go just before _SUCCESS is written, when every shard has its new one."""
        store = open_store(f"{self.place}/out")
        if not set(finished) <= set(self.finished(with_previous=True)):
            shards = store.read("_shardfleet/shards.jsonl").splitlines()
            assert len(self.finished()) == len(shards) and not any(b'"head"' in shard for shard in shards)

    def wanted(self):
        front = "{helper} {prompt} {param} ".format(**self.tag)
        return [
            front + json.loads(line)["text"]
            for path in self.files()
            for line in path.read_text().splitlines()
        ]

    def made(self):
        for content in self.finished("last" if self.kind == "stages" else "out"):
            if not content.startswith(b"PAR1"):
                yield from (json.loads(line)["text"] for line in content.splitlines())
                continue
            for row in pq.read_table(io.BytesIO(content)).to_pylist():
                yield from (
                    [row["lines"][0] + line for line in row["lines"][1:]] if "lines" in row else [row["text"]]
                )

    def assert_right(self, says_kept):
        if says_kept:
            assert self.has_kept and set(self.made()) <= self.ever_right
        else:
            assert Counter(self.made()) == Counter(self.wanted())


HISTORIES = int(os.environ.get("HISTORIES", 0))
CASES = [
    (kind, place, seed) for kind in KINDS for place in ("disk", "s3") for seed in range(1, HISTORIES + 1)
]
ONE_OF_EACH = [
    pytest.param(
        kind,
        "s3" if kind in ("rows", "files") else "disk",
        0,
        marks=[pytest.mark.exhaustive] if kind in ("pieces", "groups", "files as rows") else [],
    )
    for kind in KINDS
]


@pytest.mark.parametrize(("kind", "place", "seed"), CASES or ONE_OF_EACH, indirect=["place"])
def test_after_any_history_exit_0_means_a_fresh_runs_output(project, kind, place, seed):
    history = History(project, kind, place, seed)
    history.run("none")
    for _ in range(6 if HISTORIES else 4):
        for _ in range(history.random.randint(1, 3)):
            history.edit()
        history.random.choice([history.any_run, history.any_run, history.trial, history.kill])()
    assert not history.run("redo")["kept"]
