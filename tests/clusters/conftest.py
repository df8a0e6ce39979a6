"""Real schedulers, each in namespaces of its own. `make test-clusters` runs these tests, as root."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest


class Cluster:
    def __init__(self, script, folder):
        self._script, self.folder = Path(__file__).with_name(script), folder

    def do(self, action, *words, check=True, **options):
        done = subprocess.run(
            [self._script, action, self.folder, *map(str, words)],
            stdin=subprocess.DEVNULL, capture_output=True, text=True, **options,
        )  # fmt: skip
        assert not (check and done.returncode), f"{words}: exit {done.returncode}\n{done.stdout}{done.stderr}"
        return done.stdout


@pytest.fixture
def start_cluster(tmp_path):
    @contextmanager
    def start(script, *tools, **variables):
        if not os.environ.get("TEST_CLUSTERS"):
            pytest.skip("Tests on real schedulers are run by `make test-clusters`")
        if os.geteuid() or not all(map(shutil.which, ("ip", "unshare", *tools))):
            pytest.skip(f"The cluster needs root, iproute2 and {', '.join(tools)}")
        cluster = Cluster(script, tmp_path / "cluster")
        cluster.do("up", env=os.environ | variables)
        try:
            yield cluster
        finally:
            cluster.do("down")

    return start
