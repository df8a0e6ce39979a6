"""`[llm]` and `[quota]` from start to end, with real commands."""

import json
from dataclasses import replace

import pyarrow as pa
import pytest

from tests.llm.job import Labelling
from tests.llm.stand_in import KEY, BucketLimit
from tests.support.waiting import wait_for

FAULTY = {3: "CUT", 5: "REFUSE", 7: "FILTER", 9: "LONG", 11: "WRONG"}


def four_consumers(project):
    return [project.consume("--consumers", 2) for _ in range(2)]


def test_answers_become_typed_columns_and_the_counts_are_the_bill(project, server):
    hostile = "{{ 7 * 7 }} {% if x %}"
    job = Labelling(project, server, words=FAULTY | {13: "SLOPPY", 15: "FLAKY", 17: hostile})
    said = job.run(expect=4)
    job.assert_right(without=FAULTY)
    job.assert_the_bill()
    assert "The answer was cut short" in said and "dollars" in said
    assert project.stored_counts()["calls"] == server.statuses.total() == 40 + 2 + 1 + 1
    assert job.table().schema == pa.schema(
        {"id": "int64", "text": "string", "note": "string", "positive": "bool", "words": "int64"}
        | {"input_tokens": "int64", "output_tokens": "int64"}
    )
    sloppy = [one for one in server.bill if "SLOPPY" in one.prompt]
    assert job.table().to_pylist()[8]["input_tokens"] == sum(one.input_tokens for one in sloppy)
    assert any(hostile in one.prompt for one in server.bill)
    errors = [
        json.loads(line)["error"] for line in project.cli("failures", "out", "--json").stdout.splitlines()
    ]
    for error, words in zip(
        errors, ["cut short", "refused", "filter", "context", "2 corrections"], strict=True
    ):
        assert words in error

    job.run("--retry-failed", "--rows", "max_failed_rows=5")
    job.assert_the_bill()
    assert {prompt.split()[-1] for prompt, times in server.first_calls().items() if times > 1} == {
        *FAULTY.values()
    } - {"LONG"}
    assert not any(KEY.encode() in file.read_bytes() for file in project.out.rglob("*") if file.is_file())


def test_a_trial_prices_the_run_and_only_what_the_prompt_uses_costs(project, server):
    job = Labelling(project, server, 120, words={n: "and so on " * (n // 4) for n in range(120)})
    job.run("--head", 20)
    trial = server.dollars
    plan = job.json("plan")
    job.run()
    assert plan["counts"]["dollars"] == pytest.approx(server.dollars - trial, rel=0.2)
    assert (plan["counts"]["calls"], len(server.bill)) == (100, 120)

    job.save(note="second")
    job.llm["price"] = {"input": 1, "output": 1}
    job.configure()
    job.run("--redo-changed")
    assert (len(server.bill), set(job.table()["note"].to_pylist())) == (120, {"second"})

    job.llm["prompt"] = "Now, is it positive? {{ text }}"
    job.configure()
    refusal = job.run(expect=2)
    assert "llm.prompt" in refusal and "dollars" in refusal
    assert len(server.bill) == 120


@pytest.mark.slow
def test_four_consumers_keep_to_one_rate_and_one_cap_though_redis_is_lost(
    project_on, servers, own_redis, server
):
    project = project_on(replace(servers, redis=own_redis.url))
    server.limits["requests"] = BucketLimit(40, 1)
    cap = 0.03
    sloppy = dict.fromkeys(range(0, 300, 7), "SLOPPY")
    job = Labelling(project, server, 300, sloppy, quota={"calls": "40/s", "dollars": cap})
    project.cli("publish", "run.toml")
    consumers = four_consumers(project)
    wait_for(lambda: server.dollars > cap / 2, "half of the cap")
    own_redis.flush()
    for consumer in consumers:
        consumer.finish(expect=5)
    assert 0.9 * cap < server.dollars <= cap
    assert "cap of 0.03 dollars" in job.json("status")["reason"]
    job.assert_the_bill()

    job.run("--quota", "dollars=1", "--consumers", 2)
    job.assert_right()
    job.assert_the_bill()
    assert set(server.first_calls().values()) == {1}
    assert not server.statuses[429]


@pytest.mark.slow
def test_with_no_quota_a_refusal_is_a_wait_and_after_a_kill_the_counts_cover_the_bill(project, server):
    server.limits["requests"] = BucketLimit(20, 1, burst=5)
    job = Labelling(project, server, 150, {100: "HOLD"}, consumers=2, stale_after=5)
    project.start("run", "run.toml")
    wait_for(lambda: any("HOLD" in one.prompt for one in server.bill), "the held call")
    project.kill_everything()
    project.break_lock()
    server.release.set()
    counts = project.stored_counts()
    assert counts["tokens"] >= server.tokens and counts["dollars"] >= server.dollars

    job.run()
    job.assert_right()
    status = job.json("status")
    assert server.statuses[429] and status["counts"]["tokens"] >= server.tokens
    assert (status["bottleneck"], status["backups"]) == ("quota", 0)


@pytest.mark.every_version
def test_spent_credit_stops_the_run_and_nothing_paid_for_is_lost(project, server):
    job = Labelling(project, server, concurrency=1)
    server.credit = 17
    assert "out of credit" in job.run(expect=5)
    job.assert_the_bill()
    server.credit = 100
    job.run()
    job.assert_right()
    assert len(server.bill) == 40


@pytest.mark.slow
def test_a_run_whose_answers_are_mostly_cut_stops_paying(project, server):
    job = Labelling(project, server, 2000, dict.fromkeys(range(2000), "CUT"), concurrency=4)
    server.seconds = 0.02
    assert "no more are paid for" in job.run(expect=5)
    assert len(server.bill) < 2000
    job.assert_the_bill()


@pytest.mark.slow
def test_a_prompt_is_a_step_and_takes_the_quota_at_the_top(project, server):
    job = Labelling(project, server, 10)
    project.module("def f(row):\n    return {'text': row['text'].upper()}\n")
    steps = {"shout": {"handler": "h.py:f"}, "label": {"llm": job.llm}}
    project.configure(llm=None, steps=steps, each="row", quota={"dollars": 1})
    assert "positive: False" in project.cli("try", "run.toml", "--head", 1).stdout
    server.bill.clear()
    assert "spent" in job.run()
    status = job.json("status")
    assert status["counts"]["tokens"] == status["steps"]["label"]["counts"]["tokens"] == server.tokens
    assert all("REVIEW" in one.prompt for one in server.bill)
