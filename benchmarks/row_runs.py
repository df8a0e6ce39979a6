"""What the cases that run a row handler share."""

import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.bench import commit_times
from tests.support.project import Project


def configure_rows(project: Project, source: Path, **keys: Any) -> list[str]:
    """One consumer, and otherwise shardfleet's defaults in place of the tests'. Returns the command."""
    defaults = {"retry_delay": None, "backups": None, "requires": {"gpus": 0}, "consumers": 1}
    project.configure(input=str(source), **defaults | keys)
    return [sys.executable, "-m", "shardfleet", "run", "run.toml"]


def parts_of(project: Project) -> list[Path]:
    return sorted((project.out / "data").glob("*.parquet"))


def output_of(project: Project) -> Any:
    return pa.concat_tables(map(pq.read_table, parts_of(project)))


def first_call_to_last_output(project: Project) -> float:
    return commit_times(project.out / "data")[-1] - float((project.folder / "first-call").read_text())
