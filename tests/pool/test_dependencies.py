"""Locks and environments, with the real uv."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardfleet import Run
from shardfleet.pool.dependencies import pins_for, requirements_of
from shardfleet.pool.environments import Environments
from shardfleet.pool.uv import DependencyError
from shardfleet.spec.errors import UnreachableError, UsageError
from tests.support.waiting import wait_for

HEADER = """# /// script
# requires-python = ">=3.10"
# dependencies = [
#   "b>=1",
#   "shardfleet[llm]", "a",
# ]
# ///
"""
GOES_ON = threading.Event()


def pins(*requirements):
    return pins_for(list(requirements), sys.version_info[:2])


def requirements(tmp_path, source, **keys):
    (tmp_path / "h.py").write_bytes(source.encode())
    return requirements_of(Run(handler="h.py:f", num_shards=1, output="out", base_dir=str(tmp_path), **keys))


@pytest.mark.parametrize(
    "source",
    [HEADER, "\ufeff" + HEADER.replace("\n", " \r\n"), f'#!/usr/bin/env python\n"""Doc."""\n{HEADER}x = 1'],
)
def test_the_header_gives_the_requirements_unless_the_key_does(tmp_path, source):
    assert requirements(tmp_path, source) == ["a", "b>=1"]
    assert requirements(tmp_path, source, dependencies=["c"]) == ["c"]
    assert requirements(tmp_path, source, dependencies=[]) == requirements(tmp_path, "x = 1") == []


@pytest.mark.parametrize(
    "header", ["# /// script\n", "# /// script\n# dependencies = [a]\n# ///", HEADER.replace('"a"', '"-e ."')]
)
def test_a_bad_header_is_named(tmp_path, header):
    with pytest.raises(UsageError, match=r"header of .*h\.py"):
        requirements(tmp_path, header)


@pytest.mark.parametrize("requirement", ["--index-url x", "a\n--index-url x", "./mine", ""])
def test_a_requirement_is_never_an_option(tmp_path, requirement):
    with pytest.raises(UsageError, match="should be a requirement"):
        requirements(tmp_path, "", dependencies=[requirement])


@pytest.mark.parametrize(
    ("requirement", "words"),
    [
        ("tiny>9", "do not resolve"),
        ("pydantic<2", "do not resolve"),
        ("tiny @ file:///somewhere", "a file here"),
        ("dist/tiny-1.0-py3-none-any.whl", "a file here"),
        ("tiny @ https://me:hunter2secret@127.0.0.1:1/tiny.whl", "has a password"),
    ],
)
def test_what_hosts_could_not_install_is_refused(packages, requirement, words):
    packages.wheel("tiny", "1.0")
    packages.wheel("pydantic", "1.0")
    with pytest.raises(DependencyError, match=words) as caught:
        pins(requirement)
    assert "hunter2secret" not in str(caught.value)


def test_an_environment_has_the_locked_versions_before_the_hosts_own_and_is_built_once(packages, tmp_path):
    packages.wheel("numpy", "0.1")
    packages.wheel("tiny", "1.0", ["numpy"])
    locked = pins("tiny")
    packages.wheel("tiny", "2.0")
    environments = Environments(tmp_path / "pool", 10**9)

    def use(_):
        with environments.using(locked, GOES_ON) as path:
            source = "import numpy, tiny, shardfleet.spec.run; print(numpy.VERSION, tiny.VERSION)"
            said = subprocess.check_output([path / "bin/python", "-I", "-c", source], text=True)
            return said, (path / "pins.txt").stat().st_mtime_ns

    with ThreadPoolExecutor() as threads:
        [(said, _)] = set(threads.map(use, range(3)))
    assert said == "0.1 1.0\n"


def test_a_build_that_is_stopped_or_fails_leaves_nothing_that_counts_as_built(packages, tmp_path):
    packages.source("slow", "1.0")
    locked = pins("slow")
    environments = Environments(tmp_path / "pool", 10**9)

    def use(cancelled):
        with environments.using(locked, cancelled) as path:
            return subprocess.check_output([path / "bin/slow-version"], text=True)

    (packages.folder / "hold").touch()
    with ThreadPoolExecutor() as threads, pytest.raises(UnreachableError):
        building = threads.submit(use, cancelled := threading.Event())
        wait_for((packages.folder / "building").exists, "the build")
        cancelled.set()
        building.result()
    (packages.folder / "hold").rename(packages.folder / "fail")
    with pytest.raises(DependencyError, match="no compiler here"):
        use(GOES_ON)
    (packages.folder / "fail").unlink()
    assert use(GOES_ON) == "1.0\n"


def test_the_least_recently_used_are_pruned_and_none_that_is_in_use(packages, tmp_path):
    for version in "1234":
        packages.wheel("big", version, size=10**6)
    environments = Environments(tmp_path / "pool", 3_600_000)

    def use(version):
        with environments.using(pins(f"big=={version}"), GOES_ON) as path:
            return path

    with environments.using(pins("big==1"), GOES_ON) as held:
        os.utime(held / "built", (0, 0))
        paths = [held, use(2), use(3)]
        use(2)
        paths.append(use(4))
        assert [path.exists() for path in paths] == [True, True, False, True]
    assert int(subprocess.check_output(["du", "-sb", tmp_path / "pool"]).split()[0]) < 3_900_000
