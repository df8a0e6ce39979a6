"""Four steps: documents are cut into words, filtered, embedded and labelled. Each call and each load is noted."""

import fcntl
import json
import os
import time
from pathlib import Path

HERE = Path(__file__).parent


def note(kind, **details):
    card = os.environ.get("CUDA_VISIBLE_DEVICES")
    row = dict(kind=kind, card=card, pid=os.getpid(), at=time.time(), **details)
    with open(HERE / "notes.jsonl", "a") as notes:
        notes.write(json.dumps(row) + "\n")


class Model:
    def __init__(self, seconds=0):
        self.seconds = seconds
        self.step = type(self).__name__.lower()
        if os.environ.get("CUDA_VISIBLE_DEVICES"):
            card = f".card-{os.environ.get('FAKE_NVML_CARDS', '').replace('/', '_')}"
            self.card = open(HERE / f"{card}-{os.environ['CUDA_VISIBLE_DEVICES']}", "w")  # noqa: SIM115
            try:
                fcntl.flock(self.card, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                note("two models on a card")
        note("load", step=self.step)

    def called(self, value):
        """A file such as .hold-embed-WORD holds that call up while it is there, and .fail-embed-WORD fails it."""
        note("call", step=self.step, value=value)
        time.sleep(self.seconds)
        while (HERE / f".hold-{self.step}-{value}").exists():
            time.sleep(0.02)
        if (HERE / f".fail-{self.step}-{value}").exists():
            raise ValueError(f"{value} is bad")


class Chunk(Model):
    def prepare(self, row):
        yield from row["text"].split()

    def __call__(self, word):
        self.called(word)
        # Parts then differ in type, so some are rewritten when the step ends.
        return {"word": word, "weight": 0.5 if word.endswith("7") else 1}


class Keep(Model):
    def __init__(self, shortest=3, seconds=0):
        super().__init__(seconds)
        self.shortest = shortest

    def __call__(self, row):
        self.called(row["word"])
        return {} if len(row["word"]) >= self.shortest else None


class Embed(Model):
    def __call__(self, rows):
        for row in rows:
            self.called(row["word"])
        return [{"vector": [float(len(row["word"])), float(ord(row["word"][-1]))]} for row in rows]


class Label(Model):
    def __call__(self, row):
        self.called(row["word"])
        return {"label": "long" if row["vector"][0] > 5 else "short"}
