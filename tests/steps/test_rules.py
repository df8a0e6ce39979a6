"""The rules of [steps] that need no servers."""

import pytest

from shardfleet import Run
from shardfleet.output.records import StopRecord
from shardfleet.planning.follow import relisting
from shardfleet.planning.tally import Tally, state_of
from shardfleet.spec.errors import UsageError
from shardfleet.spec.shard_spec import AWAITED, ShardSpec, Source
from shardfleet.spec.status import RunState, RunStatus, ShardTally
from shardfleet.views.pipeline import status_of_steps

TOP = 'input = "in/*.csv"\noutput = "out"\n'
A = '[steps.a]\nhandler = "h.py:a"\n'
B = '[steps.b]\nhandler = "h.py:b"\n'


def load(tmp_path, text, **flags):
    (tmp_path / "run.toml").write_text(text)
    return Run.load(tmp_path / "run.toml", **flags)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f'{TOP}{A}reads = "b"\n{B}', "loop: `a` reads `b` reads `a`"),
        (f'{TOP}{A}{B}reads = "b"', "loop: `b` reads `b`"),
        (f'{TOP}{A}{B}reads = "aa"', "The step `b` reads 'aa', and there is no such step"),
        (f'{TOP}{A}{B}reads = ["a"]', "The step `b` reads ['a']"),
        (f'input = "in"\n{A}{B}output = "out"', "The step `b` has `output`"),
        (f'{TOP}{A}{B}input = "x"', "The step `b` has `input`"),
        (f"{TOP}{A}{B}num_shards = 3", "In the step `b`: It has `num_shards`"),
        (f"{TOP}{A}{B}batch_size = 3", "belongs in [steps.b.rows]"),
        (f'{TOP}{A}[steps.a.rows]\neach = "row"', "Move `each` to [steps.a]"),
        (f'{TOP}{A}[steps.b]\nhandlr = "h.py:b"', "In the step `b`: Unknown key `handlr`"),
        (f"{TOP}{A}[steps.b]", "In the step `b`: Give exactly one of `handler`"),
        (f'{TOP}reads = "a"\n{A}', "`reads` belongs in a step"),
        (f'{TOP}[steps]\nhandler = "h.py:a"', "`steps.handler` is not a step"),
        (f'{TOP}[[steps]]\nhandler = "h.py:a"', "such as [steps.embed]"),
        (f"{TOP}{A}[steps.a.steps.c]", "The step `a` has `steps`"),
        (f'{TOP}[steps."../up"]', "`../up` cannot be a step's name"),
        (f"{TOP}[steps._shardfleet]", "cannot be a step's name"),
        (f"{TOP}{A}[steps.A]", "differ only in letter case"),
    ],
)
def test_a_fault_is_refused_with_the_name_of_its_step(tmp_path, text, said):
    with pytest.raises(UsageError) as caught:
        load(tmp_path, text)
    assert said in str(caught.value)


def test_top_level_keys_are_defaults_and_those_of_the_input_are_the_first_steps(tmp_path):
    top = 'each = "row"\nmax_attempts = 7\nrows = {format = "csv", retries = 2}\ntable = {delimiter = ";"}\n'
    last = '[steps.c]\ncommand = ["cp", "{input}", "{output}"]\neach = "shard"\nreads = "a"'
    a, b, c = load(tmp_path, f"{TOP}{top}{A}{B}max_attempts = 1\nrows = {{timeout = 5}}\n{last}").served_runs
    assert [step.max_attempts for step in (a, b, c)] == [7, 1, 7]
    assert (a.rows.format, a.table.delimiter, b.rows.format, b.table.delimiter) == ("csv", ";", None, None)
    assert (b.rows.retries, b.rows.timeout, c.rows.retries) == (2, 5, 0)
    assert (b.name, b.output_location) == ("run/b", f"{tmp_path}/out/b")
    assert b.source_location == c.source_location == a.output_location


def test_a_flag_goes_to_the_named_step_or_else_to_all_that_could_want_it(tmp_path):
    text = f"{TOP}{A}consumers = 5\n{B}params = {{least = 1}}"
    a, b = load(tmp_path, text, consumers=2, params={"least": 3}).served_runs
    assert (a.consumers, b.consumers, a.params, b.params) == (2, 2, {}, {"least": 3})
    assert load(tmp_path, text, step="a", params={"most": 9}, output="other").params == {"most": 9}
    with pytest.raises(UsageError, match="no step `c`"):
        load(tmp_path, text, step="c")


def test_a_folder_holds_one_run_or_the_steps_of_one_pipeline(project):
    project.setup(1)
    project.publish()
    project.configure(handler=None, steps={"a": {"handler": "h.py:f"}})
    assert "holds a run with no steps" in project.cli("plan", "run.toml", expect=2).stderr


def shard(id, version):
    return ShardSpec(id, (Source(f"{id}.parquet", 1, version),), {})


def test_a_list_follows_its_sources_parts():
    before = {
        "same": "1",
        "new": AWAITED,
        "remade": "1",
        "gone": "1",
        "other": "1",
        "widened": "1",
        "busy": "1",
    }
    now = {"same": "1", "new": "1", "remade": AWAITED, "other": "2", "widened": "2", "busy": "2"}
    stored, today = ([shard(*one) for one in versions.items()] for versions in (before, now))
    found = relisting(stored, today, running={"busy", "remade"}, still_right={"widened"})
    assert {one.id: one.inputs[0].version for one in found.listed} == now | {"busy": "1"}
    assert [one.id for one in found.arrived] == ["new", "other"]
    assert [one.id for one in found.going] == ["remade", "gone", "other"]
    assert found.is_news and not found.is_settled
    assert not relisting(today, today, set(), set()).is_news


@pytest.mark.parametrize(
    ("source", "tally", "state"),
    [
        ("running", {"done": 3}, "running"),
        ("running", {"done": 1, "failed": 1, "awaited": 1}, "running"),
        ("running", {"failed": 1, "awaited": 2, "allowed": 0}, "failed"),
        ("complete", {"done": 3}, "complete"),
        ("complete", {"done": 2, "awaited": 1}, "failed"),
        ("failed", {"done": 1, "awaited": 1}, "running"),
        ("failed", {"done": 3}, "failed"),
        ("blocked", {"awaited": 3, "allowed": 5}, "failed"),
        ("partial", {"done": 3}, "partial"),
        ("complete_with_failures", {"done": 2, "awaited": 1}, "complete_with_failures"),
        ("complete_with_failures", {"done": 1, "failed": 1, "awaited": 1}, "failed"),
    ],
)
def test_a_step_ends_no_sooner_and_no_better_than_its_source(source, tally, state):
    tally = Tally(total=3, source_state=RunState(source), **tally)
    assert state_of(tally, None) == state
    if state != "complete":
        assert state_of(tally, StopRecord(state=RunState.CANCELLED)) == "cancelled"


def test_the_bottleneck_is_the_step_that_takes_longest_on_all_that_it_could_have():
    def step(seconds, seats):
        shards = ShardTally(total=100, done=10, queued=90)
        spent = {"handler": 10 * seconds, "queue": 500}
        return RunStatus(name="", output="", state="running", shards=shards, slot_seconds=spent, seats=seats)

    steps = {"cores": step(2, seats=1), "embed": step(4, seats=4), "label": step(1, seats=4)}
    assert status_of_steps("", "", steps).bottleneck == "cores"
    assert status_of_steps("", "", steps | {"cores": step(2, seats=8)}).bottleneck == "embed"
