"""Handlers that have no file: in a real Jupyter kernel, and under `python -`."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager

import pytest
from jupyter_client.manager import KernelManager

from tests.support.waiting import wait_for

SETUP = """
import dataclasses, os, re, time
import numpy as np
from shardfleet import Run, execute

WEIGHTS, WORDS, PATTERN = np.arange(3), {"a", "b", "c"}, re.compile("x+")

@dataclasses.dataclass
class Style:
    word: str = "made"

def sentence(shard):
    assert WEIGHTS.sum() == len(WORDS) and PATTERN.match("x")
    return f"{Style().word} {shard.id}"
"""
HANDLER = """
class Make:
    def __call__(self, shard):
        with open("starts", "a") as starts:
            print(shard.id, file=starts)
        while shard.id > "s001.txt" and not os.path.exists("gate-go"):
            time.sleep(0.02)
        shard.output.write_text(sentence(shard))
        shard.count(rows=1)
"""
EXECUTE = "execute(Run(handler=Make, input='in/*.txt', output='out', grace=0))"


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, cell, interrupt_at=None):
        """Everything that the cell showed, as text and HTML."""
        shown = []

        def note(message):
            nonlocal interrupt_at
            shown.extend([*message["content"].get("data", {}).values(), message["content"].get("ename", "")])
            shown.append(message["content"].get("evalue", ""))
            if interrupt_at and any(interrupt_at in text for text in shown):
                interrupt_at = None
                self.manager.interrupt_kernel()

        self.client.execute_interactive(cell, output_hook=note, timeout=120, stop_on_error=False)
        return "\n".join(filter(None, shown))


@contextmanager
def kernel_in(project):
    manager = KernelManager()
    manager.start_kernel(
        cwd=project.folder, env=project.environment({"IPYTHONDIR": str(project.folder / ".ipython")})
    )
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_cells_handler_is_interrupted_resumed_and_edited(project):
    shards = project.inputs(5)
    project.configure()
    with kernel_in(project) as kernel:
        assert kernel.run(SETUP) + kernel.run(HANDLER) == ""
        shown = kernel.run(EXECUTE, interrupt_at='<progress value="2" max="5">')
        assert "KeyboardInterrupt" in shown and project.outputs() == shards[:2]
        wait_for(lambda: len(project.processes()) == 1, "all but the kernel to end")
        assert "2/5" in kernel.run("import shardfleet; shardfleet.status('out')")

    project.open_gate()
    with kernel_in(project) as kernel:  # another day, with cells run in another order
        kernel.run("output = count = 7")
        kernel.run("\n\n" + HANDLER), kernel.run(SETUP)
        shown = kernel.run(EXECUTE)
        assert "<table>" in shown and "5/5 shards done" in shown and "old code" not in shown
        project.assert_complete(shards)
        assert (project.folder / "starts").read_text().count("s000.txt") == 1

        kernel.run(SETUP.replace('"made"', '"remade"'))
        refusal = kernel.run(EXECUTE)
        assert "The code has changed" in refusal and "remake 5" in refusal and "redo_changed=True" in refusal
        shown = kernel.run("from shardfleet import plan\n" + EXECUTE.replace("execute(", "plan("))
        assert "<table>" in shown and "The code has changed" in shown and "remake 5" in shown
        kernel.run(HANDLER.replace("shard.count(rows=1)", "1 / 0  # the culprit"))
        kernel.run("result = " + EXECUTE.replace("))", ", max_attempts=1), overwrite=True)"))
        assert "the culprit" in kernel.run("result.reason or result.failures[0].error")


def piped(project, source):
    return subprocess.run(
        [sys.executable, "-"], input=textwrap.dedent(source), cwd=project.folder, env=project.environment(),
        capture_output=True, text=True, timeout=120,
    )  # fmt: skip


@pytest.mark.every_version
def test_a_piped_row_handler_may_use_a_neighbour_and_prepare_in_processes(project):
    project.write("in/a.jsonl", '{"n": 1}\n{"n": 2}\n')
    project.write("helper.py", "def double(n):\n    return 2 * n\n")
    source = """
        from helper import double
        from shardfleet import Run, execute

        class Double:
            @staticmethod
            def prepare(row):
                return double(row["n"])

            def __call__(self, batch):
                return {"twice": batch}

        rows = {"pool": "processes", "workers": 1, "per_shard": 2}
        print(execute(Run(handler=Double, each="batch", input="in", output="out", suffix=".jsonl", rows=rows)))
    """
    done = piped(project, source)
    assert "1/1 shards done" in done.stdout, done.stderr
    assert '"twice":4' in next(project.out.glob("data/*")).read_text().replace(" ", "")
    project.write("helper.py", "def double(n):\n    return n + n + 0\n")
    assert "The code has changed: helper.py" in piped(project, source).stderr


def test_what_cannot_travel_is_refused_with_the_fix(project):
    done = piped(
        project,
        """
        import threading
        from shardfleet import Run, ShardfleetError, execute, publish
        lock = threading.Lock()
        def f(shard):
            lock.acquire()
        for start in execute, publish:
            try:
                start(Run(handler=f, num_shards=1, output="out"))
            except ShardfleetError as error:
                print(error)
        """,
    )
    assert "inside the handler" in done.stdout and "move the handler to a .py file" in done.stdout, (
        done.stderr
    )
    assert not project.out.exists()
