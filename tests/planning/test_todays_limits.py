"""Success is judged by today's limits, and the summary owns up to what was skipped or kept."""

import pytest

from shardfleet.spec.limits import Limits, breach_of
from tests.rows.helpers import jsonl, parquet

FAILS_SOME = """
    def f(row):
        note("call")
        assert row["n"] not in BAD or (HERE / "mended").exists()
        return {}
"""


def receipt(name, rows, failed):
    return {
        "id": name,
        "consumer": "c",
        "counts": {"rows_in": rows},
        "failed_rows": [("row", "error")] * failed,
    }


def test_a_number_limits_each_shard_and_a_share_the_run():
    receipts = [receipt("a", 10, 3), receipt("b", 289, 0)]
    assert breach_of(receipts, Limits(max_failed_rows=3)) is None
    assert breach_of(receipts, Limits(max_failed_rows=2)).shards == ["a"]
    assert "which is 2" in breach_of(receipts, Limits(max_failed_rows="1%")).reason
    assert breach_of(receipts, Limits(max_failed_rows="1%"), rows_to_come=1) is None


def test_limits_are_stored_with_their_infinities():
    limits = Limits(checks={"rows": (1, float("inf"))})
    assert Limits.model_validate_json(limits.model_dump_json()) == limits


def with_bad_rows(project, bad, count, most):
    project.module(FAILS_SOME.replace("BAD", repr(bad)))
    project.configure(each="row", input="in.parquet", rows={"per_shard": 10, "max_failed_rows": most})
    parquet(project.folder / "in.parquet", count)


@pytest.mark.slow
def test_failed_rows_may_cluster_and_a_lower_limit_holds_for_finished_shards(project):
    with_bad_rows(project, range(14, 18), 200, "2%")
    project.cli("run", "run.toml")
    calls = len(project.notes("call"))
    assert (
        "4 rows failed" in project.cli("consume", "run.toml", "--rows", "max_failed_rows=3", expect=4).stderr
    )
    assert (
        "4 rows of 200 failed"
        in project.cli("run", "run.toml", "--rows", "max_failed_rows=1%", expect=4).stdout
    )
    assert not (project.out / "_SUCCESS").exists()
    project.cli("consume", "run.toml")
    assert (project.out / "_SUCCESS").exists() and len(project.notes("call")) == calls

    summary = project.cli("run", "run.toml", "--rows", "max_failed_rows=0", expect=4).stdout
    project.write("mended", "")
    project.follow(summary)
    assert project.status().counts["rows_out"] == 200 and len(project.notes("call")) == calls + 4


@pytest.mark.slow
def test_a_run_that_is_past_its_share_stops_early(project):
    with_bad_rows(project, range(1, 20_000, 2), 20_000, "1%")
    project.cli("run", "run.toml", expect=4)
    assert project.status().shards.done < 1000


@pytest.mark.slow
def test_a_new_check_holds_for_finished_shards(project):
    project.setup(3, "shard.count(words=int(shard.id[3]))")
    project.cli("run", "run.toml")
    summary = project.cli("run", "run.toml", "--check", "words=1,inf", expect=4).stdout
    assert "In s000.txt: Check `words` failed" in summary
    project.cli("run", "run.toml", "--check", "words=0,inf")
    assert set(project.starts().values()) == {1}


@pytest.mark.slow
def test_consume_exits_as_run_would_unless_it_is_told_otherwise(project):
    project.setup(1, "raise ValueError", max_attempts=1)
    project.publish()
    project.cli("consume", "run.toml", expect=4)
    project.cli("consume", "run.toml", "--no-exit-status")


@pytest.mark.slow
def test_outputs_that_were_kept_are_counted_until_they_are_redone(project):
    project.setup(2)
    project.cli("run", "run.toml")
    project.write("in/s000.txt", "changed")
    for flags in (["--keep-changed"], []):
        assert (
            "Kept 1 output made from an input that has changed"
            in project.cli("run", "run.toml", *flags).stdout
        )
    assert "Requeued 1 shard" in project.cli("redo", "run.toml", "--changed").stdout
    assert "Kept" not in project.cli("run", "run.toml").stdout and project.starts()["s000.txt"] == 2


@pytest.mark.slow
def test_skipped_lines_and_links_are_counted(project):
    project.module("def f(row): return {}")
    project.configure(each="row", input="in", rows={"per_shard": 1})
    project.write("in/a.csv", "My table\nid,text\n1,a\n\n,\nid,text\n2,b\n")
    (project.folder / "in/latest.jsonl").symlink_to(jsonl(project.folder / "in/b.jsonl", [{"id": "3"}]))
    summary = project.cli("run", "run.toml").stdout
    assert "rows_out 3" in summary and "Skipped 4 lines" in summary and "Skipped 1 link" in summary


@pytest.mark.slow
def test_a_host_that_joins_does_not_retry_again_what_has_failed(project):
    project.setup(2, 'assert shard.id != "s000.txt"\ngate(shard=shard)', max_attempts=1)
    command = ("run", "run.toml", "--share", "--retry-failed")
    first = project.start(*command)
    project.wait_status(lambda status: status.shards.failed, "the failure")
    tries = project.starts()["s000.txt"]
    second = project.start(*command)
    project.wait_status(lambda status: len(status.consumers) == 2, "the second host")
    project.open_gate()
    first.finish(expect=4), second.finish(expect=4)
    assert project.starts()["s000.txt"] == tries
