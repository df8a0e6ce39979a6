"""Any run that can be written reaches its consumers, its handlers and its rented machines unchanged."""

import math
import tempfile
from pathlib import Path

import tomli
from hypothesis import example, given
from hypothesis import strategies as st

from shardfleet import Run
from shardfleet.consumer.spec import ConsumerSpec
from shardfleet.fleet.agent import write_run_file
from shardfleet.handler import wire
from shardfleet.queue.urls import ServerUrls
from shardfleet.usercode.setup import setup_of

names = st.text("abcé_ ", min_size=1, max_size=5).filter(str.strip)
values = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
bounds = st.lists(st.floats(allow_nan=False) | st.sampled_from([-math.inf, math.inf]), min_size=2, max_size=2)
durations = st.floats(1, 1e9) | st.sampled_from(["90s", "1h30m"])
sizes = st.integers(1, 2**70) | st.just("10GiB")
runs = st.fixed_dictionaries(
    {"handler": st.just("h.py:f"), "input": names, "output": names},
    optional={
        "name": st.text(max_size=20),
        "suffix": st.sampled_from(["npy", ".tar.gz", "_x.json", ""]),
        "params": st.dictionaries(names, values, max_size=3),
        "checks": st.dictionaries(names, bounds.map(sorted), max_size=3),
        "requires": st.fixed_dictionaries({"gpus": st.integers(1, 8)}, optional={"free_vram": sizes}),
        "sidecar": st.fixed_dictionaries(
            {"command": st.just(["serve", "{port}"])}, optional={"ready": st.just("up")}
        ),
        "concurrency": st.integers(1, 1024),
        "max_memory": sizes,
        "recipe_version": st.integers() | st.text(),
        "backups": st.booleans(),
        **dict.fromkeys(["grace", "load_timeout", "shard_timeout", "stale_after"], durations),
    },
).map(lambda keys: Run(**keys))
awkward = {'a "b".c': ["x\r\n\x7f\\", "\U0001f600", 1, 1e300, -0.5, True, {"": {}}]}


@given(runs)
@example(Run(handler="h.py:f", input="in", output="out", params=awkward, checks={"rows": [1, math.inf]}))
def test_a_run_survives_each_way_that_it_travels(run):
    spec = ConsumerSpec("id", "slot", run, "run", ServerUrls("a", "r"), Path("/scratch"), 1)
    assert ConsumerSpec.from_line(spec.as_line()) == spec and "\n" not in spec.as_line()
    assert wire.decode(bytearray(wire.encode(setup_of(run)))) == [setup_of(run)]
    with tempfile.TemporaryDirectory() as folder:
        on_machine = run.model_copy(update={"base_dir": folder})
        keys = tomli.loads(write_run_file(on_machine).read_text("utf-8"))
    assert Run(**keys) == run


def test_an_open_ended_check_from_the_manual_works(project):
    shards = project.setup(1)
    project.file.write_text(project.file.read_text() + "[checks]\nrows = [1, inf]\n")
    project.publish()
    project.consume().finish()
    project.assert_complete(shards)
