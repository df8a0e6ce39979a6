"""Several steps on a few cards, beside Ray Data and Daft."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.bench import PATIENCE, ROOT, Bench
from benchmarks.results import Result, Row
from benchmarks.sandbox import Sandbox
from benchmarks.steps.job import ROWS_IN_A_FILE, StepCost, StepsJob
from tests.support.cards import Cards
from tests.support.project import Project
from tests.support.waiting import wait_for

_THREE = [StepCost("a", 0.1), StepCost("b", 0.4), StepCost("c", 0.2)]
_BEST_SPLIT = {3: [1, 1, 1], 4: [1, 2, 1], 7: [1, 4, 2]}
_TARGET = 1.15
_PROGRAMS = {"shardfleet": "shardfleet", "ray": "ray", "ray, autoscaling": "ray", "daft": "daft"}


@contextmanager
def _prepared(bench: Bench, job: StepsJob) -> Iterator[Project]:
    with bench.project() as project:
        (project.folder / "in").mkdir()
        for first in range(0, job.rows, ROWS_IN_A_FILE):
            ids = pa.table({"id": range(first, first + ROWS_IN_A_FILE)})
            pq.write_table(ids, project.folder / f"in/{first:06}.parquet")
        job._replace(folder=str(project.folder)).save()
        yield project


def _start(project: Project, system: str, job: StepsJob) -> Sandbox:
    env = {}
    if system == "shardfleet":
        env = Cards(project.folder, job.cards).env
        env["PYTHONPATH"] += f":{ROOT}"
    module = f"benchmarks.steps.with_{_PROGRAMS[system]}"
    return Sandbox(project, sys.executable, "-m", module, project.folder, env=env)


def _finish(project: Project, system: str, job: StepsJob) -> None:
    with _start(project, system, job) as sandbox:
        sandbox.command.finish(timeout=2 * PATIENCE)
    output = project.out / job.steps[-1].name / "data" if system == "shardfleet" else project.out
    files = [pq.read_table(file, columns=["id"]) for file in output.glob("*.parquet")]
    if set(pa.concat_tables(files)["id"].to_pylist()) != set(range(job.rows)):
        raise RuntimeError(f"{system} has lost rows.")


def _ideal(job: StepsJob) -> float:
    on_cards = sum(step.seconds for step in job.steps if not step.on_the_cores) / job.cards
    return job.rows * max([on_cards, *(step.seconds for step in job.steps if step.on_the_cores)])


def _ratio(bench: Bench, system: str, job: StepsJob) -> float:
    """From the start of the first call to the end of the last, over the ideal."""
    if system == "ray, autoscaling":
        job = job._replace(workers=[])
    with _prepared(bench, job) as project:
        _finish(project, system, job)
        calls = project.notes("call")
        return float(max(call["at"] for call in calls) - min(call["began"] for call in calls)) / _ideal(job)


def _repeated(bench: Bench, system: str, job: StepsJob) -> float:
    """The seconds of work that are done twice, if everything is killed half way."""
    whole = job.rows * sum(step.seconds for step in job.steps)
    with _prepared(bench, job) as project:

        def work() -> float:
            return float(sum(call["seconds"] for call in project.notes("call")))

        with _start(project, system, job) as sandbox:
            wait_for(
                lambda: work() >= whole / 2 or sandbox.command.poll() is not None,
                "half of the work",
                PATIENCE,
            )
            if sandbox.command.poll() is not None:
                raise RuntimeError(sandbox.command.text)
        _finish(project, system, job)
        return work() - whole


def _figures(
    bench: Bench, measure: Callable[[Bench, str, StepsJob], float], job: StepsJob, *systems: str
) -> dict[str, list[float]]:
    chosen = [one for one in systems if not bench.systems or _PROGRAMS[one] in bench.systems]
    return bench.interleaved({system: partial(measure, bench, system, job) for system in chosen})


def _row(title: str, figures: dict[str, list[float]], *, has_target: bool) -> Row:
    title = f"{title}: time over the ideal"
    if not has_target or "shardfleet" not in figures:
        return Row(title, figures)
    return Row(title, figures, f"at most {_TARGET}", median(figures["shardfleet"]) <= _TARGET)


def _three_steps(rows: int, cards: int, load_seconds: float) -> StepsJob:
    return StepsJob("", rows, _THREE, cards, load_seconds, _BEST_SPLIT[cards])


def measure(bench: Bench) -> Result:
    count = bench.scaled(240, 48)
    rows = []
    for cards in _BEST_SPLIT:
        figures = _figures(bench, _ratio, _three_steps(count, cards, 1), "shardfleet", "ray", "daft")
        rows.append(_row(f"{cards} cards", figures, has_target=True))
    mixed = StepsJob("", count, [StepCost("a", 0.08, on_the_cores=True), StepCost("b", 0.1)], 1, 1, [1, 1])
    figures = _figures(bench, _ratio, mixed, "shardfleet", "ray", "daft")
    rows.append(_row("The cores, then a card", figures, has_target=False))
    return Result(
        f"{count} rows go through steps of 0.1, 0.4 and 0.2 s a row, on stand-in cards with loads of 1 s. The ideal is "
        "the work divided by the cards. The peers are given the best fixed split of the cards, and shardfleet is told "
        "nothing. In the last case a step computes for 0.08 s a row on one core, and feeds one of 0.1 s on one card.",
        rows,
    )


def measure_slow_loads(bench: Bench) -> Result:
    job = _three_steps(bench.scaled(1200, 48), 4, bench.scaled(30, 3))
    figures = _figures(bench, _ratio, job, "shardfleet", "ray", "ray, autoscaling", "daft")
    return Result(
        f"As `steps`, with {job.rows:,} rows and loads of {job.load_seconds:g} s.",
        [_row(f"{job.cards} cards", figures, has_target=False)],
    )


def measure_kill(bench: Bench) -> Result:
    job = _three_steps(bench.scaled(240, 48), 4, 1)._replace(checkpoints=True)
    return Result(
        "As `steps` on 4 cards, but every process is killed once half of the work is done, and the command is given "
        "again. The peers have their checkpoints on, which Daft takes only on its Ray runner.",
        [Row("Work repeated, s", _figures(bench, _repeated, job, "shardfleet", "ray", "daft"))],
    )
