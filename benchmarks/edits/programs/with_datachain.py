"""The rows are parsed into a saved data set, which is then mapped in one of three ways."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import datachain as dc
from pydantic import BaseModel
from wording import emphasise

from benchmarks.edits.calls import note_call


class Row(BaseModel):
    id: int
    text: str
    note: str


def unused() -> str:
    return "never called"


def model(text: str) -> str:
    note_call(text)
    return f"answer: {emphasise(text)}"


def attempt(text: str) -> tuple[str, str]:
    """The answer and the error, for `delta_retry`."""
    try:
        return model(text), ""
    except ValueError as error:
        return "", str(error)


def parse(file: dc.File) -> Iterator[Row]:
    for line in file.read_text().splitlines():
        yield Row.model_validate_json(line)


def save_rows(head: int | None) -> None:
    files = dc.read_storage(Path("in").resolve(), update=True)
    rows = files.gen(row=parse)
    if head:
        rows = rows.order_by("row.id").limit(head)
    rows.save("rows")


def with_checkpoints() -> dc.DataChain:
    """The default. A failure ends the script, and the next run goes on from there."""
    rows = dc.read_dataset("rows")
    return rows.map(answer=model, params=["row.text"]).save("answers")


def with_delta(compare: str | None = None) -> dc.DataChain:
    """Unless told otherwise, it compares every column, as its guide asks of those that reach the output."""
    rows = dc.read_dataset("rows", delta=True, delta_on="row.id", delta_compare=compare, delta_retry="error")
    attempts = rows.map(attempt, params=["row.text"], output={"answer": str, "error": str})
    return attempts.save("answers").filter(dc.C("error") == "")


def with_delta_and_join() -> dc.DataChain:
    """Only the text is compared, and the join brings the other columns and the deletions up to date."""
    answers = with_delta("row.text").select("row.id", "answer")
    return dc.read_dataset("rows").merge(answers, on="row.id", inner=True)


def export(answers: dc.DataChain) -> None:
    table = answers.select("row.id", "row.text", "row.note", "answer").to_pandas(flatten=True)
    table.columns = ["id", "text", "note", "answer"]
    Path("out/data").mkdir(parents=True, exist_ok=True)
    table.to_parquet("out/data/rows.parquet")


MODES: dict[str, Callable[[], dc.DataChain]] = {
    "checkpoints": with_checkpoints,
    "delta": with_delta,
    "join": with_delta_and_join,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("--head", type=int)
    options = parser.parse_args()
    save_rows(options.head)
    export(MODES[options.mode]())
