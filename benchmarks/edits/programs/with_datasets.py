"""One cached `map` for each file, so that a change to one spares the others."""

import argparse
from pathlib import Path

import datasets
from wording import emphasise

from benchmarks.edits.calls import note_call


def unused() -> str:
    return "never called"


def model(text: str) -> str:
    note_call(text)
    return f"answer: {emphasise(text)}"


def handle(text: str) -> dict[str, str]:
    return {"answer": model(text)}


def main(head: int | None) -> None:
    files = sorted(Path("in").iterdir())
    parts = [datasets.load_dataset("json", data_files=str(file), split="train") for file in files]
    if head:
        parts = [parts[0].take(head)]
    answered = [part.map(handle, input_columns="text") for part in parts]
    datasets.concatenate_datasets(answered).to_parquet("out/data/rows.parquet")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--head", type=int)
    main(parser.parse_args().head)
