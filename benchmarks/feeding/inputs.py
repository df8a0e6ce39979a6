"""Seeded input files, and the check that an output holds each of their items once."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

ROWS_PER_FILE = 256


@dataclass(frozen=True)
class Inputs:
    files: list[str]
    items: dict[str, int]  # how many each row makes, by its id

    @property
    def total(self) -> int:
        return sum(self.items.values())

    def appear_once_in(self, output: str) -> bool:
        rows = [row for part in Path(output).glob("*.parquet") for row in pq.read_table(part).to_pylist()]
        found = Counter((row["id"], row.get("chunk", 0)) for row in rows if row["label"] is not None)
        return found == Counter((name, n) for name, count in self.items.items() for n in range(count))


@cache
def generate(parent: Path, workload: str, rows: int) -> Inputs:
    write = import_module(f"benchmarks.feeding.{workload}").write
    folder, random = parent / f"{workload}-{rows}", np.random.default_rng(0)
    folder.mkdir()
    ids, counts = [f"r{n:06}" for n in range(rows)], []
    for start in range(0, rows, ROWS_PER_FILE):
        counts += write(folder / f"{start:06}", ids[start : start + ROWS_PER_FILE], random)
    return Inputs(sorted(map(str, folder.iterdir())), dict(zip(ids, counts, strict=True)))
