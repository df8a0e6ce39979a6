"""A pipeline of the four steps in `handlers`, and what it must make."""

import json
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq

from shardfleet.output.records import records_of
from tests.steps import handlers

STEPS = ("chunk", "keep", "embed", "label")


def text_of(number):
    """Each word is a document's own. The documents from 8 to 11 have none that the filter lets through."""
    if 8 <= number < 12:
        return f"{chr(97 + number)}a {chr(97 + number)}b"
    return f"z{chr(97 + number % 26)}{number} word{number} {chr(97 + number % 26)}{number // 26}"


class Job:
    def __init__(self, project, documents=20, *, per_file=4, **keys):
        self.project = project
        self.shortest = 3
        self.long = "long"
        self.files = {}
        self._seen = {}
        for number in range(documents):
            self.files.setdefault(f"docs/{number // per_file:03}.jsonl", {})[number] = text_of(number)
        project.write("h.py", Path(handlers.__file__).read_text())
        self.save()
        self.steps = {
            "chunk": {
                "handler": "h.py:Chunk",
                "requires": {"gpus": 0},
                "rows": {"keep": ["id"], "per_shard": 4},
            },
            "keep": {"handler": "h.py:Keep", "rows": {"columns": ["word"], "keep": ["id", "word"]}},
            "embed": {
                "handler": "h.py:Embed",
                "each": "batch",
                "rows": {"columns": ["word"], "keep": ["id", "word"]},
            },
            "label": {
                "handler": "h.py:Label",
                "rows": {"columns": ["word", "vector"], "keep": ["id", "word"]},
            },
        }
        for name in STEPS[1:]:
            self.steps[name]["rows"]["per_shard"] = 12
        self.configure(**{"handler": None, "input": "docs/*.jsonl", "each": "row"} | keys)

    def configure(self, **keys):
        self.steps["keep"]["params"] = {"shortest": self.shortest}
        self.project.configure(steps=self.steps, **keys)

    def save(self):
        """Write the input files that differ from `files`."""
        for path in self.project.folder.glob("docs/*"):
            if f"docs/{path.name}" not in self.files:
                path.unlink()
        for name, documents in self.files.items():
            text = "".join(json.dumps({"id": id, "text": text}) + "\n" for id, text in documents.items())
            path = self.project.folder / name
            if not path.exists() or path.read_text() != text:
                self.project.write(name, text)

    def edit(self, old, new):
        path = self.project.folder / "h.py"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def relabel(self, long):
        self.edit(f'"{self.long}" if', f'"{long}" if')
        self.long = long

    def marker(self, what, step, word):
        return self.project.folder / f".{what}-{step}-{word}"

    def run(self, *flags, expect=0, **options):
        return self.project.cli("run", "run.toml", *flags, expect=expect, **options)

    def json(self, command, *flags, target="run.toml"):
        return json.loads(self.project.cli(command, target, "--json", *flags).stdout)

    def news(self, kind):
        """The notes of a kind since this was last asked."""
        notes = self.project.notes(kind)
        seen, self._seen[kind] = self._seen.get(kind, 0), len(notes)
        return notes[seen:]

    def calls(self):
        return dict(Counter(row["step"] for row in self.news("call")))

    def loads(self):
        return dict(Counter(row["step"] for row in self.news("load")))

    def records(self, step):
        return records_of(self.project.run.narrowed(step))

    def rows(self, step):
        store = self.records(step).store
        rows = []
        for name in sorted(self.records(step).outputs()):
            with store.open_ranges(name) as file:
                rows += pq.read_table(file).to_pylist()
        return rows

    def expected(self, step, without=()):
        """A step's rows, but for those of the documents in `without`."""
        rows = []
        for documents in self.files.values():
            for id, text in documents.items():
                rows += [{"id": id, "word": word} for word in text.split() if id not in without]
        if step == "chunk":
            return [row | {"weight": 0.5 if row["word"].endswith("7") else 1} for row in rows]
        rows = [row for row in rows if len(row["word"]) >= self.shortest]
        if step == "embed":
            return [row | {"vector": [len(row["word"]), ord(row["word"][-1])]} for row in rows]
        if step == "label":
            return [row | {"label": self.long if len(row["word"]) > 5 else "short"} for row in rows]
        return rows

    @property
    def has_success(self):
        return self.project.records.store.stat("_SUCCESS") is not None

    def assert_right(self):
        """Every step has just the rows that a run from nothing would make, in their order."""
        for step in STEPS:
            assert self.rows(step) == self.expected(step), step
            assert self.records(step).summary(), step
        assert self.has_success
        assert not self.project.notes("two models on a card")
