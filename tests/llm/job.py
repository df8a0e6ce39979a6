"""Reviews to label with `[llm]`, against the stand-in."""

import json

import pyarrow.parquet as pq

from tests.llm.stand_in import KEY, MODEL, PRICE, SCHEMA, answer_to

PROMPT = "Is this review positive? {{ text }}"


class Labelling:
    def __init__(self, project, server, rows=40, words=None, **keys):
        """`words` are added to the texts of some rows, by number."""
        self.project = project
        self.server = server
        self.texts = [
            f"Review {n} is {'great' if n % 2 else 'poor'}. {(words or {}).get(n, '')}" for n in range(rows)
        ]
        self.llm = {
            "url": server.url,
            "model": MODEL,
            "prompt": PROMPT,
            "schema": SCHEMA,
            "price": PRICE,
            "body": {"max_tokens": 20},
        }
        project.env["OPENAI_API_KEY"] = KEY
        self.save()
        self.configure(**{"handler": None, "input": "reviews.jsonl", "backups": None} | keys)

    def save(self, note="first"):
        rows = [{"id": id, "text": text, "note": note} for id, text in enumerate(self.texts)]
        (self.project.folder / "reviews.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def configure(self, **keys):
        self.project.configure(llm=self.llm, **keys)

    def run(self, *flags, expect=0):
        done = self.project.cli("run", "run.toml", *flags, expect=expect)
        return done.stdout + done.stderr

    def json(self, command, *flags):
        return json.loads(self.project.cli(command, "run.toml", "--json", *flags).stdout)

    def table(self):
        return pq.read_table(self.project.out / "data")

    def assert_right(self, without=()):
        expected = [
            {"id": id} | answer_to(self.llm["prompt"].replace("{{ text }}", text))
            for id, text in enumerate(self.texts)
            if id not in without
        ]
        assert self.table().select(["id", "positive", "words"]).to_pylist() == expected

    def assert_the_bill(self):
        counts = self.project.stored_counts()
        assert counts["tokens"] == self.server.tokens
        assert abs(counts["dollars"] - self.server.dollars) < 1e-9
