"""The model is memoised by text. One component holds all rows, since reuse stops at a component's edge."""

import argparse
import io
import json
from contextlib import suppress
from pathlib import Path

import cocoindex
import pyarrow as pa
import pyarrow.parquet as pq
from cocoindex.connectors import localfs
from wording import emphasise

from benchmarks.edits.calls import note_call


def unused() -> str:
    return "never called"


@cocoindex.fn(memo=True)
def model(text: str) -> str:
    note_call(text)
    return f"answer: {emphasise(text)}"


@cocoindex.fn
def answer_all(head: int | None) -> None:
    lines = []
    for file in sorted(Path("in").iterdir()):
        lines += file.read_text().splitlines()
    answered = []
    for line in lines[:head]:
        row = json.loads(line)
        with suppress(ValueError):  # a failure is not memoised, so the next update tries again
            row["answer"] = model(row["text"])
            answered.append(row)
    parquet = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(answered), parquet)
    localfs.declare_file(Path("out/data/rows.parquet"), parquet.getvalue(), create_parent_dirs=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--head", type=int)
    app = cocoindex.App("edits", answer_all, head=parser.parse_args().head)
    app.update_blocking()
