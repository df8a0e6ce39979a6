"""Labelling against a server with a strict limit, with and without `[quota]`."""

from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks.bench import PATIENCE, Bench
from benchmarks.results import Result, Row
from tests.llm.job import Labelling
from tests.llm.stand_in import SlidingLimit, StandIn

_SECONDS_AN_ANSWER = 0.1


class QuotaCase(NamedTuple):
    title: str
    kind: str  # as the server names it
    limit: int  # a second
    quota: dict[str, str]
    target: float


class QuotaOutcome(NamedTuple):
    used: float
    refusals: int


_CASES = [
    QuotaCase("40 calls a second, stated", "requests", 40, {"calls": "40/s"}, 0.95),
    QuotaCase("2,000 tokens a second, stated", "tokens", 2000, {"tokens": "2000/s"}, 0.95),
    QuotaCase("40 calls a second, not stated", "requests", 40, {}, 0.85),
]


def _label(bench: Bench, case: QuotaCase, rows: int) -> QuotaOutcome:
    with bench.project() as project, StandIn() as server:
        server.limits[case.kind] = SlidingLimit(case.limit, 1)
        server.seconds = _SECONDS_AN_ANSWER
        words = {number: "and so on " * (number % 9) for number in range(rows)}
        job = Labelling(project, server, rows, words, quota=case.quota)
        project.cli("publish", "run.toml")
        for host in [project.consume("--consumers", 2) for _ in range(2)]:
            host.finish(timeout=PATIENCE)
        job.assert_right()
        job.assert_the_bill()
    bill = server.bill
    amount = (
        len(bill) if case.kind == "requests" else sum(one.input_tokens + one.output_tokens for one in bill)
    )
    return QuotaOutcome(amount / (bill[-1].at - bill[0].at) / case.limit, server.statuses[429])


def measure(bench: Bench) -> Result:
    count = bench.scaled(1000, 200)
    outcomes = bench.interleaved({case.title: partial(_label, bench, case, count) for case in _CASES})
    rows = []
    for case in _CASES:
        used = [one.used for one in outcomes[case.title]]
        refusals = [float(one.refusals) for one in outcomes[case.title]]
        is_met = median(used) >= case.target
        rows.append(Row(f"{case.title}: share used", {"shardfleet": used}, f"at least {case.target}", is_met))
        if case.quota:
            rows.append(Row("Its refusals", {"shardfleet": refusals}, "none", not any(refusals)))
        else:
            rows.append(Row("Its refusals", {"shardfleet": refusals}))
    return Result(
        f"Two `consume` commands of two consumers each label {count:,} rows. The stand-in answers in "
        f"{_SECONDS_AN_ANSWER} s, and refuses whatever would put any one second over its limit. The share is from "
        "the first call to the last. Every row must be right, and the counts must equal the bill.",
        rows,
    )
