"""Real torch, on the CPU. `make test-on-newest` installs it."""

import json
import pickle
import textwrap
import threading
from importlib.util import find_spec
from multiprocessing import Pipe

import pytest

from shardfleet.rows.worker import _send
from tests.rows.helpers import jsonl, rows_in
from tests.support.cards import Cards

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")

MODES = """
    import threading, torch

    class f:
        def __init__(self, together):
            torch.set_grad_enabled(False)
            self.autocast = torch.autocast("cpu", torch.bfloat16).__enter__()
            self.model = torch.nn.Linear(4, 4)
            self.together = threading.Barrier(together)

        def modes(self):
            self.together.wait(60)  # so that every thread makes a call
            result = self.model(torch.ones(4))
            return {"dtype": str(result.dtype), "has_grad": result.requires_grad}
"""
AS_BUILT = {"dtype": "torch.bfloat16", "has_grad": False}


def run_rows(project, source, count, env=None, **keys):
    project.module(source)
    jsonl(project.folder / "in.jsonl", [{"n": n} for n in range(count)])
    project.configure(each="row", input="in.jsonl", **keys | {"rows": {"keep": [], **keys.get("rows", {})}})
    project.cli("run", "run.toml", env=env)
    return rows_in(project.out / "data")


def with_call(source, call):
    return textwrap.dedent(source) + textwrap.indent(textwrap.dedent(call), "    ")


@pytest.mark.parametrize(("concurrency", "timeout"), [(3, None), (1, 90), (3, 90)])
def test_every_call_of_a_row_handler_has_the_modes_that_init_set(project, concurrency, timeout):
    source = with_call(MODES, "def __call__(self, row): return self.modes()")
    rows = {"per_shard": 6} | ({"timeout": timeout} if timeout else {})
    keys = {"concurrency": concurrency, "params": {"together": concurrency}, "rows": rows}
    assert run_rows(project, source, 6, **keys) == [AS_BUILT] * 6


def test_so_has_every_call_of_a_shard_handler(project):
    project.inputs(2)
    project.module(
        with_call(MODES, "def __call__(self, shard): shard.output.write_text(json.dumps(self.modes()))")
    )
    project.configure(concurrency=2, params={"together": 2})
    project.cli("run", "run.toml")
    assert [json.loads(path.read_text()) for path in project.out.glob("*.txt")] == [AS_BUILT] * 2


def test_threads_grow_with_the_cores_and_not_with_their_square(project):
    source = """
        import threading, torch
        torch.set_num_threads(12)  # as on a host with so many cores
        everyone = threading.Barrier(12)

        class f:
            def prepare(self, row):
                everyone.wait(60)
                torch.ones(2**20).exp().sum()
                torch.ones(256, 256) @ torch.ones(256, 256)
                everyone.wait(60)
                return torch.get_num_threads()

            def __call__(self, own):
                torch.ones(2**20).exp().sum()
                return {"prepare": own, "call": torch.get_num_threads(), "all": len(os.listdir("/proc/self/task"))}
    """
    rows = run_rows(project, source, 12, rows={"workers": 12, "per_shard": 12})
    assert {(row["prepare"], row["call"]) for row in rows} == {(1, 12)}
    assert max(row["all"] for row in rows) < 12 * 5


def test_a_failed_row_keeps_no_tensor_alive(project):
    source = """
        import gc, weakref, torch
        gc.disable()
        made = []

        def fail(n):
            tensor = torch.ones(8)
            made.append(weakref.ref(tensor))
            if n % 3 == 0:
                tensor.no_such_method()
            raise ValueError(tensor)

        def f(row):
            if 0 < row["n"] < 7:
                try:
                    fail(row["n"])
                except ValueError as error:
                    raise KeyError("wrapped") from (error if row["n"] % 2 else None)
            return {"made": len(made), "alive": sum(ref() is not None for ref in made)}
    """
    rows = run_rows(project, source, 8, rows={"max_failed_rows": 6, "per_shard": 8})
    assert rows[-1] == {"made": 6, "alive": 0}


def test_a_slice_costs_its_own_size_between_processes():
    import torch

    whole = torch.arange(10**6)
    item = {"window": whole[10:20], "strided": whole[::100_000]}
    ours, theirs = Pipe()
    threading.Thread(target=_send, args=[theirs, item]).start()
    sent = ours.recv_bytes()
    assert len(sent) < 2000
    assert all(torch.equal(part, item[name]) for name, part in pickle.loads(sent).items())


@pytest.mark.parametrize(
    "source",
    ["import torch\ndef f(shard): finish(shard)", "def f(shard):\n    import torch\n    finish(shard)"],
)
def test_a_consumer_with_a_card_refuses_a_torch_that_cannot_use_it(project, source):
    import torch

    if torch.cuda.is_available():
        pytest.skip("This torch has a real GPU")
    project.env |= Cards(project.folder, count=1).env
    project.setup(1)
    project.module(source)
    said = project.cli("run", "run.toml", expect=6 if torch.version.cuda else 2).stderr
    assert "would run on the CPU" in said and "gpus = 0" in said
    assert not (project.out / "s000.txt").exists()
