"""The model is called only for the rows that have changed, and `plan` says beforehand how many those are."""

import io
import json
import os
import random
import shutil
from collections import Counter

import pyarrow.parquet as pq
import pytest

import shardfleet
from shardfleet import ShardfleetError
from shardfleet.servers.services import variables_for
from tests.rows.helpers import jsonl

HANDLER = """
    from helpers import clean

    class Model:
        def __init__(self):
            note("load")

        def __call__(self, batch):
            note("call", rows=len(batch))
            is_broken = (HERE / "broken").exists()
            return [
                ValueError("bad") if is_broken and row["text"].endswith("!") else {"out": clean(row["text"]) + "."}
                for row in batch
            ]
"""
HELPERS = "def clean(text):\n    return text.upper()\n\ndef unused():\n    return 1\n"


class Job:
    def __init__(self, project):
        self.project = project

    def set_up(self, source, **keys):
        self.project.module(source)
        self.project.configure(**{"handler": "h.py:f", "each": "row", "input": "in"} | keys)

    def calls(self):
        return sum(note.get("rows", 1) for note in self.project.notes("call"))

    def costs(self, calls, *, asks=False, **choices):
        """Check the plan, any refusal, and then the run."""
        run, before, loads = self.project.run, self.calls(), self.project.notes("load")
        plan = shardfleet.plan(run, **choices)
        assert (plan.rows.to_run, plan.asks) == (calls, asks), plan
        if asks:
            stored = self.stored()
            with pytest.raises(ShardfleetError, match="out of date") as refusal:
                shardfleet.execute(run, **choices)
            assert self.stored() == stored and all(reason in str(refusal.value) for reason in plan.reasons)
        assert self.calls() == before
        result = shardfleet.execute(run, **choices, redo_changed=asks)
        assert result.state == ("partial" if "head" in choices else "complete"), result
        assert self.calls() - before == calls
        assert calls or self.project.notes("load") == loads
        return plan

    def stored(self):
        return list(self.project.records.store.list())

    def rows(self):
        rows = []
        for name in self.project.outputs():
            with io.BytesIO(self.project.records.store.read(name)) as file:
                rows += map(json.loads, file) if name.endswith(".jsonl") else pq.read_table(file).to_pylist()
        return rows

    def save(self, rows, files):
        shutil.rmtree(self.project.folder / "in", ignore_errors=True)
        for number, name in enumerate(files):
            share = len(rows) // len(files)
            end = None if name == files[-1] else (number + 1) * share
            jsonl(self.project.folder / f"in/{name}.jsonl", rows[number * share : end])

    def edit(self, name, old, new):
        path = self.project.folder / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def job(project, monkeypatch):
    for name, value in variables_for(project.urls).items():
        monkeypatch.setenv(name, value)
    return Job(project)


def test_what_each_edit_costs(job):
    rows = [{"id": n, "text": f"text {n}" + "!" * (n % 37 == 5), "note": "a"} for n in range(1000)]
    keys = {"columns": ["text"], "keep": ["id", "note"], "max_failed_rows": "10%"}
    job.set_up(HANDLER, handler="h.py:Model", each="batch", rows=keys, orphans="delete")
    job.project.write("helpers.py", HELPERS)

    def assert_right(clean=str.lower, end="?"):
        wanted = [{"id": row["id"], "note": row["note"], "out": clean(row["text"]) + end} for row in rows]
        assert job.rows() == wanted

    job.save(rows, "abcd")
    job.costs(20, head=20)
    assert len(job.rows()) == 20 and job.project.records.summary() is None
    assert job.costs(980).rows.reused == 20
    assert_right(str.upper, ".")

    job.save(rows, "abcd")
    job.edit("h.py", "class Model:", "class Model:  # a comment")
    job.edit("helpers.py", "return 1", "return 2")
    job.costs(0)

    job.edit("helpers.py", "upper", "lower")
    assert job.costs(1000, asks=True).reasons == ["The code has changed: helpers.py:clean."]
    assert_right(end=".")
    job.edit("h.py", '+ "."', '+ "?"')
    job.costs(1000, asks=True)
    broken = job.project.write("broken", "")
    shardfleet.execute(job.project.run, overwrite=True)
    job.costs(27, retry_failed=True)  # and they fail again, which must not fail the run
    broken.unlink()
    job.costs(27, retry_failed=True)
    assert_right()

    for row in rows[50::100]:
        row["text"] += " mended"
    job.save(rows, "abcd")
    job.costs(10, asks=True)
    assert_right()

    parts = {entry for entry in job.stored() if entry.name.startswith("data/")}
    added = [{"id": n, "text": f"new {n}", "note": "a"} for n in range(1000, 1010)]
    with (job.project.folder / "in/d.jsonl").open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in added)
    rows += added
    job.costs(10)
    assert_right()
    assert parts < set(job.stored())

    for row in rows:
        row["note"] = "b"
    random.Random(0).shuffle(rows)
    job.save(rows, "abcd")
    job.costs(0, asks=True)
    assert sorted(row["id"] for row in job.rows() if row["note"] == "b") == list(range(1010))

    (job.project.folder / "in/a.jsonl").unlink()
    del rows[:252]
    job.costs(0)
    job.save(rows, ["all"])
    job.costs(0)
    assert_right()
    assert not [entry for entry in job.stored() if "previous" in entry.name]


@pytest.mark.slow
@pytest.mark.parametrize(("place", "suffix"), [("s3", ".parquet"), ("disk", ".jsonl")], indirect=["place"])
def test_shuffled_rows_keep_their_own_samples_pieces_and_absences(job, place, suffix):
    source = """
        import datetime, secrets

        class f:
            @staticmethod
            def prepare(row):
                note("call")
                yield from range(row["n"] % 3)

            def __call__(self, piece):
                return {"sample": secrets.token_hex(8), "piece": piece, "on": datetime.date(2020, 1, 1 + piece)}
    """
    rows = [{"n": n % 150} for n in range(300)]
    job.set_up(
        source, output=f"{place}/out", suffix=suffix, rows={"per_shard": 15, "types": {"on": "date32"}}
    )
    job.save(rows, "ab")
    job.costs(300)
    before = job.rows()
    random.Random(1).shuffle(rows)
    job.save([*rows, {"n": 1}], "ab")  # a third time, which needs a third sample
    job.costs(1, asks=True)
    after = job.rows()
    assert len({row["sample"] for row in after}) == len(after) == len(before) + 1
    assert all(row in after for row in before)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"input": "files"}, {"table": {"file": "../files/{name}"}}])
def test_a_file_that_a_row_names_is_an_input(job, keys):
    job.set_up('def f(row):\n    note("call")\n    return {"text": row["file"].read_text()}', **keys)
    files = [job.project.write(f"files/{n}.txt", f"file {n}") for n in range(8)]
    job.save([{"name": file.name} for file in files], "a")
    job.costs(8)
    files[0].touch()
    job.costs(0)
    times = files[3].stat()
    files[3].write_text("FILE 3")
    os.utime(files[3], ns=(times.st_atime_ns, times.st_mtime_ns))
    job.costs(1, asks=True)
    assert [row["text"] for row in job.rows()] == [file.read_text() for file in files]


READS_A_PROMPT = """
    def f(row):
        note("call")
        if (HERE / "broken").exists() and row["n"] == 3:
            raise ValueError("bad")
        return {"out": (HERE / "prompt.txt").read_text()}
"""


@pytest.mark.slow
def test_an_edit_that_is_tried_and_taken_back_costs_only_the_trial(job):
    job.set_up(READS_A_PROMPT, rows={"per_shard": 10})
    job.project.write("prompt.txt", "first")
    job.save([{"n": n} for n in range(30)], "a")
    job.costs(30)
    job.project.write("prompt.txt", "worse")
    plan = job.costs(15, asks=True, head=15)
    assert plan.counts["rows_in"] == 15 and plan.seconds is not None
    job.project.write("prompt.txt", "first")
    job.costs(0, asks=True)
    assert Counter(row["out"] for row in job.rows()) == {"first": 30}

    job.project.configure(rows={"per_shard": 7, "keep": []})
    job.costs(0, asks=True)
    assert job.rows() == [{"out": "first"}] * 30


@pytest.mark.slow
def test_mended_code_can_run_just_the_failed_rows_and_what_it_keeps_is_counted(job):
    job.set_up(READS_A_PROMPT, rows={"per_shard": 10, "max_failed_rows": 1})
    job.project.write("prompt.txt", "first"), job.project.write("broken", "")
    job.save([{"n": n} for n in range(20)], "a")
    shardfleet.execute(job.project.run)
    calls = job.calls()
    job.project.cli("redo", "out", "--failed-rows")
    job.project.consume().finish()
    assert job.calls() == calls + 1

    job.edit("h.py", "== 3", "== -1")
    job.costs(1, keep_changed=True, retry_failed=True)
    assert shardfleet.execute(job.project.run).caveats.old_code == 2
    job.project.write("prompt.txt", "second")  # which the new code has never read in a finished run
    job.costs(20, asks=True)


@pytest.mark.slow
def test_a_previous_part_that_is_damaged_is_not_trusted_and_the_model_is_loaded_after_all(job):
    job.set_up(
        'def f(row):\n    note("call")\n    return {"out": "right"}', suffix=".jsonl", rows={"per_shard": 5}
    )
    job.save([{"n": n} for n in range(10)], "a")
    job.costs(10)
    job.save([{"n": n} for n in range(10)][::-1], "a")
    job.project.publish(redo_changed=True)
    job.edit("out/_shardfleet/previous/0/data/part-00000000.jsonl", "right", "wrong")
    job.project.consume().finish()
    assert job.calls() == 15 and [row["out"] for row in job.rows()] == ["right"] * 10


@pytest.mark.slow
def test_without_reuse_a_changed_shard_is_made_whole(job):
    job.set_up('def f(row):\n    note("call")\n    return {}', rows={"per_shard": 10, "reuse": False})
    job.save([{"n": n} for n in range(30)], "a")
    job.costs(30)
    job.edit("in/a.jsonl", ": 15}", ": 51}")
    job.costs(10, asks=True)
