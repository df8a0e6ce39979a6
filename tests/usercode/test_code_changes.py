"""Which edits are a change to a handler's code."""

import json
import subprocess
import sys
import textwrap

import pytest

from shardfleet import Run
from shardfleet.spec.code import Code, changed_definitions, changed_files
from shardfleet.usercode.project import Project, places_of
from shardfleet.usercode.reachable import reachable_code
from shardfleet.usercode.syntax import hash_of_source

FILES = {
    "job/h.py": """
        import json, pytest
        from helpers import clean, imported_and_unused
        LIMIT = 5

        def f(shard):
            "Say it plainly."
            from tools.text import late
            return clean(late(shard)), "./trained", "lookup.parquet", "marker.txt", "in/b.parquet"

        def other(shard):
            import only_for_other
            return 'other'

        class Unused:
            def method(self): return 'method'

        if __name__ == "__main__":
            other('main')
    """,
    "job/helpers.py": """
        import functools
        def clean(text): return inner(text)
        def inner(text): return 'inner'
        def imported_and_unused(): return 'spare'
        def chosen_by_param(): return 'param'
        @functools.singledispatch
        def decorated(): return 'decorated'
    """,
    "job/only_for_other.py": "X = 'module'",
    "lib/tools/__init__.py": "",
    "lib/tools/text.py": "from .deep.rules import RULES\ndef late(text): return 'late'",
    "lib/tools/deep/rules.py": "RULES = ['rule']",
    "job/prompt.txt": "prompt",
    "job/model/weights": "weights",
    "job/model/.cache/lock": "hidden",
    "job/in/a.txt": "input",
    "job/in/b.parquet": "input",
    "job/notes.txt": "tuned",
    "job/trained/model.safetensors": "epoch 1",
    "job/lookup.parquet": "rows 1",
    "job/marker.txt": "only looked for",
}


@pytest.fixture
def changes_after(tmp_path, monkeypatch):
    """Gives what differs once a text has been replaced in all the files."""
    monkeypatch.syspath_prepend(tmp_path / "lib")

    def write(old="", new=""):
        for name, text in FILES.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text).replace(old, new))

    def changes(old, new, *, first=("", ""), **keys):
        params = {"way": "chosen_by_param", "files": ["prompt.txt", "model", "in", "."]}
        keys = keys or {"handler": "h.py:f", "params": params, "tuning": {"notes": "notes.txt"}}
        places = places_of(Run(input="in", output="out", base_dir=tmp_path / "job", **keys))
        write(*first)
        before = Project(places).today({})
        for name, text in FILES.items():
            (tmp_path / name).write_text(textwrap.dedent(text).replace(*first).replace(old, new))
        project = Project(places)
        return [*changed_definitions(before, project.today({})), *changed_files(before, project.state_of, "")]

    return changes


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("LIMIT = 5", "# a comment\nLIMIT = (\n  0x5\n)", []),
        ("'inner'", '"inner"', []),
        ("'other'", "1", []),
        ("'method'", "1", []),
        ("'main'", "1", []),
        ("'spare'", "1", []),
        ("'module'", "1", []),
        ("hidden", "x", []),
        ("input", "x", []),
        ("tuned", "x", []),
        ("only looked for", "x", []),
        ("epoch 1", "epoch 2", ["trained/model.safetensors"]),
        ("rows 1", "rows 2", ["lookup.parquet"]),
        ("LIMIT = 5", "LIMIT = 5.0", ["h.py"]),
        ("plainly", "simply", ["h.py:f"]),
        ("'inner'", "1", ["helpers.py:inner"]),
        ("'decorated'", "1", ["helpers.py:decorated"]),
        ("'param'", "1", ["helpers.py:chosen_by_param"]),
        ("'late'", "1", ["tools/text.py:late"]),
        ("'rule'", "1", ["tools/deep/rules.py"]),
        ("def inner(text): return 'inner'", "", ["helpers.py:inner"]),
        ("prompt", "PROMPT", ["prompt.txt"]),
        ("weights", "WEIGHTS", ["model/weights"]),
    ],
)
def test_an_edit(changes_after, old, new, changed):
    assert changes_after(old, new) == changed


@pytest.mark.parametrize(
    "way", ["globals()[shard]", "getattr(json, shard)", "eval(shard)", "pickle.loads(shard)"]
)
def test_where_names_may_be_made_at_run_time_everything_counts(changes_after, way):
    assert changes_after("'spare'", "1", first=("late(shard)", way)) == ["helpers.py:imported_and_unused"]


BASES = """
class Plain: pass
class Child(Plain): pass
class Listening:
    def __init_subclass__(cls): known.append(cls)
class Grandchild(Listening): pass
class WithMeta(metaclass=Meta): pass
def cache(function): return known.append(function)
"""


@pytest.mark.parametrize(
    ("source", "counts"),
    [
        ("class Base: pass\nclass Other(Base): pass", False),
        ("from bases import Child as C\nclass Other(C): pass", False),
        ("from torch import nn\nclass Other(nn.Module): pass", False),
        ("class Other:\n    @torch.inference_mode()\n    def __call__(self): pass", False),
        ("from functools import cache\n@cache\ndef Other(): pass", False),
        ("from bases import cache\n@cache\ndef Other(): pass", True),
        ("from bases import Grandchild\nclass Other(Grandchild): pass", True),
        ("from bases import WithMeta\nclass Other(WithMeta): pass", True),
        ("from a_library import Model\nclass Other(Model): pass", True),
        ("class Base: pass\nBase = wrapped(Base)\nclass Other(Base): pass", True),
        ("class Base(Base): pass\nclass Other(Base): pass", True),
    ],
)
def test_a_definition_that_nothing_names_counts_only_if_it_may_be_registered(tmp_path, source, counts):
    (tmp_path / "bases.py").write_text(BASES)
    (tmp_path / "h.py").write_text(f"{source}\ndef f(row): pass\n")
    reached = reachable_code([("h.py", str(tmp_path / "h.py"))], ["f"], [str(tmp_path)])
    assert ("Other" in reached[0].hashes) == counts


@pytest.mark.parametrize(
    "words", [["python", "h.py", "{output}"], ["sh", "-c", "python h.py > $0", "{output}"]]
)
def test_a_commands_scripts_count_whole_and_with_what_they_import(changes_after, words):
    assert changes_after("'main'", "1", command=words) == ["h.py"]
    assert changes_after("'spare'", "1", command=words) == ["helpers.py"]
    assert changes_after("LIMIT = 5", "LIMIT = 5  # a comment", command=words) == []


def test_every_version_of_python_gives_the_same_hash():
    """The oldest and the newest both run this."""
    source = b"""
class A(B, x=1):
    async def f(self, a, /, b=u'x', *c, d: int = 10**30, **e) -> None:
        try:
            return [f"{a!r:>{b}} and {d:{e}}" 'more' for x in y if x], lambda: ..., b'1', 1j, {**e}
        except (E, F) as error:
            match error:
                case E(x=[1, *rest]) | None: del a[1:2]
"""
    assert hash_of_source(source) == "5637820fdb0613bc"


WATCHED = """
import json, os, subprocess, sys
from shardfleet import Run
from shardfleet.spec.code import Code
from shardfleet.usercode.project import places_of
from shardfleet.usercode.watcher import Watcher

used = Code()
run = Run(handler="h.py:f", input="in", output="out", params={"log": "calls.txt"})
watcher = Watcher(places_of(run), used.add)
with watcher.calling([os.path.abspath("in/a.txt")]):
    for name in ("prompt.txt", "in/a.txt", ".env", "model_cache/x", "out/part", "state.json", os.__file__, "../far"):
        open(name).read()
    open("state.json", "w").write("mine")
    subprocess.run("echo made | tee converted.wav > calls.txt", shell=True)
    open("converted.wav").read()
    sys.path.append(os.path.abspath("../plugins"))
    __import__("plug" + "in")
print(json.dumps([sorted(used.files.keys() - used.written), sorted(used.written)]))
"""


def test_what_a_handler_only_reads_counts_and_what_it_makes_does_not(tmp_path):
    names = ["h.py", "prompt.txt", "in/a.txt", ".env", "model_cache/x", "out/part", "state.json"]
    for name in (*(f"job/{name}" for name in names), "far", "plugins/plugin.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("1")
    printed = subprocess.check_output([sys.executable, "-c", WATCHED], cwd=tmp_path / "job")
    assert json.loads(printed) == [
        [str(tmp_path / "plugins/plugin.py"), "prompt.txt"],
        ["calls.txt", "state.json"],
    ]


def test_two_processes_that_read_two_prompts_clash(tmp_path):
    project = Project(places_of(Run(handler="h.py:f", num_shards=1, output="out", base_dir=tmp_path)))
    seen = Code()
    for text, clashes in (("one", []), ("one", []), ("two!", ["prompt.txt"])):
        (tmp_path / "prompt.txt").write_text(text)
        assert seen.add(Code(files={"prompt.txt": project.state_of("prompt.txt")})) == clashes
