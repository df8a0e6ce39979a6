"""How many rows reach the model after each edit, beside CocoIndex, DataChain and `datasets`."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.bench import Bench
from benchmarks.edits.changes import EDITS, FIRST_RUN, PAIRS, Step
from benchmarks.edits.systems import SYSTEMS, Outcome, System, version_of
from benchmarks.results import Result, Row

Outcomes = dict[Step, Outcome]


def measure(bench: Bench) -> Result:
    chosen = bench.systems or tuple(SYSTEMS)
    packages = [package for package in SYSTEMS if package in chosen]
    versions = ", ".join(f"{package} {version_of(package)}" for package in packages)
    by_step: dict[Step, dict[str, Outcome]] = {}
    ours: Outcomes = {}
    for package in packages:
        for system in SYSTEMS[package]:
            outcomes = _outcomes_of(bench, system)
            for step, outcome in outcomes.items():
                by_step.setdefault(step, {})[system.name] = outcome
            if package == "shardfleet":
                ours = outcomes
    rows = [_calls_row(step, outcomes) for step, outcomes in by_step.items()]
    if ours:
        rows += _forecast_rows(ours)
    return Result(
        "1,000 JSON Lines rows in four files. The model reads `text`, logs each call and calls a function "
        "from the user's second module. Each edit starts from a finished run of its own; the failures and "
        "the trial start from nothing. Every output row is compared with a fresh computation, and each count "
        "is taken once. CocoIndex has one component for all rows, with and without its decorator on the "
        "imported function. DataChain's delta compares all columns, or only the text and is then joined with "
        "the current rows. `datasets` has a cached `map` for each file. It and DataChain's checkpoints stop at "
        f"the first row that fails, which leaves the rest to their retry. Versions: {versions}.",
        rows,
    )


def _outcomes_of(bench: Bench, system: System) -> Outcomes:
    outcomes = {}
    for step in bench.scaled(EDITS, EDITS[::4]):
        with bench.project() as project:
            system.set_up(project)
            first = system.run(project, FIRST_RUN)
            if not first.correct:
                raise RuntimeError(f"The first run of {system.name} gave a wrong output.")
            outcomes[FIRST_RUN] = first
            step.edit(project.folder)
            outcomes[step] = system.run(project, step)
    for pair in PAIRS:
        with bench.project() as project:
            system.set_up(project)
            for step in pair:
                outcomes[step] = system.run(project, step)
    return outcomes


def _calls_row(step: Step, outcomes: Mapping[str, Outcome]) -> Row:
    figures: dict[str, Sequence[float]] = {}
    for name, outcome in outcomes.items():
        label = name if outcome.correct else f"{name} (WRONG OUTPUT)"
        figures[label] = [outcome.calls]
    met = None
    if ours := outcomes.get("shardfleet"):
        met = ours.correct and ours.calls == step.ideal
    return Row(f"{step.name}, calls", figures, f"{step.ideal:,}", met)


def _forecast_rows(outcomes: Outcomes) -> Iterator[Row]:
    """Each counts the steps that it is true of, and names them."""
    mistaken, calling, asking, changing = [], [], [], []
    for step, outcome in outcomes.items():
        forecast = outcome.forecast
        assert forecast is not None
        if forecast.rows != outcome.calls:
            mistaken.append(f"{step.name} ({forecast.rows} forecast)")
        if forecast.calls:
            calling.append(step.name)
        if forecast.asked:
            asking.append(step.name)
        if forecast.changed_before_asking:
            changing.append(step.name)
    yield _faults_row("Plans whose forecast differed from the calls", mistaken)
    yield _faults_row("Plans that called the model", calling)
    yield Row("Runs that asked first", {"shardfleet": [len(asking)]}, ratio="; ".join(asking))
    yield _faults_row("Runs that changed something before asking", changing)


def _faults_row(measure: str, steps: Sequence[str]) -> Row:
    return Row(measure, {"shardfleet": [len(steps)]}, "0", not steps, "; ".join(steps))
