"""The package as others get it."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.installing import installed
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_built_wheel_runs_outside_the_checkout(project, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT],
        check=True, capture_output=True,
    )  # fmt: skip
    [wheel] = tmp_path.glob("*.whl")
    assert "shardfleet/py.typed" in zipfile.ZipFile(wheel).namelist()
    installed(venv := tmp_path / "venv", wheel)

    shards = project.setup(2, "import shardfleet\nnote('from', file=shardfleet.__file__)")
    flags = ["--handler", "h.py:f", "--input", "in/*.txt", "--output", "out"]
    subprocess.run(
        [venv / "bin/shardfleet", "run", *flags], cwd=project.folder, env=project.environment(), check=True
    )
    project.assert_complete(shards)
    assert project.notes("from")[0]["file"].startswith(str(venv))
    wait_for(lambda: not project.processes(), "every process to end", 5)


def test_a_handler_may_import_its_neighbours_and_spawn_workers(project):
    shards = project.inputs(1)
    project.write("consumers.py", "def double(n):\n    return 2 * n\n")
    project.module("""
        import multiprocessing
        from consumers import double

        def triple(n):
            return 3 * n

        def f(shard):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.map(double, [1]) + pool.map(triple, [1]) == [2, 3]
            finish(shard)
    """)
    project.configure(max_attempts=1)
    project.cli("run", "run.toml")
    project.assert_complete(shards)
