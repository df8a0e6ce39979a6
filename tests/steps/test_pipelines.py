"""Pipelines from start to end, with real commands."""

import json
import re
from collections import Counter

import pytest

from tests.steps.job import STEPS, Job
from tests.support.cards import Cards
from tests.support.hosts import Host
from tests.support.prometheus import Scrape
from tests.support.waiting import wait_for


def called(project, step):
    return [row["value"] for row in project.notes("call") if row["step"] == step]


@pytest.mark.slow
def test_each_edit_calls_only_what_it_changes(project):
    job = Job(project)
    job.run()
    job.assert_right()
    assert job.calls() == {"chunk": 56, "keep": 56, "embed": 32, "label": 32}
    assert job.loads() == dict.fromkeys(STEPS, 1)
    assert "complete" in job.run().stdout

    job.relabel("lengthy")
    refusal = job.run(expect=2).stderr
    assert "h.py:Label" in refusal
    assert job.has_success
    project.follow(refusal)
    job.assert_right()
    assert (job.calls(), job.loads()) == ({"label": 32}, {"label": 1})

    job.edit('row["text"].split()', 'row["text"].strip().split()')
    job.run("--redo-changed")
    job.assert_right()
    assert (job.calls(), job.loads()) == ({"chunk": 56}, {"chunk": 1})

    job.shortest = 4
    job.configure()
    job.run("--redo-changed")
    job.assert_right()
    assert (job.calls(), job.loads()) == ({"keep": 56}, {"keep": 1})

    job.files["docs/001.jsonl"][5] = "mended text"
    job.save()
    plan = job.json("plan")
    assert plan["steps"]["chunk"]["rows"] == {"reused": 19, "to_run": 1}
    assert [step["shards"]["remake"] for step in plan["steps"].values()] == [1, 1, 1, 1]
    assert 1 <= plan["steps"]["embed"]["rows"]["to_run"] <= 3
    job.run("--redo-changed")
    job.assert_right()
    assert job.calls() == dict.fromkeys(STEPS, 2)

    del job.files["docs/000.jsonl"]
    job.save()
    project.follow(job.run(expect=2).stderr)
    job.assert_right()
    assert job.calls() == {}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_rows_that_move_between_parts_are_reused_in_every_step_of_a_bucket(project, bucket):
    job = Job(project, per_file=20, output=f"{bucket}/out")
    job.run()
    job.assert_right()
    job.calls()
    job.files["docs/000.jsonl"] = {99: "brand new"} | job.files["docs/000.jsonl"]
    job.save()
    job.run("--redo-changed")
    job.assert_right()
    assert job.calls() == dict.fromkeys(STEPS, 2)


def test_a_trial_takes_its_rows_through_every_step_and_the_whole_run_reuses_them(project):
    job = Job(project)
    shown = project.cli("try", "run.toml", "--head", 2).stdout
    assert [line for line in shown.splitlines() if line.startswith("Step")] == [
        f"Step {one}" for one in STEPS
    ]
    assert re.search(r"word: 'word0'.*label: 'short'", shown.partition("Step label")[2]), shown
    assert job.calls() == {"chunk": 6, "keep": 6, "embed": 4, "label": 4}
    assert not project.out.exists()

    assert "partial" in job.run("--head", 5).stdout
    assert job.calls() == {"chunk": 15, "keep": 15, "embed": 10, "label": 10}
    assert job.rows("label") == job.expected("label")[:10]
    assert not job.has_success
    plan = job.json("plan")
    assert (
        plan["steps"]["label"]["rows"]["to_run"] == 30
    )  # by the trial's rows, which the filter liked better
    assert plan["seconds"] is not None

    job.run()
    job.assert_right()
    assert job.calls() == {"chunk": 41, "keep": 41, "embed": 22, "label": 22}


def test_three_models_take_turns_on_one_card_and_each_is_loaded_once(project, tmp_path):
    job = Job(project)
    cards = Cards(tmp_path, 1)
    # A step on the cores that fell behind would leave the card idle, and the card would rightly move.
    job.run("--step", "chunk", env=cards.env)
    job.run(env=cards.env)
    job.assert_right()
    assert [(row["step"], row["card"]) for row in job.news("load") if row["step"] != "chunk"] == [
        ("keep", "0"),
        ("embed", "0"),
        ("label", "0"),
    ]


@pytest.mark.slow
def test_steps_overlap_across_scaled_consumers_and_a_kill_repeats_only_what_was_in_hand(project, tmp_path):
    job = Job(project, 40)
    hold = job.marker("hold", "chunk", "word39")
    hold.touch()
    assert "Queued 10 shards" in project.cli("publish", "run.toml").stdout
    for number in range(3):
        (tmp_path / str(number)).mkdir()
        project.consume(env=Cards(tmp_path / str(number), 1).env)
    wait_for(lambda: "word35" in called(project, "label"), "the last step to overtake the first")
    wait_for(lambda: len(job.records("label").outputs()) == 9, "all but the last shard of the last step")

    status = job.json("status", target="out")
    assert list(status["steps"]) == list(STEPS)
    assert status["steps"]["label"]["shards"]["held"] == 1
    assert (status["state"], status["bottleneck"] in STEPS) == ("running", True)
    assert "run/label" not in [one["name"] for one in json.loads(project.cli("status", "--json").stdout)]

    monitor = project.start("monitor", "--port", 0)
    [address] = wait_for(lambda: re.findall(r"Metrics are at (\S+)/metrics", monitor.text), "the monitor")
    run_ids = {step: job.records(step).require_run().run_id for step in STEPS}

    def bottleneck_flags():
        metrics = Scrape.of(address)
        return [metrics.value("step_bottleneck", run_id=run_ids[step], step=step) or 0 for step in STEPS]

    wait_for(lambda: sorted(bottleneck_flags()) == [0, 0, 0, 1], "one bottleneck in the metrics")

    project.kill_everything()
    hold.unlink()
    job.run()
    job.assert_right()
    calls = Counter((row["step"], row["value"]) for row in project.notes("call"))
    in_hand = {row["word"] for row in job.expected("chunk") if row["id"] >= 36}
    assert {word for (_, word), count in calls.items() if count > 1} <= in_hand


@pytest.mark.slow
def test_a_failed_shard_holds_back_only_what_is_made_from_it(project):
    job = Job(project, max_attempts=1)
    bad = job.marker("fail", "keep", "word13")
    bad.touch()
    summary = job.run(expect=4).stdout
    assert "keep/part-00000003" in summary
    assert job.rows("label") == job.expected("label", without=range(12, 16))
    assert not job.has_success
    assert [
        json.loads(line)["shard"] for line in project.cli("failures", "out", "--json").stdout.splitlines()
    ] == ["keep/part-00000003"]
    assert "word13 is bad" in project.cli("logs", "run.toml", "keep/part-00000003").stdout
    assert "--step keep" in job.run("--step", "embed", expect=5).stderr

    bad.unlink()
    job.calls()
    project.follow(summary)
    job.assert_right()
    assert job.calls() == {"keep": 12, "embed": 8, "label": 8}
    assert "20 outputs verified" in project.cli("verify", "out").stdout


@pytest.mark.slow
@pytest.mark.exhaustive
def test_one_step_is_steered_alone_and_the_others_then_follow(project):
    job = Job(project)
    assert "Queued 2 shards" in project.cli("publish", "run.toml", "--limit", 2).stdout
    assert "paused" in project.cli("pause", "out").stdout
    project.cli("resume", "run.toml")
    job.run("--limit", 2)
    assert job.rows("label") == job.expected("label", without=range(8, 20))
    job.run()
    job.calls()

    job.shortest = 4
    job.configure()
    job.run("--step", "keep", "--redo-changed")
    assert job.calls() == {"keep": 56}
    assert not job.has_success
    assert job.json("status")["state"] == "incomplete"
    project.follow(job.run(expect=2).stderr)
    job.assert_right()

    project.cli("redo", "run.toml", "embed/part-00000000")
    assert not job.has_success
    project.consume().finish()
    job.assert_right()
    assert job.calls() == {"embed": len([row for row in job.expected("embed") if row["id"] < 4])}

    del job.files["docs/004.jsonl"]
    job.save()
    project.cli("redo", "run.toml", "--orphans")
    job.assert_right()

    del job.steps["label"]
    job.configure()
    assert "steps that are gone: label" in job.run().stdout
    assert job.has_success


@pytest.mark.slow
def test_hosts_share_a_pipeline(project_on):
    project = project_on(None)
    job = Job(project, 40)
    hold = job.marker("hold", "keep", "word0")
    hold.touch()
    hosts = [Host(project, number, "--share") for number in range(2)]
    try:
        wait_for(
            lambda: len({row["pid"] for row in project.notes("load") if row["step"] == "label"}) == 2, "both"
        )
        wait_for(job.records("chunk").summary, "the first step to end, and so to widen its parts")
        assert job.json("status", "--step", "label")["state"] == "running"
        hold.unlink()
        for host in hosts:
            host.command.finish()
    finally:
        for host in hosts:
            host.kill()
    job.assert_right()
    assert max(Counter((row["step"], row["value"]) for row in project.notes("call")).values()) == 1


def test_row_and_shard_handlers_mix_and_a_large_part_is_cut(project):
    project.inputs(2)
    project.module("""
        def unpack(shard):
            rows = [{"name": f"{shard.input.stem}-{n:02}"} for n in range(30)]
            shard.output.write_text("".join(json.dumps(row) + "\\n" for row in rows))

        def shout(row):
            return {"name": row["name"].upper()}

        def merge(shard):
            shard.output.write_text("".join(path.read_text() for path in shard.inputs))
    """)
    project.write(
        "job.py",
        """
        import h, shardfleet
        steps = {
            "unpack": {"handler": h.unpack, "suffix": ".jsonl"},
            "merge": {"handler": h.merge, "reads": "shout", "files_per_shard": "all"},
            "shout": {"handler": h.shout, "reads": "unpack", "each": "row", "suffix": ".jsonl"},
            "copy": {"command": ["cp", "{input}", "{output}"], "reads": "unpack"},
        }
        result = shardfleet.execute(shardfleet.Run(input="in/*.txt", output="out", steps=steps))
        print(result.state, *(f"{name}={step.shards.done}" for name, step in result.steps.items()))
        """,
    )
    assert (
        "complete unpack=2 shout=30 merge=1 copy=2"
        in project.script("import runpy, os; sys.path.append(os.getcwd()); runpy.run_path('job.py')").finish()
    )
    [merged] = project.out.glob("merge/*.jsonl")
    names = [json.loads(line)["name"] for line in merged.read_text().splitlines()]
    assert names == [f"S{file:03}-{n:02}" for file in range(2) for n in range(30)]
    assert (project.out / "copy/s001.jsonl").read_text() == (project.out / "unpack/s001.jsonl").read_text()
    assert (project.out / "_SUCCESS").exists()
