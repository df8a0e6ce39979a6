"""The real MiniLM on texts of mixed lengths, with and without `size`."""

import json
import os
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks.bench import PATIENCE, ROOT, Bench, launch
from benchmarks.results import Result, Row
from benchmarks.row_runs import configure_rows, first_call_to_last_output, output_of

_TEXT = "the river runs past an old stone bridge where people sell bread and fruit every morning in summer"
_MEDIAN_WORDS, _MOST_WORDS = 40, 250
_TOLERANCE = 1e-4


class Trial(NamedTuple):
    seconds: float
    ids: list[int]
    vectors: Any


def measure(bench: Bench) -> Result:
    count, texts = bench.scaled(1024, 128), bench.folder / "mixed-texts.jsonl"
    _write(texts, count)
    handlers = {"with size": "BySize", "without": "InOrder"}
    trials = bench.interleaved({name: partial(_trial, bench, texts, kind) for name, kind in handlers.items()})
    rates = {name: [count / trial.seconds for trial in each] for name, each in trials.items()}
    gain = median(rates["with size"]) / median(rates["without"])
    in_order = {
        name: [int(trial.ids == list(range(count))) for trial in each] for name, each in trials.items()
    }
    gaps = [float(np.abs(a.vectors - b.vectors).max()) for a, b in zip(*trials.values(), strict=True)]
    return Result(
        f"MiniLM on the CPU embeds {count:,} texts whose lengths are log-normal, with a median of {_MEDIAN_WORDS} "
        f"words and at most {_MOST_WORDS}, with default settings, timed from the first call to the last output.",
        [
            Row("Texts a second", rates, "at least 1.3 times", gain >= 1.3, f"{gain:.2f} times"),
            Row("Rows in input order (1 is yes)", in_order, "1", all(map(all, in_order.values()))),
            Row(
                "Largest difference in a vector, millionths",
                {"between the two": [gap * 1e6 for gap in gaps]},
                f"at most {_TOLERANCE * 1e6:g}",
                max(gaps) <= _TOLERANCE,
            ),
        ],
    )


def _write(file: Path, count: int) -> None:
    random = Random(0)
    with file.open("w") as lines:
        for n in range(count):
            length = min(_MOST_WORDS, 1 + int(_MEDIAN_WORDS * random.lognormvariate(0, 0.9)))
            print(
                json.dumps({"id": n, "text": " ".join(random.choices(_TEXT.split(), k=length))}), file=lines
            )


def _trial(bench: Bench, texts: Path, kind: str) -> Trial:
    with bench.project() as project:
        handler, params = f"benchmarks.programs.embedders:{kind}", {"folder": str(project.folder)}
        words = configure_rows(project, texts, handler=handler, each="batch", params=params)
        path = f"{ROOT}{os.pathsep}{ROOT / 'consumers'}"
        launch(project, *words, env={"PYTHONPATH": path}).finish(timeout=PATIENCE)
        output = output_of(project).to_pydict()
        return Trial(first_call_to_last_output(project), output["id"], np.array(output["vector"]))
