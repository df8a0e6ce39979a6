"""Asking before finished work is replaced, and holding consumers to the answer."""

import json

import pytest

from shardfleet.spec.compat import module_command
from tests.support.waiting import wait_for

READS_A_PROMPT = """
    if shard.id == "s001.txt" and (HERE / "hold").exists():
        gate()
    shard.output.write_text((HERE / "prompt.txt").read_text())
    shard.count(tokens=100)
    return
"""


def test_a_terminal_shows_the_cause_and_the_price_and_takes_each_answer(project):
    def answer(typed):
        return project.on_a_terminal([*module_command("shardfleet"), "run", "run.toml"], typed)

    project.setup(3, READS_A_PROMPT)
    project.write("prompt.txt", "old")
    assert answer("")[0] == 0
    project.write("prompt.txt", "new")
    plan = json.loads(project.cli("plan", "run.toml", "--json").stdout)
    assert plan["shards"] == {"keep": 0, "make": 0, "remake": 3, "remove": 0}
    assert (plan["rows"], plan["counts"]) == (None, {"tokens": 300})

    status, shown = answer("what?\n\n")
    assert status == 2 and shown.count("Go ahead?") == 2
    assert "The code has changed: prompt.txt." in shown and "remake 3" in shown and "300 tokens" in shown
    status, shown = answer("k\n")
    assert status == 0 and "Kept 3 outputs made by other code" in shown
    assert "Go ahead?" not in answer("")[1] and set(project.contents().values()) == {"old"}
    project.write("prompt.txt", "newer")
    assert answer("Y\n")[0] == 0 and set(project.contents().values()) == {"newer"}


@pytest.mark.slow
@pytest.mark.parametrize("is_a_command", [False, True])
def test_an_edit_in_mid_run_mixes_nothing(project, is_a_command):
    project.setup(3, READS_A_PROMPT)
    if is_a_command:
        wait = "[ $0 = s001.txt ] && touch held && until [ -e gate-go ]; do sleep 0.02; done"
        words = ["sh", "-c", f'{wait}; cat "$1" > "$2"', "{id}", "prompt.txt", "{output}"]
        project.configure(handler=None, command=words)
    project.write("prompt.txt", "old"), project.write("hold", "")
    command = project.start("run", "run.toml")
    wait_for(lambda: project.records.run() and project.outputs(), "the first output")
    project.write("prompt.txt", "new")
    project.open_gate()
    assert "prompt.txt differs" in command.finish(expect=2)
    assert project.contents() == {"s000.txt": "old"}
    project.cli("run", "run.toml", "--redo-changed")
    assert set(project.contents().values()) == {"new"}


@pytest.mark.slow
def test_a_consumer_that_waits_takes_up_the_code_that_is_published_next(project):
    project.setup(2, "shard.output.write_text('old'); return")
    project.publish(limit=1)
    consumer = project.consume()
    project.wait_status(lambda status: status.state == "partial", "one output")
    project.handler("shard.output.write_text('new'); return")
    project.cli("publish", "run.toml", "--redo-changed")
    consumer.finish()
    assert project.contents() == {"s000.txt": "new", "s001.txt": "new"}


@pytest.mark.slow
def test_hosts_that_share_a_run_apply_the_answer_once(project):
    project.setup(6, "pass")
    project.cli("run", "run.toml")
    project.handler("gate()")
    hosts = [project.start("run", "run.toml", "--share", "--redo-changed") for _ in range(3)]
    project.wait_starts(6 + 3)
    project.open_gate()
    for host in hosts:
        host.finish()
    assert set(project.starts().values()) == {2} and set(project.records.generations().values()) == {1}


@pytest.mark.slow
def test_a_log_that_a_param_names_is_no_code(project):
    project.inputs(2)
    words = ["sh", "-c", 'echo "$0" >> "$1"; cp "$2" "$3"', "{tag}", "{log}", "{input}", "{output}"]
    for tag, flags in (("a", []), ("a", []), ("b", ["--redo-changed"]), ("b", [])):
        project.configure(handler=None, command=words, params={"tag": tag, "log": "calls.txt"})
        project.cli("run", "run.toml", *flags)
    assert (project.folder / "calls.txt").read_text().split() == ["a", "a", "b", "b"]


READS = """
import sys, shardfleet
opened = []
sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
plan = shardfleet.plan(shardfleet.Run.load("run.toml"))
print(plan.shards.keep, [name for name in opened if name.endswith("a.jsonl")])
"""


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"split": 8}, {"each": "row", "rows": {"per_shard": 1}}])
def test_a_plan_with_nothing_changed_reads_no_input_even_after_a_touch(project, keys):
    project.module("def f(given):\n    return {} if type(given) is dict else finish(given)")
    project.configure(input="in", **keys)
    for _ in range(2):
        project.write("in/a.jsonl", '{"n": 1}\n{"n": 2}\n')
        project.cli("run", "run.toml")
        assert project.script(READS).finish().strip() == f"{2 if keys else 1} []"
