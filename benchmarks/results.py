"""Figures, as a Markdown table and in results.json."""

import json
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.bench import Bench
from shardfleet.queue.rabbit.client import RabbitBroker

_PACKAGES = ("shardfleet", "pika", "redis", "celery", "dramatiq", "daft", "ray", "pyarrow", "torch")


@dataclass(frozen=True)
class Row:
    measure: str  # with its unit
    figures: Mapping[str, Sequence[float]]  # every trial, by what was tried
    target: str = ""
    met: bool | None = None
    ratio: str = ""  # the comparison behind the verdict, where the figures do not show it


@dataclass(frozen=True)
class Result:
    method: str
    rows: Sequence[Row]


def in_rounds(measure: Callable[[Bench], Result], bench: Bench) -> Result:
    """Repeat a case that takes each figure once. A target is met only if every round meets it."""
    rounds = []
    for _ in range(bench.repeats):
        bench.redis.flush()  # or a monitor would find the last round's consumers, and call them stale
        rounds.append(measure(replace(bench, repeats=1)))
    same_rows = zip(*(result.rows for result in rounds), strict=True)
    return Result(rounds[0].method, [_pooled(rows) for rows in same_rows])


def _pooled(rows: Sequence[Row]) -> Row:
    first = rows[0]
    figures = {name: [value for row in rows for value in row.figures[name]] for name in first.figures}
    met = None if first.met is None else all(row.met for row in rows)
    return Row(first.measure, figures, first.target, met, ", ".join(row.ratio for row in rows if row.ratio))


def show(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 3):.3g}"


def _spread(values: Sequence[float]) -> str:
    middle = show(median(values))
    return middle if len(values) == 1 else f"{middle} ({show(min(values))} to {show(max(values))})"


def markdown(results: Mapping[str, Result]) -> str:
    lines = ["| Case | Measure | Median (range) | Target | Verdict |", "|---|---|---|---|---|"]
    for case, result in results.items():
        for row in result.rows:
            figures = "; ".join(f"{name}: {_spread(values)}" for name, values in row.figures.items())
            verdict = _joined([{True: "met", False: "MISSED", None: ""}[row.met], row.ratio])
            lines.append(f"| {case} | {row.measure} | {figures} | {row.target} | {verdict} |")
    return "\n".join([*lines, "", *(f"- **{case}**: {result.method}" for case, result in results.items())])


def _joined(parts: Iterable[str]) -> str:
    return ": ".join(filter(None, parts))


def setting_of(bench: Bench) -> dict[str, Any]:
    """The hardware and versions."""
    with RabbitBroker(bench.urls) as broker, bench.redis.client() as client:
        versions = {
            "rabbitmq-server": broker.connect().version,
            "redis-server": client.info()["redis_version"],
        }
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    mounts = [
        mount for mount in psutil.disk_partitions(True) if bench.folder.is_relative_to(mount.mountpoint)
    ]
    return {
        "date": time.strftime("%Y-%m-%d"),
        "hardware": {
            "processor": _processor(),
            "cores": os.cpu_count(),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
            "file_system": max(mounts, key=lambda mount: len(mount.mountpoint)).fstype,
            "system": f"{platform.system()} {platform.machine()}",
        },
        "versions": {"python": platform.python_version(), **versions},
    }


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor()


def merge(file: Path, case: str, result: Result, setting: Mapping[str, Any]) -> None:
    """Replace one case, and keep the others with the setting that they were measured in."""
    cases = json.loads(file.read_text()) if file.exists() else {}
    cases[case] = {**asdict(result), **setting}
    file.write_text(json.dumps(cases, indent=1) + "\n")
